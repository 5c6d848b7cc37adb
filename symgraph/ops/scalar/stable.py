"""The functions that the stability rules rewrite to. Their derivatives are as safe as they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from symgraph.graph import Variable
from symgraph.graph.interval import point
from symgraph.ops.constants import like
from symgraph.ops.elemwise import (
    EXACT,
    INCREASING,
    IRREGULAR,
    PIECEWISE,
    ROUNDED,
    SCALARS,
    Argument,
    Elemwise,
    define,
    to_float,
)
from symgraph.ops.scalar.arithmetic import NON_NEGATIVE, inv, sqr
from symgraph.ops.scalar.logic import clip, eq, invert, isinf, isnan, maximum, neq, only_where, switch
from symgraph.ops.scalar.special import erfcx, from_scipy
from symgraph.ops.scalar.transcendental import exp, expm1, real_function, sigmoid, tanh

_LOG_2 = math.log(2)
_NON_POSITIVE = (-math.inf, 0.0)


def _marker(name: str, **facts: Any) -> Elemwise:
    return define(name, 1, lambda x: x, "$0", monotone="increasing", ulps=EXACT, sympy=lambda sp, x: x, **facts)


# A value that is already in its stable form. The rules do not look behind it.
barrier = _marker("barrier", derivative=lambda g, z, x: [g])
# A shift or scale that cancels from the result, and so needs no gradient.
stop_gradient = _marker("stop_gradient")
# The argument of a function that is flat at infinity. Once it has overflowed, it gets no gradient, rather than 0 * inf.
saturating = _marker(
    "saturating", derivative=lambda g, z, x: [only_where(invert(isinf(x)), g)], selects=lambda x: [invert(isinf(x))]
)


def _finite_at_zero(g: Variable, z: Variable, x: Variable) -> Sequence[Variable]:
    largest = g.dtype.max
    return [switch(eq(x, 0), clip(g, like(-largest, g), like(largest, g)), g)]


# A matrix product that is one part of a sum. Where its weights are all 0, its gradient can overflow. That is then kept
# finite, so that it gives 0 and not NaN when it meets those weights.
kept_finite = _marker("kept_finite", derivative=_finite_at_zero)
# Once gradients are taken and the stability rules have run, these do nothing.
MARKERS = (barrier, stop_gradient, saturating, kept_finite)

# The first operand, with the gradient of the second where it is infinite. The two are spellings of one number.
slope_past_overflow = define(
    "slope_past_overflow",
    2,
    lambda x, other: np.broadcast_arrays(x, other)[0],
    "$0",
    derivative=lambda g, z, x, other: [only_where(invert(isinf(x)), g), only_where(isinf(x), g)],
    selects=lambda x, other: [invert(isinf(x)), isinf(x)],
    result=to_float,
    sympy=lambda sp, x, other: x,
    ulps=EXACT,
    bounds=lambda numbers, x, other: x,
)

# The sigmoid, with a slope that keeps its digits where the value rounds to 1, for the price of a second exp.
SCALARS["logistic"] = replace(sigmoid.scalar, name="logistic", derivative=lambda g, z, x: [g * (z * logistic(-x))])
logistic: Elemwise = Elemwise(SCALARS["logistic"])

# What is left of sqrt(x)**2 or exp(log(x)).
non_negative = real_function(
    "non_negative",
    lambda x: np.where(x < 0, x.dtype.type(np.nan), x),
    "$0 < 0 ? SG_NAN : $0",
    lambda g, z, x: g,
    lambda sp, x: x,
    cost=1,
    domain=NON_NEGATIVE,
    image=NON_NEGATIVE,
    monotone="increasing",
    ulps=EXACT,
)

log1mexp = real_function(
    "log1mexp",
    lambda x: np.where(x < -_LOG_2, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    "sg_log1mexp_$t($0)",
    lambda g, z, x: g * (exp(x) / expm1(x)),
    lambda sp, x: sp.log(1 - sp.exp(x)),
    support="""
SG_INLINE $t sg_log1mexp_$t($t x) {
    $t far = sg_log1p$f(-sg_exp$f(x)), near = sg_log$f(-sg_expm1$f(x));
    return x < -0.6931472f ? far : near;
}""",
    cost=85,
    monotone="decreasing",
    domain=_NON_POSITIVE,
    image=_NON_POSITIVE,
    poles=(0.0,),
)


def _log_cosh(x: np.ndarray) -> Any:
    # cosh(x) - 1 = expm1(x)**2 / (2 exp(x)). Past 20, the result grows as x does.
    size = np.abs(x)
    inner = np.minimum(size, 20)
    rise = np.expm1(inner)
    return np.log1p(rise * rise / (2 + 2 * rise)) + (size - inner)


log_cosh = real_function(
    "log_cosh",
    _log_cosh,
    "sg_log_cosh_$t($0)",
    lambda g, z, x: g * tanh(x),
    lambda sp, x: sp.log(sp.cosh(x)),
    support="""
