"""`gammaln(x + step) - gammaln(x)` and the same for `psi`, without subtracting two large numbers.

Where x is large and the step is short, each is the difference of two Stirling series, with the leading terms cancelled
by hand. Anywhere else the plain subtraction is accurate, and these functions give 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from symgraph.graph import Variable
from symgraph.ops.elemwise import IRREGULAR, Elemwise, define, to_float
from symgraph.ops.scalar.gamma import psi, tri_gamma
from symgraph.ops.scalar.logic import only_where

_LARGE = 32
# The coefficients of 1 / z, 1 / z ** 3, ... in gammaln(z). They are enough for float64 from z = 16 on.
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_SLOPES = tuple(-(2 * k + 1) * coefficient for k, coefficient in enumerate(_SERIES))


def is_short_rise(x: Any, step: Any) -> Any:
    return (x > _LARGE) & (abs(step) < x / 2)


def _odd_series(coefficients: Sequence[float], z: np.ndarray) -> Any:
    return np.polyval(coefficients[::-1], 1 / z / z) / z


def _log_gamma_rise(x: np.ndarray, step: np.ndarray) -> Any:
    x, end = x.astype("float64"), x.astype("float64") + step
    rest = _odd_series(_SERIES, end) - _odd_series(_SERIES, x)
    return np.where(is_short_rise(x, step), (x - 0.5) * np.log1p(step / x) + step * (np.log(end) - 1) + rest, 0)


def _psi_rise(x: np.ndarray, step: np.ndarray) -> Any:
    x, end = x.astype("float64"), x.astype("float64") + step
    rest = _odd_series(_SLOPES, end) / end - _odd_series(_SLOPES, x) / x
    return np.where(is_short_rise(x, step), np.log1p(step / x) + step / x / end / 2 + rest, 0)


def _rise(name: str, numpy: Any, coefficients: Sequence[float], formula: str, **facts: Any) -> Elemwise:
    series = "(" * (len(coefficients) - 1) + ") * w + ".join(map(repr, coefficients[::-1]))
    support = f"""
SG_INLINE f64 sg_{name}_series_$t(f64 z) {{
    f64 inverse = 1 / z, w = inverse * inverse;
    return ({series}) * inverse;
}}
SG_INLINE $t sg_{name}_$t(f64 x, f64 step) {{
    f64 end = x + step, at_end = sg_{name}_series_$t(end), at_start = sg_{name}_series_$t(x);
    $t rise = ($t)({formula});
    return (x > {_LARGE}) & (${{m}}fabs(step) < x / 2) ? rise : 0;
}}"""
    code, arguments = f"sg_{name}_$t($0, $1)", (IRREGULAR, IRREGULAR)
    return define(name, 2, numpy, code, result=to_float, support=support, cost=100, arguments=arguments, **facts)


def _slopes(g: Variable, x: Variable, step: Variable, of_x: Variable, of_step: Variable) -> list[Variable]:
    return [only_where(is_short_rise(x, step), g * slope) for slope in (of_x, of_step)]


psi_rise = _rise(
    "psi_rise",
    _psi_rise,
    _SLOPES,
    "sg_log1p(step / x) + step / x / end / 2 + (at_end / end - at_start / x)",
    derivative=lambda g, z, x, step: _slopes(g, x, step, tri_gamma(x + step) - tri_gamma(x), tri_gamma(x + step)),
    sympy=lambda sp, x, step: sp.Piecewise(
        (sp.polygamma(0, x + step) - sp.polygamma(0, x), is_short_rise(x, step)), (0, True)
    ),
)
log_gamma_rise = _rise(
    "log_gamma_rise",
    _log_gamma_rise,
    _SERIES,
    "(x - 0.5) * sg_log1p(step / x) + step * (sg_log(end) - 1) + (at_end - at_start)",
    derivative=lambda g, z, x, step: _slopes(g, x, step, psi_rise(x, step), psi(x + step)),
    sympy=lambda sp, x, step: sp.Piecewise((sp.loggamma(x + step) - sp.loggamma(x), is_short_rise(x, step)), (0, True)),
)
