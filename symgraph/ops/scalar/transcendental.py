"""Exponentials, logarithms, and the trigonometric and hyperbolic functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symgraph.graph import Variable
from symgraph.ops.constants import like
from symgraph.ops.elemwise import IRREGULAR, Argument, Elemwise, Monotony, define, to_float
from symgraph.ops.scalar.arithmetic import NON_NEGATIVE, sqr, sqrt

UNIT = (-1.0, 1.0)


def real_function(
    name: str,
    numpy: Callable[..., Any],
    code: str,
    derivative: Callable[..., Variable],
    sympy: Any,
    *,
    monotone: Monotony | None,
    **facts: Any,
) -> Elemwise:
    """A float function of one argument. `derivative` takes (g, z, x); `sympy` may be the name of SymPy's function."""
    facts.setdefault("cost", 20)
    return define(
        name,
        1,
        numpy,
        code,
        result=to_float,
        derivative=lambda g, z, x: [derivative(g, z, x)],
        sympy=(lambda sp, x: getattr(sp, sympy)(x)) if isinstance(sympy, str) else sympy,
        monotone=monotone,
        **facts,
    )


_LOGARITHM: dict[str, Any] = {"monotone": "increasing", "domain": NON_NEGATIVE, "poles": (0.0,)}

exp = real_function(
    "exp",
    np.exp,
    "sg_exp$f($0)",
    lambda g, z, x: g * z,
    "exp",
    image=NON_NEGATIVE,
    monotone="increasing",
    keeps_nonzero=True,
)
exp2 = real_function(
    "exp2",
    np.exp2,
    "${m}exp2$f($0)",
    lambda g, z, x: g * z * like(math.log(2), z),
    lambda sp, x: 2**x,
    image=NON_NEGATIVE,
    monotone="increasing",
    keeps_nonzero=True,
)
expm1 = real_function(
    "expm1",
    np.expm1,
    "sg_expm1$f($0)",
    lambda g, z, x: g * exp(x),
    lambda sp, x: sp.exp(x) - 1,
    image=(-1.0, math.inf),
    monotone="increasing",
)
log = real_function("log", np.log, "sg_log$f($0)", lambda g, z, x: g / x, "log", **_LOGARITHM)
log2 = real_function(
    "log2",
    np.log2,
    "${m}log2$f($0)",
    lambda g, z, x: g / (x * like(math.log(2), z)),
    lambda sp, x: sp.log(x, 2),
    **_LOGARITHM,
)
log10 = real_function(
    "log10",
    np.log10,
    "${m}log10$f($0)",
    lambda g, z, x: g / x * like(1 / math.log(10), z),
    lambda sp, x: sp.log(x, 10),
    **_LOGARITHM,
)
log1p = real_function(
    "log1p",
    np.log1p,
    "sg_log1p$f($0)",
    lambda g, z, x: g / (1 + x),
    lambda sp, x: sp.log(1 + x),
    domain=(-1.0, math.inf),
    poles=(-1.0,),
    monotone="increasing",
)


def _sigmoid(x: np.ndarray) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, x.dtype.type(1)) / (1 + small)


sigmoid = real_function(
    "sigmoid",
    _sigmoid,
    "sg_sigmoid$f($0)",
    lambda g, z, x: g * z * (1 - z),
    lambda sp, x: 1 / (1 + sp.exp(-x)),
    cost=26,
    image=(0.0, 1.0),
    monotone="increasing",
    keeps_nonzero=True,
)
softplus = real_function(
    "softplus",
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "($0 < 0 ? 0 : $0) + sg_log1p$f(sg_exp$f(-${m}fabs$f($0)))",
    lambda g, z, x: g * sigmoid(x),
    lambda sp, x: sp.log(1 + sp.exp(x)),
    cost=45,
    image=NON_NEGATIVE,
    monotone="increasing",
    keeps_nonzero=True,
)

sin: Elemwise = real_function(
    "sin", np.sin, "sg_sin$f($0)", lambda g, z, x: g * cos(x), "sin", monotone=None, image=UNIT
)
cos: Elemwise = real_function(
    "cos", np.cos, "sg_cos$f($0)", lambda g, z, x: -(g * sin(x)), "cos", monotone=None, image=UNIT
)
tan = real_function("tan", np.tan, "${m}tan$f($0)", lambda g, z, x: g * (1 + sqr(z)), "tan", monotone=None)
arcsin = real_function(
    "arcsin",
    np.arcsin,
    "${m}asin$f($0)",
    lambda g, z, x: g / sqrt((1 - x) * (1 + x)),
    "asin",
    domain=UNIT,
    steep=UNIT,
    monotone="increasing",
)
arccos = real_function(
    "arccos",
    np.arccos,
    "${m}acos$f($0)",
    lambda g, z, x: -(g / sqrt((1 - x) * (1 + x))),
    "acos",
    monotone="decreasing",
    domain=UNIT,
    steep=UNIT,
)
arctan = real_function(
    "arctan", np.arctan, "${m}atan$f($0)", lambda g, z, x: g / (1 + sqr(x)), "atan", monotone="increasing"
)


def _arctan2_derivative(g: Variable, z: Variable, y: Variable, x: Variable) -> Sequence[Variable]:
    radius = hypot(x, y)
    return [g * (x / radius / radius), -(g * (y / radius / radius))]


hypot = define(
    "hypot",
    2,
    np.hypot,
    "${m}hypot$f($0, $1)",
    derivative=lambda g, z, x, y: [g * (x / z), g * (y / z)],
    result=to_float,
    cost=30,
    decides=(0, 1),
    image=NON_NEGATIVE,
    sympy=lambda sp, x, y: sp.sqrt(x**2 + y**2),
    arguments=(Argument("even"), Argument("even")),
    keeps_nonzero=True,
)
arctan2 = define(
    "arctan2",
    2,
    np.arctan2,
    "${m}atan2$f($0, $1)",
    derivative=_arctan2_derivative,
    result=to_float,
    cost=40,
    absorbs=(0, 1),
    image=(-math.pi, math.pi),
    sympy=lambda sp, y, x: sp.atan2(y, x),
    arguments=(IRREGULAR, IRREGULAR),
)

sinh: Elemwise = real_function(
    "sinh", np.sinh, "${m}sinh$f($0)", lambda g, z, x: g * cosh(x), "sinh", monotone="increasing"
)
cosh: Elemwise = real_function(
    "cosh", np.cosh, "${m}cosh$f($0)", lambda g, z, x: g * sinh(x), "cosh", monotone="even", image=(1.0, math.inf)
)
tanh = real_function(
    "tanh",
    np.tanh,
    "sg_tanh$f($0)",
    lambda g, z, x: g * (1 - sqr(z)),
    "tanh",
    image=UNIT,
    cost=26,
    monotone="increasing",
)
arcsinh = real_function(
    "arcsinh", np.arcsinh, "${m}asinh$f($0)", lambda g, z, x: g / hypot(x, 1), "asinh", monotone="increasing"
)
arccosh = real_function(
    "arccosh",
    np.arccosh,
    "${m}acosh$f($0)",
    lambda g, z, x: g / (sqrt(x - 1) * sqrt(x + 1)),
    "acosh",
    domain=(1.0, math.inf),
    steep=(1.0,),
    monotone="increasing",
)
arctanh = real_function(
    "arctanh",
    np.arctanh,
    "${m}atanh$f($0)",
    lambda g, z, x: g / ((1 - x) * (1 + x)),
    "atanh",
    domain=UNIT,
    poles=UNIT,
    monotone="increasing",
)
