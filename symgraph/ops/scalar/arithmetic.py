"""Arithmetic and rounding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symgraph.flags import config
from symgraph.graph import Constant, Variable, is_float, upcast
from symgraph.graph.interval import EXACT_INTEGERS, Interval, point
from symgraph.ops.constants import constant, like
from symgraph.ops.elemwise import EXACT, INCREASING, IRREGULAR, PIECEWISE, ROUNDED, Argument, Elemwise, define, to_float
from symgraph.ops.scalar.logic import eq, switch

NON_NEGATIVE = (0.0, math.inf)


def _not_bool(*dtypes: str) -> str:
    if upcast(*dtypes) == "bool":
        raise TypeError("Booleans cannot be subtracted or negated. Use ^ or ~, or cast them to an integer dtype.")
    return upcast(*dtypes)


def _at_least_int8(*dtypes: str) -> str:
    return "int8" if upcast(*dtypes) == "bool" else upcast(*dtypes)


def _quotient_dtype(*dtypes: str) -> str:
    return upcast(*dtypes) if any(map(is_float, dtypes)) else str(config.floatX)


identity = define(
    "identity",
    1,
    lambda x: x,
    "$0",
    derivative=lambda g, z, x: [g],
    monotone="increasing",
    sympy=lambda sp, x: x,
    ulps=EXACT,
    keeps_nonzero=True,
)
add = define(
    "add",
    2,
    np.add,
    {"b": "$0 | $1", "i": "$0 + $1", "f": "$0 + $1"},
    derivative=lambda g, z, x, y: [g, g],
    symbol="+",
    associative=True,
    sympy=lambda sp, x, y: x + y,
    ulps=ROUNDED,
    arguments=(INCREASING, INCREASING),
)
sub = define(
    "sub",
    2,
    np.subtract,
    "$0 - $1",
    derivative=lambda g, z, x, y: [g, -g],
    result=_not_bool,
    symbol="-",
    sympy=lambda sp, x, y: x - y,
    ulps=ROUNDED,
    arguments=(INCREASING, Argument("decreasing")),
)
mul = define(
    "mul",
    2,
    np.multiply,
    "$0 * $1",
    derivative=lambda g, z, x, y: [g * y, g * x],
    symbol="*",
    associative=True,
    sympy=lambda sp, x, y: x * y,
    ulps=ROUNDED,
    arguments=(PIECEWISE, PIECEWISE),
    keeps_nonzero=True,
)
_DIVISOR = Argument("piecewise", poles=(0.0,), name="divisor")
true_div = define(
    "true_div",
    2,
    np.true_divide,
    "$0 / $1",
    # Not -g * x / y**2, whose square overflows first.
    derivative=lambda g, z, x, y: [g / y, -(g / y * z)],
    result=_quotient_dtype,
    symbol="/",
    cost=6,
    absorbs=(1,),
    sympy=lambda sp, x, y: x / y,
    ulps=ROUNDED,
    noun="division",
    arguments=(PIECEWISE, _DIVISOR),
    keeps_nonzero=True,
)
neg = define(
    "neg",
    1,
    np.negative,
    "-$0",
    derivative=lambda g, z, x: [-g],
    result=_not_bool,
    symbol="-",
    monotone="decreasing",
    sympy=lambda sp, x: -x,
    ulps=EXACT,
    keeps_nonzero=True,
)
inv = define(
    "inv",
    1,
    np.reciprocal,
    "1 / $0",
    derivative=lambda g, z, x: [-(g * z * z)],
    result=to_float,
    cost=6,
    absorbs=(0,),
    sympy=lambda sp, x: 1 / x,
    ulps=ROUNDED,
    noun="division",
    arguments=(_DIVISOR,),
    keeps_nonzero=True,
)
sqr = define(
    "sqr",
    1,
    lambda x: x * x,
    "$0 * $0",
    derivative=lambda g, z, x: [g * 2 * x],
    monotone="even",
    image=NON_NEGATIVE,
    sympy=lambda sp, x: x**2,
    ulps=ROUNDED,
    keeps_nonzero=True,
)
sqrt = define(
    "sqrt",
    1,
    np.sqrt,
    "${m}sqrt$f($0)",
    derivative=lambda g, z, x: [g / (2 * z)],
    result=to_float,
    cost=6,
    monotone="increasing",
    domain=NON_NEGATIVE,
    image=NON_NEGATIVE,
    steep=(0.0,),
    sympy=lambda sp, x: sp.sqrt(x),
    ulps=ROUNDED,
)
sgn = define(
    "sgn",
    1,
    lambda x: x if x.dtype == bool else np.sign(x),
    {"f": "$0 > 0 ? 1 : $0 < 0 ? -1 : $0 == 0 ? 0 : $0", "i": "($0 > 0) - ($0 < 0)", "u": "$0 != 0", "b": "$0"},
    cost=2,
    monotone="increasing",
    image=(-1.0, 1.0),
    sympy=lambda sp, x: sp.sign(x),
    ulps=EXACT,
    keeps_nonzero=True,
)
abs_ = define(
    "abs",
    1,
    np.abs,
    {"f": "${m}fabs$f($0)", "i": "$0 < 0 ? -$0 : $0", "u": "$0", "b": "$0"},
    derivative=lambda g, z, x: [g * sgn(x)],
    monotone="even",
    image=NON_NEGATIVE,
    sympy=lambda sp, x: sp.Abs(x),
    ulps=EXACT,
)


def _power(x: np.ndarray, y: np.ndarray) -> Any:
    if x.dtype.kind == "f" and y.size == 1 and y.ndim <= x.ndim and y.item() in (2, 3):
        # NumPy's power is tens of times slower for a negative base.
        return x * x if y.item() == 2 else np.copysign(_power_of_arrays(np.abs(x), y), x)
    return _power_of_arrays(x, y)


def _power_of_arrays(x: np.ndarray, y: np.ndarray) -> Any:
    if x.dtype.kind == "f":
        # Full arrays, because NumPy takes shortcuts for a scalar exponent that differ at -inf and -0.
        return np.power(*(np.array(operand, ndmin=1) for operand in np.broadcast_arrays(x, y))).reshape(
            np.broadcast_shapes(x.shape, y.shape)
        )
    # A negative integer power truncates to 0, except for the bases 1 and -1.
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def _power_derivative(g: Variable, z: Variable, x: Variable, y: Variable) -> Sequence[Variable]:
    from symgraph.ops.scalar.transcendental import log

    # x**0 is flat even at x = 0, and 0**y is flat in y.
    if isinstance(y, Constant):
        less = constant(np.where(y.data == 0, y.data, y.data - 1))
        # In a higher precision, a fraction such as 1 / 3 has more digits, and the slope's exponent must have them too.
        is_fraction = (np.floor(less.data) != less.data).all()
        lowered: Variable = Constant(less.type, less.data, written=y.written - 1) if y.written and is_fraction else less
    else:
        lowered = switch(eq(y, 0) & eq(x, 0), like(0, y), y - 1)
    return [g * y * pow_(x, lowered), g * z * log(switch(eq(x, 0), like(1, x), x))]


# An ordinary base is small, so that the audit does not report every polynomial.
_BASE = Argument("piecewise", NON_NEGATIVE, poles=(0.0,), unless_whole=1, ordinary=1e3)
pow_: Elemwise = define(
    "pow",
    2,
    _power,
    {"f": "sg_pow$f($0, $1)", "i": "sg_power_$t($0, $1)"},
    support={
        "i": """