SG_INLINE $t sg_log_cosh_$t($t x) {
    $t size = ${m}fabs$f(x), inner = size > 20 ? 20 : size, rise = sg_expm1$f(inner);
    return sg_log1p$f(rise * rise / (2 + 2 * rise)) + (size - inner);
}""",
    cost=50,
    monotone="even",
    image=NON_NEGATIVE,
    keeps_nonzero=True,
)


def _sech_squared(x: np.ndarray) -> Any:
    small = np.exp(-2 * np.abs(x))
    return np.minimum(4 * small / ((1 + small) * (1 + small)), 1)


sech_squared = real_function(
    "sech_squared",
    _sech_squared,
    "sg_sech_squared_$t($0)",
    lambda g, z, x: g * (-2 * z * tanh(x)),
    lambda sp, x: 1 / sp.cosh(x) ** 2,
    support="""
SG_INLINE $t sg_sech_squared_$t($t x) {
    $t small = sg_exp$f(-2 * ${m}fabs$f(x));
    $t value = 4 * small / ((1 + small) * (1 + small));
    return value > 1 ? 1 : value;
}""",
    cost=28,
    monotone=None,
    image=(0.0, 1.0),
    keeps_nonzero=True,
)
# The same for tanh as `logistic` is for the sigmoid.
SCALARS["sloped_tanh"] = replace(tanh.scalar, name="sloped_tanh", derivative=lambda g, z, x: [g * sech_squared(x)])
sloped_tanh: Elemwise = Elemwise(SCALARS["sloped_tanh"])


def _erfc_hazard_slope(g: Variable, z: Variable, x: Variable) -> Variable:
    # z - 2 x cancels for a large x, where its asymptotic series takes over.
    start = like(8 if x.dtype.wider else 60, x)
    step = inv(maximum(x, start))
    series = step * (1 - sqr(step) * (1 - sqr(step) * (like(2.5, x) - sqr(step) * like(9.25, x))))
    return g * (z * switch(x > start, series, z - 2 * x))


# The slope of -log(erfc(x)).
erfc_hazard = real_function(
    "erfc_hazard",
    lambda x: 2 / math.sqrt(math.pi) / erfcx.scalar.numpy(x),
    "($t)1.1283791670955126 / sg_erfcx$f($0)",
    _erfc_hazard_slope,
    lambda sp, x: 2 * sp.exp(-(x**2)) / (sp.sqrt(sp.pi) * sp.erfc(x)),
    cost=55,
    image=NON_NEGATIVE,
    monotone="increasing",
    keeps_nonzero=True,
)
log_erfc = real_function(
    "log_erfc",
    lambda x: np.where(x < 0.5, np.log1p(-from_scipy("erf")(x)), np.log(erfcx.scalar.numpy(x)) - x * x),
    "sg_log_erfc_$t($0)",
    lambda g, z, x: -(g * erfc_hazard(x)),
    lambda sp, x: sp.log(sp.erfc(x)),
    support="""
SG_INLINE $t sg_log_erfc_$t($t x) {
    $t near = sg_log1p$f(-sg_erf$f(x)), far = sg_log$f(sg_erfcx$f(x)) - x * x;
    return x < 0.5f ? near : far;
}""",
    cost=120,
    monotone="decreasing",
    image=(-math.inf, _LOG_2),
)


def reached(gradient: Variable, log_total: Variable) -> Variable:
    """False for a log-probability of -inf that nothing depends on, whose terms get 0 rather than 0 * (0 / 0)."""
    return invert(eq(gradient, 0) & eq(log_total, like(-math.inf, log_total)))


def _logaddexp_derivative(g: Variable, z: Variable, x: Variable, y: Variable) -> Sequence[Variable]:
    lead = only_where(reached(g, z), x - y)
    return [g * logistic(lead), g * logistic(-lead)]


logaddexp = define(
    "log_add_exp",
    2,
    np.logaddexp,
    "sg_log_add_exp_$t($0, $1)",
    derivative=_logaddexp_derivative,
    result=to_float,
    support="""
SG_INLINE $t sg_log_add_exp_$t($t x, $t y) {
    $t lead = x == y ? 0 : ${m}fabs$f(x - y);
    return (x > y ? x : y) + sg_log1p$f(sg_exp$f(-lead));
}""",
    cost=48,
    sympy=lambda sp, x, y: sp.log(sp.exp(x) + sp.exp(y)),
    arguments=(INCREASING, INCREASING),
)


def _times_exp(factor: np.ndarray, x: np.ndarray) -> Any:
    half = np.exp(x / 2)
    decides = ((factor == 0) & (x < np.inf)) | (np.isinf(factor) & (x > -np.inf))
    return np.where(decides, factor, factor * half * half)


# factor * exp(x), also where exp(x) alone is out of range.
times_exp: Elemwise = define(
    "times_exp",
    2,
    _times_exp,
    "sg_times_exp_$t($0, $1)",
    derivative=lambda g, z, factor, x: [times_exp(g, x), product_times_exp(g, factor, x)],
    result=to_float,
    support="""
