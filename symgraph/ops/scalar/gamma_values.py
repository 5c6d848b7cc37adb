"""How `psi`, `gammaln` and `polygamma` are computed, so that they keep their digits near their zeros.

A zero at a positive argument is factored out of the formula. The negative ones are too many for that, so where the
float64 terms cancel, Stirling's series is summed again in `double_double`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from symgraph.ops.scalar import double_double as dd
from symgraph.ops.scalar.double_double import Pair
from symgraph.ops.scalar.special import from_scipy

# B(2), B(4), ... as fractions. From 32 on, the series that use them are good to 32 digits.
_BERNOULLI = (
    (1, 6), (-1, 30), (1, 42), (-1, 30), (5, 66), (-691, 2730), (7, 6), (-3617, 510), (43867, 798), (-174611, 330),
    (854513, 138), (-236364091, 2730),
)  # fmt: skip
_ASYMPTOTIC = 32
_PSI_ROOT = Pair(1.4616321449683622, 9.549995429965697e-17)
_HALF_LOG_2_PI = Pair(0.9189385332046728, -3.8782941580672414e-17)
_LAST_GAMMALN_ZERO = -20  # beyond it, the zeros are nearer to the poles than any float64 is


def _stirling_series(x: Pair, for_psi: bool) -> Pair:
    """The sum of B(2k) / (2k x ** 2k) for psi, or of B(2k) / (2k (2k - 1) x ** 2k) for gammaln."""
    w, series = dd.divide(Pair(1.0), dd.multiply(x, x)), Pair(0.0)
    for k, (above, below) in reversed(list(enumerate(_BERNOULLI, 1))):
        coefficient = dd.divide(Pair(float(above)), Pair(2.0 * k * below * (1 if for_psi else 2 * k - 1)))
        series = dd.multiply(dd.add(series, coefficient), w)
    return series


def _precise_psi(x: Pair) -> Pair:
    total = Pair(0.0)
    for _ in range(_ASYMPTOTIC + 1):
        total, x = dd.subtract(total, dd.divide(Pair(1.0), x)), dd.add(x, Pair(1.0))
    return dd.subtract(dd.add(total, dd.log(x)), dd.add(dd.divide(Pair(0.5), x), _stirling_series(x, True)))


def _psi_near_zero(x: np.ndarray) -> Any:
    """psi(x) - psi(1 - x) has period 1."""
    fraction = x - np.rint(x)
    periodic = dd.subtract(_precise_psi(Pair(fraction)), _precise_psi(dd.exact_sum(1.0, -fraction)))
    return dd.add(_precise_psi(dd.exact_sum(1.0, -x)), periodic).high


def _gammaln_near_zero(negative: np.ndarray) -> Any:
    product, x = Pair(1.0), Pair(negative)
    for _ in range(_ASYMPTOTIC - _LAST_GAMMALN_ZERO):
        product, x = dd.multiply(product, x), dd.add(x, Pair(1.0))
    total = dd.add(dd.multiply(dd.add(x, Pair(-0.5)), dd.log(x)), dd.multiply(_stirling_series(x, False), x))
    return dd.subtract(dd.add(total, _HALF_LOG_2_PI), dd.add(x, dd.log(product))).high


def replaced(result: Any, where: Any, function: Callable[..., Any], *operands: np.ndarray) -> np.ndarray:
    """`result`, but `function` of the operands at the places `where`. It is computed only for those."""
    result = np.array(result)
    if np.any(where):
        where = np.broadcast_to(where, result.shape)
        result[where] = function(*(np.broadcast_to(operand, result.shape)[where] for operand in operands))
    return result


def psi(x: np.ndarray) -> Any:
    """SciPy's own reflection loses its digits near the poles."""
    is_wide, x = x.dtype == "float64", x.astype("float64")
    mirrored = from_scipy("psi")(np.where(x < 0, 1 - x, x))
    if not (x < 0).any():
        return mirrored
    fraction = np.where(x == np.rint(x), np.nan, x - np.rint(x))
    result = np.where(x < 0, mirrored - np.pi / np.tan(np.pi * fraction), mirrored)
    return replaced(result, is_wide & (x < 0) & (np.abs(result) < 1 + mirrored / 2), _psi_near_zero, x)


