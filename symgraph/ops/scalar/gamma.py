"""The gamma function and its relatives, and Bessel functions. Those without code run on the host, on SciPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symgraph.graph import Variable
from symgraph.ops.elemwise import Elemwise, define, to_float
from symgraph.ops.scalar.arithmetic import NON_NEGATIVE
from symgraph.ops.scalar.logic import eq, switch
from symgraph.ops.scalar.special import from_scipy
from symgraph.ops.scalar.transcendental import UNIT, exp, log, real_function


def _refuse(*operands: np.ndarray) -> Any:
    raise NotImplementedError(
        "gammainc, gammaincc, polygamma, jv and iv have no derivative in their first argument. "
        "Wrap it in disconnected_grad."
    )


_no_derivative: Elemwise = define("no_derivative", 1, _refuse, "", derivative=lambda g, z, x: [_no_derivative(g)])


def _family(name: str, numpy: Callable[..., Any], slope: Callable[..., Variable], sympy: Any, **facts: Any) -> Elemwise:
    """A function of an order and an argument. `slope` takes both, and is the derivative in the argument."""

    def derivative(g: Variable, z: Variable, order: Variable, x: Variable) -> Sequence[Variable]:
        return [_no_derivative(g), g * slope(order, x)]

    return define(name, 2, numpy, "", derivative=derivative, result=to_float, sympy=sympy, cost=200, **facts)


def _polygamma(n: np.ndarray, x: np.ndarray) -> Any:
    """SciPy climbs from a negative x one step at a time. But f(x) - (-1)**n f(1 - x) has period 1."""
    function, x = from_scipy("polygamma"), x.astype("float64")
    is_far = (x < -30) & (x != np.rint(x))
    if not is_far.any():
        return function(n, x)
    near = np.where(is_far, x - np.rint(x), x)
    mirrored = function(n, np.where(is_far, 1 - x, 1)) - function(n, np.where(is_far, 1 - near, 1))
    return function(n, near) + np.where(is_far, (-1.0) ** n * mirrored, 0)


def _gammaln(x: Any) -> Any:
    """SciPy takes the log of 1 / x, which overflows for a subnormal x."""
    return np.where(np.abs(x) < 1e-30, -np.log(np.abs(x)), from_scipy("gammaln")(x))


def _trigamma(x: np.ndarray) -> Any:
    x = x.astype("float64")
    mirrored = from_scipy("zeta")(2, np.where(x < 0, 1 - x, x))
    return np.where(x < 0, (np.pi / np.sin(np.pi * (x - np.rint(x)))) ** 2 - mirrored, mirrored)


# Both reflect a negative argument, step up to 12 by the recurrence, and end with the asymptotic series.
_DIGAMMA = """
SG_INLINE $t sg_digamma_$t(f64 x) {
    f64 sum = 0;
    if (x < 0) {
        f64 fraction = x - ${m}rint(x);
        sum = fraction == 0 ? ${m}sqrt(x) : -3.141592653589793 / ${m}tan(3.141592653589793 * fraction);
        x = 1 - x;
    }
    for (; x < 12; x += 1) sum -= 1 / x;
    f64 w = 1 / (x * x);
    f64 series = 1.0 / 12 - w * (1.0 / 120 - w * (1.0 / 252 - w * (1.0 / 240 - w * (1.0 / 132 - w * (691.0 / 32760)))));
    return ($t)(sum + ${m}log(x) - 0.5 / x - w * series);
}"""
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

polygamma: Elemwise = _family(
    "polygamma", _polygamma, lambda n, x: polygamma(n + 1, x), lambda sp, n, x: sp.polygamma(n, x)
)
tri_gamma = real_function(
    "tri_gamma",
    _trigamma,
    "sg_trigamma_$t($0)",
    lambda g, z, x: g * polygamma(2, x),
    lambda sp, x: sp.polygamma(1, x),
    support=_TRIGAMMA,
    poles=(0.0,),
    image=NON_NEGATIVE,
    **_SLOW,
)
psi = real_function(
    "psi",
    from_scipy("psi"),
    "sg_digamma_$t($0)",
    lambda g, z, x: g * tri_gamma(x),
    lambda sp, x: sp.polygamma(0, x),
    support=_DIGAMMA,
    poles=(0.0,),
    **_SLOW,
)
gamma = real_function(
    "gamma", from_scipy("gamma"), "${m}tgamma$f($0)", lambda g, z, x: g * z * psi(x), "gamma", poles=(0.0,), **_SLOW
)
gammaln = real_function(
    "gammaln",
    lambda x: _gammaln(np.where(np.isinf(x), np.abs(x), x)),
    "${m}lgamma$f($0)",
    lambda g, z, x: g * psi(x),
    "loggamma",
    poles=(0.0,),
    **_SLOW,
)


def _gamma_density(k: Variable, x: Variable) -> Variable:
    return exp((k - 1) * log(switch(eq(k, 1) & eq(x, 0), 1, x)) - x - gammaln(k))


gammainc = _family(
    "gammainc",
    from_scipy("gammainc"),
    _gamma_density,
    lambda sp, k, x: sp.lowergamma(k, x) / sp.gamma(k),
    image=(0.0, 1.0),
)
gammaincc = _family(
    "gammaincc",
    from_scipy("gammaincc"),
    lambda k, x: -_gamma_density(k, x),
    lambda sp, k, x: sp.uppergamma(k, x) / sp.gamma(k),
    image=(0.0, 1.0),
)

jv: Elemwise = _family(
    "jv", from_scipy("jv"), lambda v, x: (jv(v - 1, x) - jv(v + 1, x)) / 2, lambda sp, v, x: sp.besselj(v, x)
)
iv: Elemwise = _family(
    "iv", from_scipy("iv"), lambda v, x: (iv(v - 1, x) + iv(v + 1, x)) / 2, lambda sp, v, x: sp.besseli(v, x)
)
j0: Elemwise = real_function(
    "j0", from_scipy("j0"), "", lambda g, z, x: -(g * j1(x)), lambda sp, x: sp.besselj(0, x), image=UNIT, **_SLOW
)
j1: Elemwise = real_function(
    "j1",
    from_scipy("j1"),
    "",
    lambda g, z, x: g * (j0(x) - jv(2, x)) / 2,
    lambda sp, x: sp.besselj(1, x),
    image=UNIT,
    **_SLOW,
)
i0: Elemwise = real_function(
    "i0",
    from_scipy("i0"),
    "",
    lambda g, z, x: g * i1(x),
    lambda sp, x: sp.besseli(0, x),
    monotone="even",
    image=(1.0, np.inf),
)
i1: Elemwise = real_function(
    "i1", from_scipy("i1"), "", lambda g, z, x: g * (i0(x) + iv(2, x)) / 2, lambda sp, x: sp.besseli(1, x)
)
