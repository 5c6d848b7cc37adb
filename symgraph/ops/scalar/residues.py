"""What rounding drops from an exponent, and how to put it back.

An exponent of 80 that is rounded once makes its exponential 40 ulp wrong. So a rule that adds or multiplies exponents
keeps the residue, which is the exact exponent minus the rounded one. A residue has no gradient and is always finite.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from symgraph.graph.interval import Interval, Numbers, padded
from symgraph.ops.elemwise import EXACT, IRREGULAR, LIBRARY, ROUNDED, Elemwise, define, to_float

# A larger residue belongs to an exponent so large that nothing as written was in range.
LARGEST_RESIDUE = 2.0**-10
# Up to this size an exponent's own rounding is no worse than the noise of measuring it.
_SMALL_EXPONENT = 4

_SUPPORT = f"SG_INLINE $t sg_residue_$t($t r) {{ return ${{m}}fabs$f(r) < {LARGEST_RESIDUE!r}f ? r : 0; }}"


def _kept(residue: np.ndarray) -> Any:
    return np.where(np.abs(residue) < LARGEST_RESIDUE, residue, residue.dtype.type(0))


def _corrected_bounds(numbers: Numbers, value: Interval, residue: Interval) -> Interval:
    """The correction only makes up for rounding, so it does nothing to the true value."""
    return padded(value, LARGEST_RESIDUE) if numbers is Numbers.FLOATS else value


# value * (1 + residue), which is value * exp(residue) to within rounding. The rules look through it.
corrected: Elemwise = define(
    "corrected",
    2,
    lambda value, residue: value * (1 + _kept(residue)),
    "$0 * (1 + sg_residue_$t($1))",
    derivative=lambda g, z, value, residue: [corrected(g, residue), None],
    result=to_float,
    support=_SUPPORT,
    cost=4,
    sympy=lambda sp, value, residue: value,
    ulps=ROUNDED,
    bounds=_corrected_bounds,
)
# The value as it is, with the gradient corrected.
corrected_slope = define(
    "corrected_slope",
    2,
    lambda value, residue: np.broadcast_arrays(value, residue)[0],
    "$0",
    derivative=lambda g, z, value, residue: [corrected(g, residue), None],
    result=to_float,
    sympy=lambda sp, value, residue: value,
    ulps=EXACT,
    bounds=lambda numbers, value, residue: value,
)


def _define_residue(name: str, numpy: Any, body: str, cost: int, ulps: float = EXACT) -> Elemwise:
    return define(
        name,
        2,
        lambda x, y: _kept(numpy(x, y)),
        f"sg_residue_$t(sg_{name}_$t($0, $1))",
        result=to_float,
        support=f"SG_INLINE $t sg_{name}_$t($t x, $t y) {{\n    {body}\n}}",
        needs=(corrected,),
        cost=cost,
        ulps=ulps,
        arguments=(IRREGULAR, IRREGULAR),
        image=(-LARGEST_RESIDUE, LARGEST_RESIDUE),
        sympy=lambda sp, x, y: sp.Integer(0),
    )


def _two_sum(x: np.ndarray, y: np.ndarray) -> Any:
    total = x + y
    from_y = total - x
    return (x - (total - from_y)) + (y - from_y)


# The residue of x + y, by Knuth's TwoSum.
sum_residue = _define_residue(
    "sum_residue", _two_sum, "$t sum = x + y, from_y = sum - x;\n    return (x - (sum - from_y)) + (y - from_y);", 6
)


def _two_product(x: np.ndarray, y: np.ndarray) -> Any:
    """Dekker's product, which equals a fused multiply-add. It splits only the fractions, which cannot overflow."""
    (a, a_power), (b, b_power) = np.frexp(x), np.frexp(y)
    splitter = x.dtype.type(2 ** (np.finfo(x.dtype).nmant // 2 + 1) + 1)
    a_high, b_high = (v * splitter - (v * splitter - v) for v in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return np.ldexp(((a_high * b_high - a * b) + a_high * b_low + a_low * b_high) + a_low * b_low, a_power + b_power)


# The residue of x * y.
product_residue = _define_residue(
    "product_residue",
    _two_product,
    "return sizeof(x) == 4 ? ($t)SG_FMAF(x, y, -(x * y)) : ($t)SG_FMA(x, y, -(x * y));",
    4,
)


def _measured(value: np.ndarray, logarithm: np.ndarray) -> Any:
    is_usable = (np.abs(value) >= np.finfo(value.dtype).tiny) & (np.abs(logarithm) > _SMALL_EXPONENT)
    return np.where(is_usable, np.abs(value) * np.exp(-logarithm) - 1, value.dtype.type(0))


# The residue of a logarithm of abs(value), measured against the value. It is 0 where that has left the range.
log_residue = _define_residue(
    "log_residue",
    _measured,
    f"""$t size = ${{m}}fabs$f(x), tiny = sizeof(x) == 4 ? ($t){2.0**-126!r} : ($t){2.0**-1022!r};
    $t residue = size * sg_exp$f(-y) - 1;
    return ((size >= tiny) & (${{m}}fabs$f(y) > {_SMALL_EXPONENT})) ? residue : 0;""",
    26,
    LIBRARY,
)