SG_INLINE $t sg_power_$t($t x, $t y) {
    if (y < 1 && y != 0) return x == 1 ? 1 : x + 1 == 0 ? ((y & 1) ? x : 1) : 0;
    u64 result = 1, base = (u64)x;
    for (u64 bits = (u64)y; bits; bits >>= 1, base *= base)
        if (bits & 1) result *= base;
    return ($t)result;
}"""
    },
    derivative=_power_derivative,
    result=_at_least_int8,
    symbol="**",
    cost=60,
    decides=(1,),
    absorbs=(0,),
    sympy=lambda sp, x, y: x**y,
    noun="power",
    arguments=(_BASE, PIECEWISE),
    keeps_nonzero=True,
)

# Python's signs. The divisors 0 and -1 are kept from the processor, which would trap.
_FLOOR_DIVISION = {
    "i": """
SG_INLINE $t sg_mod_$t($t x, $t y) {
    if (y == 0 || y == -1) return 0;
    $t rest = x % y;
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}
SG_INLINE $t sg_floor_div_$t($t x, $t y) {
    if (y == 0 || y == -1) return ($t)((u64)x * (u64)y);
    return x / y - (x % y != 0 && (x < 0) != (y < 0));
}""",
    "u": """
SG_INLINE $t sg_mod_$t($t x, $t y) { return y ? x % y : 0; }
SG_INLINE $t sg_floor_div_$t($t x, $t y) { return y ? x / y : 0; }""",
    "f": """
