"""The error and gamma functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from symgraph.ops.constants import like
from symgraph.ops.scalar.arithmetic import NON_NEGATIVE, sqr
from symgraph.ops.scalar.transcendental import UNIT, exp, real_function

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def from_scipy(name: str) -> Callable[..., Any]:
    """A function of scipy.special, which is imported at its first use."""

    def function(*operands: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*operands)

    return function


erf = real_function(
    "erf", from_scipy("erf"), "sg_erf$f($0)", lambda g, z, x: g * like(_ERF_SLOPE, z) * exp(-sqr(x)), "erf", image=UNIT
)
erfc = real_function(
    "erfc",
    from_scipy("erfc"),
    "${m}erfc$f($0)",
    lambda g, z, x: g * like(-_ERF_SLOPE, z) * exp(-sqr(x)),
    "erfc",
    monotone="decreasing",
    image=(0.0, 2.0),
)
erfcx = real_function(
    "erfcx",
    from_scipy("erfcx"),
    "sg_scaled_erfc_$t($0)",
    lambda g, z, x: g * (2 * x * z - like(_ERF_SLOPE, z)),
    lambda sp, x: sp.exp(x**2) * sp.erfc(x),
    support="""
SG_INLINE $t sg_scaled_erfc_$t(f64 x) {
    if (x < 6) return ($t)(${m}exp(x * x) * ${m}erfc(x));
    f64 fraction = x; /* Laplace's continued fraction */
    for (int k = 24; k > 0; k--) fraction = x + 0.5 * k / fraction;
    return ($t)(0.5641895835477563 / fraction);
}""",
    cost=100,
    monotone="decreasing",
    image=NON_NEGATIVE,
)
