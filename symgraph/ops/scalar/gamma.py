"""The gamma function and its relatives, and Bessel functions. Those without code run on the host, on SciPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symgraph.graph import Variable
from symgraph.ops.elemwise import IRREGULAR, Argument, Elemwise, define, to_float
from symgraph.ops.scalar import bessel_values, gamma_values
from symgraph.ops.scalar.arithmetic import NON_NEGATIVE
from symgraph.ops.scalar.logic import eq, switch
from symgraph.ops.scalar.special import from_scipy
from symgraph.ops.scalar.transcendental import UNIT, exp, log, real_function


def _refuse(*operands: np.ndarray) -> Any:
    raise NotImplementedError(
        "gammainc, gammaincc, polygamma, jv, iv, ive and kve have no derivative in their first argument. "
        "Wrap it in disconnected_grad."
    )


no_derivative: Elemwise = define("no_derivative", 1, _refuse, "", derivative=lambda g, z, x: [no_derivative(g)])


def _family(name: str, numpy: Callable[..., Any], slope: Callable[..., Variable], sympy: Any, **facts: Any) -> Elemwise:
    """A function of an order and an argument. `slope` takes both, and is the derivative in the argument."""

    def derivative(g: Variable, z: Variable, order: Variable, x: Variable) -> Sequence[Variable]:
        return [no_derivative(g), g * slope(order, x)]

    return define(name, 2, numpy, "", derivative=derivative, result=to_float, sympy=sympy, cost=200, **facts)


def _trigamma(x: np.ndarray) -> Any:
    x = x.astype("float64")
    mirrored = from_scipy("zeta")(2, np.where(x < 0, 1 - x, x))
    return np.where(x < 0, (np.pi / np.sin(np.pi * (x - np.rint(x)))) ** 2 - mirrored, mirrored)


# It reflects a negative argument, steps up to 12 by the recurrence, and ends with the asymptotic series.
_TRIGAMMA = """
SG_INLINE $t sg_trigamma_$t(f64 x) {
    f64 mirror = 0, sign = 1, sum = 0;
    if (x < 0) {
        mirror = 3.141592653589793 / ${m}sin(3.141592653589793 * (x - ${m}rint(x)));
        sign = -1;
        x = 1 - x;
    }
    for (; x < 12; x += 1) sum += 1 / (x * x);
    f64 w = 1 / (x * x);
    f64 series = 1.0 / 6 - w * (1.0 / 30 - w * (1.0 / 42 - w * (1.0 / 30 - w * (5.0 / 66 - w * (691.0 / 2730)))));
    return ($t)(mirror * mirror + sign * (sum + 0.5 * w + (1 + w * series) / x));
}"""
_SLOW: dict[str, Any] = {"monotone": None, "cost": 150}
_FITTED: dict[str, Any] = {"monotone": None, "cost": 70}
_POLES: dict[str, Any] = {"poles": (0.0,), "negative_poles": True}
_BOTH_NON_NEGATIVE = (Argument(None, NON_NEGATIVE, poles=(0.0,)), Argument(None, NON_NEGATIVE))
_COUNT = Argument(None, (0.0, 0.0), negative_poles=True, unless_whole=0, name="order")  # 0, 1, 2, ...
BESSEL_ARGUMENTS = (IRREGULAR, Argument(None, NON_NEGATIVE, poles=(0.0,), unless_whole=0))  # a pole for negative orders

polygamma: Elemwise = _family(
    "polygamma",
    gamma_values.polygamma,
    lambda n, x: polygamma(n + 1, x),
    lambda sp, n, x: sp.polygamma(n, x),
    arguments=(_COUNT, Argument(None, **_POLES)),
)
tri_gamma = real_function(
    "tri_gamma",
    _trigamma,
    "sg_trigamma_$t($0)",
    lambda g, z, x: g * polygamma(2, x),
    lambda sp, x: sp.polygamma(1, x),
    support=_TRIGAMMA,
    **_POLES,
    image=NON_NEGATIVE,
    **_FITTED,
)
psi = real_function(
    "psi",
    gamma_values.psi,
    "sg_digamma_$t($0)",
    lambda g, z, x: g * tri_gamma(x),
    lambda sp, x: sp.polygamma(0, x),
    support=gamma_values.PSI_CODE,
    **_POLES,
    **_FITTED,
)
gamma = real_function(
    "gamma", from_scipy("gamma"), "${m}tgamma$f($0)", lambda g, z, x: g * z * psi(x), "gamma", **_POLES, **_SLOW
)
gammaln = real_function(
    "gammaln",
    gamma_values.gammaln,
    "sg_gammaln_$t($0)",
    lambda g, z, x: g * psi(x),
    "loggamma",
    support=gamma_values.GAMMALN_CODE,
    **_POLES,
    **_FITTED,
)


def _gamma_density(k: Variable, x: Variable) -> Variable:
    return exp((k - 1) * log(switch(eq(k, 1) & eq(x, 0), 1, x)) - x - gammaln(k))


gammainc = _family(
    "gammainc",
    from_scipy("gammainc"),
    _gamma_density,
    lambda sp, k, x: sp.lowergamma(k, x) / sp.gamma(k),
    image=(0.0, 1.0),
    arguments=_BOTH_NON_NEGATIVE,
)
gammaincc = _family(
    "gammaincc",
    from_scipy("gammaincc"),
    lambda k, x: -_gamma_density(k, x),
    lambda sp, k, x: sp.uppergamma(k, x) / sp.gamma(k),
    image=(0.0, 1.0),
    arguments=_BOTH_NON_NEGATIVE,
)

jv: Elemwise = _family(
    "jv",
    bessel_values.jv,
    lambda v, x: (jv(v - 1, x) - jv(v + 1, x)) / 2,
    lambda sp, v, x: sp.besselj(v, x),
    arguments=BESSEL_ARGUMENTS,
)
iv: Elemwise = _family(
    "iv",
    bessel_values.iv,
    lambda v, x: (iv(v - 1, x) + iv(v + 1, x)) / 2,
    lambda sp, v, x: sp.besseli(v, x),
    arguments=BESSEL_ARGUMENTS,
)
j0: Elemwise = real_function(
    "j0", bessel_values.j0, "", lambda g, z, x: -(g * j1(x)), lambda sp, x: sp.besselj(0, x), image=UNIT, **_SLOW
)
j1: Elemwise = real_function(
    "j1",
    bessel_values.j1,
    "",
    lambda g, z, x: g * (j0(x) - jv(2, x)) / 2,
    lambda sp, x: sp.besselj(1, x),
    image=UNIT,
    **_SLOW,
)
i0: Elemwise = real_function(
    "i0",
    bessel_values.i0,
    "",
    lambda g, z, x: g * i1(x),
    lambda sp, x: sp.besseli(0, x),
    monotone="even",
    image=(1.0, np.inf),
)
i1: Elemwise = real_function(
    "i1",
    bessel_values.i1,
    "",
    lambda g, z, x: g * (i0(x) + iv(2, x)) / 2,
    lambda sp, x: sp.besseli(1, x),
    monotone="increasing",
)
