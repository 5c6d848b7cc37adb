"""The error functions and their inverses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from symgraph.graph import Variable
from symgraph.ops.constants import like
from symgraph.ops.scalar.arithmetic import NON_NEGATIVE, inv, sqr
from symgraph.ops.scalar.logic import maximum, switch
from symgraph.ops.scalar.transcendental import UNIT, exp, real_function

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def from_scipy(name: str) -> Callable[..., Any]:
    """A function of scipy.special, which is imported at its first use."""

    def function(*operands: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*operands)

    return function


def _times_gaussian(factor: Any, x: np.ndarray, sign: int) -> Any:
    """factor * exp(sign * x ** 2). The rounding of the square would be magnified, so it is split into an exact part."""
    x = np.clip(x, -30, 30)  # beyond which the result has overflowed or underflowed
    head = x.astype("float32").astype("float64")
    return factor * np.exp(sign * (x - head) * (x + head)) * np.exp(sign * head * head)


def _erfc(x: np.ndarray) -> Any:
    x = x.astype("float64")
    return np.where(x > 0.5, _times_gaussian(from_scipy("erfcx")(x), x, -1), from_scipy("erfc")(x))


def _erfcx(x: np.ndarray) -> Any:
    x = x.astype("float64")
    return np.where(x < 0, _times_gaussian(from_scipy("erfc")(x), x, 1), from_scipy("erfcx")(x))


def _erfcx_slope(g: Variable, z: Variable, x: Variable) -> Variable:
    # The two terms cancel for a large x, where the asymptotic series of their difference takes over.
    start = like(5 if x.dtype.wider else 12, x)
    step, series = sqr(inv(maximum(x, start))), like(1, x)
    for k in range(12, 0, -1):
        series = 1 - like(k + 0.5, x) * step * series
    return g * switch(x > start, like(-_ERF_SLOPE / 2, z) * step * series, 2 * x * z - like(_ERF_SLOPE, z))


def _erfcinv(x: np.ndarray) -> Any:
    """SciPy halves x, which loses the last bit of a subnormal."""
    x = x.astype("float64")
    from_log = from_scipy("ndtri_exp")(np.log(x) - math.log(2)) * -math.sqrt(0.5)
    return np.where(x < 1e-300, from_log, from_scipy("erfcinv")(x))


erf = real_function(
    "erf",
    from_scipy("erf"),
    "sg_erf$f($0)",
    lambda g, z, x: g * like(_ERF_SLOPE, z) * exp(-sqr(x)),
    "erf",
    image=UNIT,
    monotone="increasing",
)
erfc = real_function(
    "erfc",
    _erfc,
    "sg_erfc$f($0)",
    lambda g, z, x: g * like(-_ERF_SLOPE, z) * exp(-sqr(x)),
    "erfc",
    cost=45,
    monotone="decreasing",
    image=(0.0, 2.0),
    keeps_nonzero=True,
)
erfcx = real_function(
    "erfcx",
    _erfcx,
    "sg_erfcx$f($0)",
    _erfcx_slope,
    lambda sp, x: sp.exp(x**2) * sp.erfc(x),
    cost=50,
    monotone="decreasing",
    image=NON_NEGATIVE,
    keeps_nonzero=True,
)

# Numerators and denominators, highest power first, from Wichura's algorithm AS 241 (Applied Statistics 37, 1988).
_QUANTILE_FITS = {
    "centre": (
        (2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987,
         13731.69376550946, 1971.5909503065513, 133.14166789178438, 3.3871328727963665),
        (5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
         5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0),
    ),
    "tail": (
        (0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
         3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835),
        (1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
         0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0),
    ),
    "far_tail": (
        (2.0103343992922881e-07, 2.7115555687434876e-05, 0.0012426609473880784, 0.026532189526576124,
         0.29656057182850487, 1.7848265399172913, 5.463784911164114, 6.657904643501103),
        (2.0442631033899397e-15, 1.421511758316446e-07, 1.8463183175100548e-05, 0.0007868691311456133,
         0.014875361290850615, 0.1369298809227358, 0.599832206555888, 1.0),
    ),
}  # fmt: skip


def _horner(coefficients: tuple[float, ...], variable: str) -> str:
    text = f"($t){coefficients[0]!r}"
    for coefficient in coefficients[1:]:
        text = f"({text}) * {variable} + ($t){coefficient!r}"
    return text


def _quantile_support() -> str:
    """The quantile at p, given q = p - 1/2 and beyond = min(p, 1 - p) * exp(shift). With no branches, it vectorises.

    The shift lets a caller avoid halving a subnormal number.
    """
    parts = [
        f"    $t {region}_{part} = {_horner(coefficients, region)};"
        for region, fit in _QUANTILE_FITS.items()
        for part, coefficients in zip(("above", "below"), fit, strict=True)
    ]
    return "\n".join([
        "\nSG_INLINE $t sg_normal_quantile_$t($t q, $t beyond, $t shift) {",
        "    $t r = ${m}sqrt$f(shift - sg_log$f(beyond));",
        "    $t centre = ($t)0.180625 - q * q, tail = r - ($t)1.6, far_tail = r - 5;",
        *parts,
        "    int central = ${m}fabs$f(q) <= ($t)0.425;",
        "    $t above = central ? centre_above * q : r <= 5 ? tail_above : far_tail_above;",
        "    $t below = central ? centre_below : r <= 5 ? tail_below : far_tail_below;",
        "    $t ratio = above / below;",
        "    return ${m}copysign$f(beyond == 0 ? ($t)SG_INFINITY : ratio, q);",
        "}",
    ])  # fmt: skip


normal_quantile = real_function(
    "normal_quantile",
    from_scipy("ndtri"),
    "sg_normal_quantile_$t($0 - ($t)0.5, $0 < 1 - $0 ? $0 : 1 - $0, 0)",
    lambda g, z, x: g * like(math.sqrt(2 * math.pi), z) * exp(sqr(z) / 2),
    lambda sp, x: sp.sqrt(2) * sp.erfinv(2 * x - 1),
    support=_quantile_support(),
    cost=80,
    domain=(0.0, 1.0),
    poles=(0.0, 1.0),
    monotone="increasing",
)
erfinv = real_function(
    "erfinv",
    from_scipy("erfinv"),
    "sg_normal_quantile_$t($0 / 2, (1 - ${m}fabs$f($0)) / 2, 0) * ($t)0.7071067811865476",
    lambda g, z, x: g * like(1 / _ERF_SLOPE, z) * exp(sqr(z)),
    "erfinv",
    needs=(normal_quantile,),
    cost=80,
    domain=UNIT,
    poles=UNIT,
    monotone="increasing",
)
erfcinv = real_function(
    "erfcinv",
    _erfcinv,
    "sg_normal_quantile_$t((1 - $0) / 2, $0 < 1 ? $0 : 2 - $0, ($t)0.6931471805599453) * ($t)0.7071067811865476",
    lambda g, z, x: g * like(-1 / _ERF_SLOPE, z) * exp(sqr(z)),
    "erfcinv",
    needs=(normal_quantile,),
    cost=80,
    monotone="decreasing",
    domain=(0.0, 2.0),
    poles=(0.0, 2.0),
)
