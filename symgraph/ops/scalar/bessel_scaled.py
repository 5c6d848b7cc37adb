"""The modified Bessel functions I and K with their exponential growth taken out, so that they stay in range.

Where `hypot(v, x)` is at least 30, both come from Debye's expansion, which holds for a large order and a large argument
alike. Below that, I is its power series, and K is the integral of `exp(-x cosh t) cosh(v t)` by the trapezoidal rule.
All work is in float64, and a shift is subtracted from the exponent before the exponential is taken.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from symgraph.graph import Variable
from symgraph.graph.dtypes import FLOAT64
from symgraph.ops.elemwise import IRREGULAR, Argument, Elemwise, define, to_float
from symgraph.ops.scalar.arithmetic import NON_NEGATIVE, sgn
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.gamma import BESSEL_ARGUMENTS, no_derivative
from symgraph.ops.scalar.gamma_values import replaced
from symgraph.ops.scalar.special import from_scipy
from symgraph.ops.scalar.transcendental import real_function

_FAR = 30
_TERMS = 16
_TINY, _ABOVE_ONE = 2.0**-1022, 1 + 2.0**-52
_STEP, _STEPS = 0.09375, 8200  # of the trapezoidal rule; the smallest x needs t up to 750


def _debye_polynomials() -> list[list[float]]:
    """The coefficients of u_k(t) / t ** k in rising powers of t ** 2, by the recurrence of DLMF 10.41.9."""
    rows = [[1.0]]
    for k in range(_TERMS - 1):
        row = [0.0] * (k + 2)
        for j, coefficient in enumerate(rows[-1]):
            power = k + 2 * j
            row[j] += coefficient * (power / 2 + 1 / (8 * (power + 1)))
            row[j + 1] -= coefficient * (power / 2 + 5 / (8 * (power + 3)))
        rows.append(row)
    return rows


_POLYNOMIALS = _debye_polynomials()


def _debye(v: np.ndarray, x: np.ndarray, sign: int, extra: np.ndarray) -> Any:
    """exp(extra) times I * exp(-x) if `sign` is 1, or times K * exp(x) if it is -1."""
    w, total = np.hypot(v, x), 0
    for row in reversed(_POLYNOMIALS):
        total = total * sign / w + np.polyval(row[::-1], (v / w) ** 2)
    half = np.exp((sign * v * (v / (w + x) - np.arcsinh(v / x)) + extra) / 2)
    result = total * math.sqrt(0.5 / math.pi if sign > 0 else math.pi / 2) / np.sqrt(w) * half * half
    return np.where(extra == np.inf, np.inf, result)


def _far_i(v: np.ndarray, x: np.ndarray, shift: np.ndarray) -> Any:
    result = _debye(np.abs(v), x, 1, np.where(x == shift, 0, x - shift))
    return np.where(v < 0, result - 2 / np.pi * np.sin(np.pi * np.fmod(v, 2)) * _debye(-v, x, -1, -x - shift), result)


def _first_term(v: np.ndarray, x: np.ndarray, shift: np.ndarray) -> Any:
    power = x**v
    # A power that has underflowed needs its logarithm only if the shift brings it back into range.
    is_plain = ((power > 1e-250) | (shift >= 0)) & (power < 1e250) & (np.abs(shift) < 100)
    scaled = np.where(is_plain, power * np.exp(-shift), np.exp(np.where(v == 0, 0, v * np.log(x)) - shift))
    # The later terms are positive. So half of a subnormal is no tie, and I does not round to 0 as that would.
    return scaled * (0.5**v * from_scipy("rgamma")(v + 1) * np.where(scaled < _TINY, _ABOVE_ONE, 1))


def _near(name: str, v: np.ndarray, x: np.ndarray) -> Any:
    """SciPy's function, which can take minutes over a huge order. It is NaN where Debye's expansion takes over."""
    return replaced(np.full(x.shape, np.nan), np.hypot(v, x) < _FAR, from_scipy(name), v, x)


def _shifted_iv(*operands: Any) -> Any:
    v, x, shift = np.broadcast_arrays(*(np.asarray(operand, "float64") for operand in operands))
    is_whole, size = v == np.rint(v), np.abs(x)
    v = np.where(is_whole, np.abs(v), v)
    result = replaced(_near("iv", v, size) * np.exp(-shift), size < 1e-8, _first_term, v, size, shift)
    result = replaced(result, np.hypot(v, x) >= _FAR, _far_i, v, size, shift)
    return np.where(x < 0, np.where(is_whole, 1 - 2 * np.fmod(v, 2), np.nan) * result, result)


def _k_integral(v: float, x: float, shift: float) -> float:
    t = np.arange(_STEPS) * _STEP
    terms = np.exp(v * t - 2 * x * np.sinh(t / 2) * np.sinh(t / 2) - shift) * (1 + np.exp(-2 * v * t)) / 2
    return _STEP * (terms[0] / 2 + terms[1:].sum())


def _shifted_kve(*operands: Any) -> Any:
    v, x, shift = np.broadcast_arrays(*(np.asarray(operand, "float64") for operand in operands))
    v, is_far = np.abs(v), (np.hypot(v, x) >= _FAR) & (v == v)
    plain = np.where(x == 0, np.inf + v, _near("kve", v, x))
    overflowed = (x > 0) & (np.hypot(v, x) < _FAR) & ~np.isfinite(plain)
    result = replaced(plain * np.exp(-shift), overflowed, np.vectorize(_k_integral), v, x, shift)
    return replaced(result, is_far & (x > 0), lambda v, x, shift: _debye(v, x, -1, -shift), v, x, shift)


# The highest power of the last polynomial comes first. A table compiles far faster than the sum written out.
_TABLE = ",\n".join(", ".join(map(repr, row[::-1])) for row in reversed(_POLYNOMIALS))
_SUPPORT = f"""
#ifndef SG_BESSEL
#define SG_BESSEL
SG_INLINE f64 sg_debye(f64 v, f64 x, f64 sign, f64 extra) {{
    /* CUDA's hypot can round the largest x up to infinity. */
    f64 w = v < 1e-9 * x ? x : ${{m}}hypot(v, x), p = (v / w) * (v / w), step = sign / w, total = 0;
    static const f64 table[] = {{{_TABLE}}};
    for (int count = {_TERMS}, at = 0; count > 0; count--) {{
        f64 term = 0;
        for (int j = 0; j < count; j++) term = term * p + table[at++];
        total = total * step + term;
    }}
    f64 half = ${{m}}exp((sign * v * (v / (w + x) - ${{m}}asinh(v / x)) + extra) / 2);
    f64 scale = (sign > 0 ? 0.3989422804014327 : 1.2533141373155003) / ${{m}}sqrt(w);
    return extra == SG_INFINITY ? extra : total * scale * half * half;
}}
SG_INLINE f64 sg_shifted_iv(f64 v, f64 given, f64 shift) {{
    int is_whole = v == ${{m}}rint(v);
    f64 x = ${{m}}fabs(given), result;
    if (is_whole) v = ${{m}}fabs(v);
    if (${{m}}hypot(v, x) >= {_FAR}) {{
        result = sg_debye(${{m}}fabs(v), x, 1, x == shift ? 0 : x - shift);
        if (v < 0) {{
            f64 weight = 0.6366197723675814 * ${{m}}sin(3.141592653589793 * ${{m}}fmod(v, 2.0));
            result -= weight * sg_debye(-v, x, -1, -x - shift);
        }}
    }} else {{
        f64 term = 1, total = 1, power = ${{m}}pow(x, v);
        for (int k = 1; k < 128 && (k < 2 - v || ${{m}}fabs(term) > 1e-17 * ${{m}}fabs(total)); k++) {{
            term = term * (x / (4 * k * (k + v))) * x;
            total += term;
        }}
        int is_plain = (power > 1e-250 || shift >= 0) && power < 1e250 && ${{m}}fabs(shift) < 100;
        power = is_plain ? power * ${{m}}exp(-shift) : ${{m}}exp((v == 0 ? 0 : v * ${{m}}log(x)) - shift);
        if (power < {_TINY!r}) total *= {_ABOVE_ONE!r};
        result = power * (total * ${{m}}exp2(-v) / ${{m}}tgamma(v + 1));
    }}
    return given < 0 ? (is_whole ? 1 - 2 * ${{m}}fmod(v, 2.0) : (f64)SG_NAN) * result : result;
}}
SG_INLINE f64 sg_shifted_kve(f64 v, f64 x, f64 shift) {{
    v = ${{m}}fabs(v);
    if (!(x > 0 && v == v)) return x == 0 ? (v + SG_INFINITY) * ${{m}}exp(-shift) : (f64)SG_NAN;
    if (${{m}}hypot(v, x) >= {_FAR}) return sg_debye(v, x, -1, -shift);
    f64 total = ${{m}}exp(-shift) / 2;
    for (int k = 1; k < {_STEPS}; k++) {{
        f64 t = k * {_STEP}, rise = ${{m}}sinh(t / 2), fall = 2 * x * rise * rise;
        f64 term = ${{m}}exp(v * t - fall - shift) * (1 + ${{m}}exp(-2 * v * t)) / 2;
        total += term;
        if (fall > v + 1 && !(term > 1e-18 * total)) break;
    }}
    return {_STEP} * total;
}}
#endif"""
# An exponent of several hundred is rounded once, which a float64 result shows.
_FACTS: dict[str, Any] = {"support": _SUPPORT, "cost": 400, "ulps": 2048.0, "keeps_nonzero": True}
_K_ARGUMENTS = (IRREGULAR, Argument(None, NON_NEGATIVE, poles=(0.0,)))