SG_INLINE $t sg_mod_$t($t x, $t y) {
    $t rest = ${m}fmod$f(x, y);
    if (rest == 0) return ${m}copysign$f(rest, y);
    return (rest < 0) != (y < 0) ? rest + y : rest;
}
SG_INLINE $t sg_floor_div_$t($t x, $t y) {
    if (y == 0) return x / y;
    $t rest = ${m}fmod$f(x, y);
    $t whole = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0));
    if (whole == 0) return ${m}copysign$f(whole, x / y);
    $t below = ${m}floor$f(whole);
    return below + (whole - below > 0.5f);
}""",
}
_DIVISION = (IRREGULAR, _DIVISOR._replace(monotone=None))


def _quotient_bounds(x: Interval, y: Interval) -> Interval | None:
    if y.lo <= 0:
        return None
    corners = [a if math.isinf(a) else a // b for a in x[:2] for b in y[:2]]
    lo, hi = min(corners), max(corners)
    is_rounded = EXACT_INTEGERS < max(x.magnitude, y.magnitude) < math.inf
    return Interval(lo - (lo != 0), hi + 1) if is_rounded else Interval(lo, hi)


int_div = define(
    "int_div",
    2,
    np.floor_divide,
    "sg_floor_div_$t($0, $1)",
    support=_FLOOR_DIVISION,
    result=_at_least_int8,
    symbol="//",
    cost=30,
    absorbs=(1,),
    integer_divisor=1,
    sympy=lambda sp, x, y: sp.floor(x / y),
    ulps=EXACT,
    arguments=_DIVISION,
    integer_bounds=_quotient_bounds,
)
mod = define(
    "mod",
    2,
    np.mod,
    "sg_mod_$t($0, $1)",
    support=_FLOOR_DIVISION,
    derivative=lambda g, z, x, y: [g, -(g * int_div(x, y))],
    result=_at_least_int8,
    symbol="%",
    cost=30,
    absorbs=(1,),
    integer_divisor=1,
    sympy=lambda sp, x, y: sp.Mod(x, y),
    ulps=EXACT,
    arguments=_DIVISION,
    bounds=lambda numbers, x, y: y.join(point(0))._replace(skips_zero=False),
    integer_bounds=lambda x, y: y.positions() if y.lo >= 0 else None,
)


def _rounding(name: str, numpy: Callable[..., Any], libm: str, sympy: Callable[..., Any] | None = None) -> Elemwise:
    return define(
        name,
        1,
        lambda x: numpy(x) if x.dtype.kind == "f" else x,
        {"f": f"${{m}}{libm}$f($0)", "i": "$0"},
        monotone="increasing",
        ulps=EXACT,
        sympy=sympy,
    )


def _round_half_away(x: np.ndarray) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


floor = _rounding("floor", np.floor, "floor", lambda sp, x: sp.floor(x))
ceil = _rounding("ceil", np.ceil, "ceil", lambda sp, x: sp.ceiling(x))
trunc = _rounding("trunc", np.trunc, "trunc", lambda sp, x: sp.sign(x) * sp.floor(sp.Abs(x)))
round_half_to_even = _rounding("round_half_to_even", np.rint, "rint")
round_half_away_from_zero = _rounding("round_half_away_from_zero", _round_half_away, "round")