SG_INLINE $t sg_times_exp_$t($t factor, $t x) {
    $t half = sg_exp$f(x / 2), product = factor * half * half;
    int decides = ((factor == 0) & (x < SG_INFINITY)) | ((${m}fabs$f(factor) == SG_INFINITY) & (x > -SG_INFINITY));
    return decides ? factor : product;
}""",
    cost=26,
    sympy=lambda sp, factor, x: factor * sp.exp(x),
    arguments=(Argument("increasing", ordinary=1.0), PIECEWISE),
    keeps_nonzero=True,
)


# The same for a term of a softmax, whose slope takes no second exp. So a subnormal share lacks digits in the gradient.
SCALARS["weighted_share"] = replace(
    times_exp.scalar,
    name="weighted_share",
    derivative=lambda g, z, factor, x: [times_exp(g, x), g * z],
)
weighted_share: Elemwise = Elemwise(SCALARS["weighted_share"])
TIMES_EXP = (times_exp, weighted_share)


def _product_times_exp(first: np.ndarray, factor: np.ndarray, x: np.ndarray) -> Any:
    half, inner = np.exp(x / 2), _times_exp(factor, x)
    is_subnormal = (np.abs(inner) < np.finfo(inner.dtype).tiny) & (half < 1)
    return np.where(is_subnormal, first * (factor * half) * half, first * inner)


# first * times_exp(factor, x), which is a slope of that. A large `first` gets back the digits of a subnormal.
product_times_exp: Elemwise = define(
    "product_times_exp",
    3,
    _product_times_exp,
    "sg_product_times_exp_$t($0, $1, $2)",
    derivative=lambda g, z, first, factor, x: [product_times_exp(g, factor, x), product_times_exp(g, first, x), g * z],
    result=to_float,
    support=f"""
SG_INLINE $t sg_product_times_exp_$t($t first, $t factor, $t x) {{
    $t half = sg_exp$f(x / 2), inner = sg_times_exp_$t(factor, x);
    $t tiny = sizeof(x) == 4 ? ($t){2.0**-126!r} : ($t){2.0**-1022!r}, late = first * (factor * half) * half;
    return ((${{m}}fabs$f(inner) < tiny) & (half < 1)) ? late : first * inner;
}}""",
    needs=(times_exp,),
    cost=30,
    sympy=lambda sp, first, factor, x: first * factor * sp.exp(x),
    arguments=(PIECEWISE, PIECEWISE, PIECEWISE),
    keeps_nonzero=True,
)


def _weighted_derivative(g: Variable, z: Variable, weight: Variable, x: Variable) -> Sequence[Variable]:
    return [only_where(invert(eq(other, 0) & isinf(g)), g) * other for other in (x, weight)]


# weight * x. The gradient for a weight of 0 can overflow, as it does where a large exponential is masked, but x has
# no part in the result there and gets 0.
weighted = define(
    "weighted",
    2,
    np.multiply,
    "$0 * $1",
    derivative=_weighted_derivative,
    sympy=lambda sp, w, x: w * x,
    ulps=ROUNDED,
    arguments=(PIECEWISE, PIECEWISE),
    keeps_nonzero=True,
)


def _is_kept(x: Variable, mask: Variable) -> Variable:
    return (mask if mask.dtype == "bool" else neq(mask, 0)) | isnan(x)


# x where the mask is not 0, and 0 elsewhere, even for an infinite x. As in a product with the mask, a NaN stays.
masked = define(
    "masked",
    2,
    lambda x, keep: np.where(keep | (x != x), x, x.dtype.type(0)),
    "($1 | ($0 != $0)) ? $0 : 0",
    derivative=lambda g, z, x, mask: [only_where(_is_kept(x, mask), g), None],
    selects=lambda x, mask: [_is_kept(x, mask), None],
    result=lambda x, mask: to_float(x),
    operands=lambda given, result: [result, "bool"],
    sympy=lambda sp, x, c: sp.Piecewise((x, c if c.is_Boolean or c.is_Relational else sp.Ne(c, 0)), (0, True)),
    ulps=EXACT,
    arguments=(INCREASING, IRREGULAR),
    bounds=lambda numbers, x, mask: x.join(point(0.0)),
)

# A power of two to divide by before squaring, given the float64 sum of squares without it. It is 1 unless that sum has
# overflowed or lost digits to underflow. Small terms and their gradients underflow by as much as it differs from 1, so
# it is large only where the sum is of no use at all.
root_scale = define(
    "root_scale",
    1,
    lambda total: np.select([total == np.inf, total <= 0, total < 2.0**-900], [2.0**600, 2.0**-600, 2.0**-100], 1.0),
    f"$0 == SG_INFINITY ? {2.0**600!r} : $0 <= 0 ? {2.0**-600!r} : $0 < {2.0**-900!r} ? {2.0**-100!r} : 1.0",
    result=lambda given: "float64",
    cost=4,
    monotone="increasing",
    image=(2.0**-600, 2.0**600),
    ulps=EXACT,
)