def _neighbours(function: Elemwise, v: Variable, *others: Variable) -> Variable:
    """The mean of the orders on either side, which is the slope of I, and minus that of K."""
    return function(v - 1, *others) / 2 + function(v + 1, *others) / 2


def _in_float64(slope: Callable[..., Variable], *operands: Any) -> Variable:
    """The terms of a scaled function's slope cancel to one part in 2 x, so a float32 one is taken in float64."""
    return cast(slope(*(cast(x, FLOAT64) for x in operands)), operands[-1].dtype)


def _ive_slope(v: Variable, x: Variable) -> Variable:
    return _neighbours(ive, v, x) - sgn(x) * ive(v, x)


def _kve_slope(v: Variable, x: Variable, shift: Variable) -> Variable:
    return shifted_kve(v, x, shift) - _neighbours(shifted_kve, v, x, shift)


# iv(v, x) * exp(-shift) and kve(v, x) * exp(-shift), for the stability rules.
shifted_iv: Elemwise = define(
    "shifted_iv",
    3,
    _shifted_iv,
    "($t)sg_shifted_iv($0, $1, $2)",
    derivative=lambda g, z, v, x, shift: [no_derivative(g), g * _neighbours(shifted_iv, v, x, shift), -(g * z)],
    result=to_float,
    sympy=lambda sp, v, x, shift: sp.besseli(v, x) * sp.exp(-shift),
    arguments=(*BESSEL_ARGUMENTS, IRREGULAR),
    **_FACTS,
)
shifted_kve: Elemwise = define(
    "shifted_kve",
    3,
    _shifted_kve,
    "($t)sg_shifted_kve($0, $1, $2)",
    derivative=lambda g, z, v, x, shift: [no_derivative(g), g * _kve_slope(v, x, shift), -(g * z)],
    result=to_float,
    sympy=lambda sp, v, x, shift: sp.besselk(v, x) * sp.exp(x - shift),
    arguments=(*_K_ARGUMENTS, IRREGULAR),
    image=NON_NEGATIVE,
    **_FACTS,
)
ive: Elemwise = define(
    "ive",
    2,
    lambda v, x: _shifted_iv(v, x, np.abs(x)),
    "($t)sg_shifted_iv($0, $1, ${m}fabs$f($1))",
    derivative=lambda g, z, v, x: [no_derivative(g), g * _in_float64(_ive_slope, v, cast(x, z.dtype))],
    result=to_float,
    sympy=lambda sp, v, x: sp.besseli(v, x) * sp.exp(-sp.Abs(x)),
    arguments=BESSEL_ARGUMENTS,
    **_FACTS,
)
kve: Elemwise = define(
    "kve",
    2,
    lambda v, x: _shifted_kve(v, x, 0),
    "($t)sg_shifted_kve($0, $1, 0)",
    derivative=lambda g, z, v, x: [
        no_derivative(g),
        g * _in_float64(lambda v, x: kve(v, x) - _neighbours(kve, v, x), v, cast(x, z.dtype)),
    ],
    result=to_float,
    sympy=lambda sp, v, x: sp.besselk(v, x) * sp.exp(x),
    arguments=_K_ARGUMENTS,
    image=NON_NEGATIVE,
    **_FACTS,
)


def _of_order(order: int, image: tuple[float, float]) -> Elemwise:
    return real_function(
        f"i{order}e",
        lambda x: from_scipy(f"i{order}e")(x.astype("float64")),
        f"($t)sg_shifted_iv({order}, $0, ${{m}}fabs$f($0))",
        lambda g, z, x: g * _in_float64(_ive_slope, order, x),
        lambda sp, x: sp.besseli(order, x) * sp.exp(-sp.Abs(x)),
        monotone=None,
        image=image,
        **{**_FACTS, "ulps": 16.0},
    )


i0e, i1e = _of_order(0, (0.0, 1.0)), _of_order(1, (-0.22, 0.22))