def _gammaln_near_one_and_two(x: np.ndarray) -> Any:
    """The Taylor series at 2, and gamma(x) = gamma(x + 1) / x."""
    t, k = x - np.where(x < 1.5, 1, 2), np.arange(60, 1, -1)
    series = t * np.polyval([*((-1.0) ** k * from_scipy("zetac")(k) / k), 0.42278433509846713], t)
    return series - np.where(x < 1.5, np.log1p(t), 0)


def gammaln(x: np.ndarray) -> Any:
    is_wide, x = x.dtype == "float64", np.where(np.isinf(x), np.inf, x).astype("float64")
    # SciPy takes the log of 1 / x, which overflows for a subnormal x.
    result = np.where(np.abs(x) < 1e-30, -np.log(np.abs(x)), from_scipy("gammaln")(x))
    result = replaced(result, is_wide & (x > 0.5) & (x < 3), _gammaln_near_one_and_two, x)
    return replaced(result, is_wide & (x < 0) & (x > _LAST_GAMMALN_ZERO) & (np.abs(result) < 4), _gammaln_near_zero, x)


def _reflected_polygamma(n: np.ndarray, x: np.ndarray) -> Any:
    """By the derivatives of the cotangent, which are polynomials in it."""
    fraction = x - np.rint(x)
    from_half = np.tan(np.pi * (np.copysign(0.5, fraction) - fraction))
    cotangent = np.where(np.abs(fraction) < 0.25, 1 / np.tan(np.pi * fraction), from_half)
    result, polynomial = (-1.0) ** n * from_scipy("polygamma")(n, 1 - x), np.array([np.pi, 0])
    for order in range(1, int(n.max()) + 1):
        polynomial = np.convolve(np.polyder(polynomial), [-np.pi, 0, -np.pi])
        value = np.full_like(x, polynomial[0])
        for coefficient in polynomial[1:]:  # np.polyval would begin with 0 * inf
            value = value * cotangent + coefficient
        result = np.where(n == order, result - value, result)
    return result


def polygamma(n: np.ndarray, x: np.ndarray) -> Any:
    """SciPy climbs from a negative x one step at a time, which is slow and cancels."""
    n, wide = n.astype("float64"), x.astype("float64")
    is_negative = (x < 0) & (x != np.rint(x))
    is_reflected = is_negative & (n >= 1) & (n <= 170) & (n == np.rint(n))  # 171! is too large for a float64
    result = from_scipy("polygamma")(n, np.where(is_negative, np.nan, wide))
    return replaced(replaced(result, is_reflected, _reflected_polygamma, n, wide), n == 0, psi, x)


_STEPS = 12  # of the recurrence, before the asymptotic series is good in float64


def _psi_quotient() -> str:
    """(p(u) - p(v)) / (u - v) as text in u, where p(1 / x) is log(x) - psi(x), and 1 / v is the root plus _STEPS."""
    series = np.zeros(15)
    series[1], series[2::2] = 0.5, [above / below / (2 * k) for k, (above, below) in enumerate(_BERNOULLI[:7], 1)]
    first, *rest = np.polydiv(series[::-1], [1, -1 / (_PSI_ROOT.high + _STEPS)])[0].tolist()
    return "(" * len(rest) + repr(first) + "".join(f" * u + {coefficient!r})" for coefficient in rest)


def _listed(numbers: Any) -> str:
    return ", ".join(map(str, numbers))


_STIRLING_CODE = f"""{dd.CODE}
#ifndef SG_STIRLING
#define SG_STIRLING
SG_INLINE sg_pair sg_stirling_series(sg_pair x, int for_psi) {{
    const f64 above[] = {{{_listed(above for above, _ in _BERNOULLI)}}};
    const f64 below[] = {{{_listed(below for _, below in _BERNOULLI)}}};
    sg_pair w = sg_pair_div(sg_pair_of(1, 0), sg_pair_mul(x, x)), series = sg_pair_of(0, 0);
    for (int k = {len(_BERNOULLI)}; k > 0; k--) {{
        sg_pair divisor = sg_pair_of(2 * k * below[k - 1] * (for_psi ? 1 : 2 * k - 1), 0);
        series = sg_pair_mul(sg_pair_add(series, sg_pair_div(sg_pair_of(above[k - 1], 0), divisor)), w);
    }}
    return series;
}}
#endif"""

# For a positive x this is psi(x) - psi(root), term by term, so that x - root is a factor of every term.
PSI_CODE = f"""{_STIRLING_CODE}
SG_INLINE f64 sg_psi_near_zero_$t(f64 negative) {{
    f64 fraction = negative - ${{m}}rint(negative);
    sg_pair result = sg_pair_of(0, 0), one = sg_pair_of(1, 0);
    for (int part = 0; part < 3; part++) {{
        sg_pair x = part == 0 ? sg_pair_of(fraction, 0) : sg_exact_sum(1, part == 1 ? -fraction : -negative);
        sg_pair total = sg_pair_of(0, 0);
        for (; x.high < {_ASYMPTOTIC}; x = sg_pair_add(x, one)) total = sg_pair_sub(total, sg_pair_div(one, x));
        total = sg_pair_sub(total, sg_pair_add(sg_pair_div(sg_pair_of(0.5, 0), x), sg_stirling_series(x, 1)));
        total = sg_pair_add(total, sg_pair_log(x));
        result = part == 1 ? sg_pair_sub(result, total) : sg_pair_add(result, total);
    }}
    return result.high;
}}
SG_INLINE $t sg_digamma_$t(f64 given) {{
    f64 x = given < 0 ? 1 - given : given, result;
    if (x < {_STEPS}) {{
        f64 root = {_PSI_ROOT.high!r}, distance = x - root - {_PSI_ROOT.low!r}, u = 1 / (x + {_STEPS});
        f64 sum = u / (root + {_STEPS}) * {_psi_quotient()};
        for (int k = {_STEPS - 1}; k > 0; k--) sum += 1 / ((x + k) * (root + k));
        result = distance * sum + ${{m}}log1p(distance / (root + {_STEPS})) + distance / root / x;
    }} else {{
        f64 w = 1 / (x * x), tail = 1.0 / 240 - w * (1.0 / 132 - w * (691.0 / 32760));
        result = ${{m}}log(x) - 0.5 / x - w * (1.0 / 12 - w * (1.0 / 120 - w * (1.0 / 252 - w * tail)));
    }}
    if (!(given < 0)) return ($t)result;
    f64 fraction = given - ${{m}}rint(given);
    if (fraction == 0) return ($t)${{m}}sqrt(given);
    f64 reflected = result - 3.141592653589793 / ${{m}}tan(3.141592653589793 * fraction);
    int cancels = sizeof($t) == 8 && ${{m}}fabs(reflected) < 1 + result / 2;
    return ($t)(cancels ? sg_psi_near_zero_$t(given) : reflected);
}}"""

# CUDA's lgamma, unlike glibc's, loses its digits near the negative zeros.
GAMMALN_CODE = f"""{_STIRLING_CODE}
SG_INLINE $t sg_gammaln_$t($t given) {{
    if (!(given < -2 && given > {_LAST_GAMMALN_ZERO})) return ${{m}}lgamma$f(given);
    f64 plain = ${{m}}lgamma((f64)given);
    if (sizeof($t) == 4 || ${{m}}fabs(plain) > 4) return ($t)plain;
    sg_pair one = sg_pair_of(1, 0), product = one, x = sg_pair_of(given, 0);
    for (; x.high < {_ASYMPTOTIC}; x = sg_pair_add(x, one)) product = sg_pair_mul(product, x);
    sg_pair total = sg_pair_mul(sg_pair_add(x, sg_pair_of(-0.5, 0)), sg_pair_log(x));
    total = sg_pair_add(total, sg_pair_mul(sg_stirling_series(x, 0), x));
    total = sg_pair_add(total, sg_pair_of({_listed(_HALF_LOG_2_PI)}));
    return ($t)sg_pair_sub(total, sg_pair_add(x, sg_pair_log(product))).high;
}}"""
