"""The query `range_class`: can an expression underflow or overflow long before its logarithm does?

The answer decides only whether a rewrite is worth its cost. Every rewrite is right whatever the answer.

`exp(x)` can do both, and `sigmoid(x)` can only underflow. A product can do what either factor can. A sum can overflow
if any term can, and underflow only if all can. So `1 + exp(x)` can only overflow, and its logarithm is rewritten, but
`sigmoid(x) + 1e-8` can do neither, and is left alone.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from symgraph.graph import Apply, Op, Variable
from symgraph.ops.linalg import Det
from symgraph.ops.normalizers import Softmax
from symgraph.ops.products import matmul
from symgraph.ops.reduction import Cumulative, Reduce
from symgraph.ops.scalar.arithmetic import abs_, add, mul, pow_, sub, true_div
from symgraph.ops.scalar.bessel_scaled import ive, kve
from symgraph.ops.scalar.gamma import gamma, i0, i1, iv
from symgraph.ops.scalar.logic import clip, maximum, minimum
from symgraph.ops.scalar.special import erf, erfc
from symgraph.ops.scalar.stable import TIMES_EXP, logistic, masked, saturating, sech_squared, sloped_tanh
from symgraph.ops.scalar.transcendental import cosh, exp, exp2, expm1, log1p, sigmoid, sinh, softplus, tanh
from symgraph.ops.views import conform
from symgraph.rewrites.stability.complements import LEVELS, is_one_minus, without_cancellation
from symgraph.rewrites.stability.normal_forms import (
    Reduction,
    affine,
    as_power,
    choices,
    covers,
    number,
    reduced_axes,
    reduction_in_place,
)
from symgraph.rewrites.stability.queries import Analysis, Query

_HARMLESS_EXPONENT = 20
_STEEP_POWER = 8
# f -> f'(0), for functions that are as small as a small argument.
SLOPES_AT_ZERO: dict[Op, float] = {expm1: 1.0, log1p: 1.0, tanh: 1.0, sloped_tanh: 1.0, erf: 2 / math.sqrt(math.pi)}
# f -> the limits that it approaches exponentially fast
_LIMITS: dict[Op, tuple[float, float]] = {
    sigmoid: (0.0, 1.0),
    logistic: (0.0, 1.0),
    tanh: (-1.0, 1.0),
    sloped_tanh: (-1.0, 1.0),
    erf: (-1.0, 1.0),
    erfc: (0.0, 2.0),
}


class Form(IntEnum):
    """How close an expression is to a single exponential. The closer it is, the cheaper is its rewritten form."""

    MIXED = 0  # a sum with ordinary numbers in it, such as a layer's input or a residual
    WEIGHTED = 1  # a weighted sum of exponentials, such as a mixture or a gate
    POWER = 2  # a power or a long product of ordinary numbers, which is often exact as written
    EXPONENTIAL = 3


class RangeClass(NamedTuple):
    underflows: bool = False
    overflows: bool = False
    form: Form = Form.EXPONENTIAL
    weighted: bool = False  # it has an ordinary factor
    reduced: bool = False  # it is made from a reduction, so that being a scalar does not make it a mere scale
    only_scaled: bool = False  # it is an ordinary tensor times one scale, as in residuals * exp(-log_sigma)
    has_terms: bool = False  # it holds a sum of exponentials, of which some may be negligible

    def __bool__(self) -> bool:
        return self.underflows or self.overflows

    def inverted(self) -> RangeClass:
        return self._replace(underflows=self.overflows, overflows=self.underflows)


ORDINARY = RangeClass()
_SMALL, _LARGE = RangeClass(underflows=True), RangeClass(overflows=True)
_BOTH = RangeClass(underflows=True, overflows=True)
_POWER = RangeClass(underflows=True, overflows=True, form=Form.POWER)


def range_class(analysis: Analysis, variable: Variable) -> Query[RangeClass]:
    node = analysis.node(variable)
    if node is None or not variable.dtype.is_float:
        return ORDINARY
    line = yield affine, variable
    if line.offset:
        return (yield from _of_constant_plus(variable, line.core))
    if line.core is not variable:
        return (yield range_class, line.core)
    if (other := (yield equivalent, variable)) is not None:
        return (yield range_class, other)
    if found := choices(node):
        return (yield from _of_choices(found))
    if node.primitive.scalar is not None:
        return (yield from _of_elementwise(analysis, node))
    return (yield from _of_tensor_op(analysis, node))


def equivalent(analysis: Analysis, variable: Variable) -> Query[Variable | None]:
    """An equal expression that shows how it nears 0, because it lacks a floor that does nothing."""
    op, operands = analysis.op(variable), analysis.operands(variable)
    for x, floor in itertools.permutations(operands) if op == maximum else [operands[:2]] if op == clip else []:
        if (yield number, floor) == 0 and covers(x, variable) and (yield range_class, x) and analysis.range(x).lo >= 0:
            return conform(minimum(x, operands[2]) if op == clip else x, variable.type)
    return None


def _of_constant_plus(variable: Variable, term: Variable) -> Query[RangeClass]:
    inner = yield range_class, term
    respelled = yield without_cancellation, variable, True
    remainder = ORDINARY if respelled is None else (yield range_class, respelled)
    total = _sum_of([inner])
    return total._replace(underflows=remainder.underflows, form=remainder.form if remainder.underflows else total.form)


def _of_elementwise(analysis: Analysis, node: Apply) -> Query[RangeClass]:
    op, first = node.op, node.inputs[0]
    if op in (exp, exp2):
        return _of_exp(analysis, first)._replace(form=Form.EXPONENTIAL if op == exp else Form.POWER)
    if op in TIMES_EXP:
        return _of_exp(analysis, node.inputs[1])._replace(weighted=True)
    if op in (sigmoid, logistic, softplus, erfc, sech_squared, ive):
        return _SMALL
    if op in (cosh, sinh, gamma, i0, i1, kve):
        return _LARGE
    if op == iv:
        return _BOTH
    if op == masked:
        return (yield range_class, first)._replace(weighted=True)
    if op in SLOPES_AT_ZERO:
        inner = yield range_class, first
        small = inner.underflows and inner.form >= Form.POWER and not inner.only_scaled
        return RangeClass(small, op == expm1 and _of_exp(analysis, first).overflows, weighted=small and inner.weighted)
    if op in (abs_, saturating):
        return (yield range_class, first)
    if (power := (yield as_power, node.out)) is not None:
        inner = (yield range_class, power[0]) or (_POWER if abs(power[1]) >= _STEEP_POWER else ORDINARY)
        return inner if power[1] > 0 else inner.inverted()
    if op == pow_:
        return (yield from _of_variable_power(first))
    if op in (mul, true_div):
        left, right = (yield range_class, first), (yield range_class, node.inputs[1])
        return _product_of(node, left, right if op == mul else right.inverted())
    if op in (add, sub):
        if (yield from saturating_difference(analysis, node)) is not None:
            return RangeClass(underflows=True, form=Form.MIXED)
        return (yield from _of_two_terms(analysis, node))
    if op in (maximum, minimum):
        return (yield from _of_extreme(node))
    return ORDINARY


def _of_two_terms(analysis: Analysis, node: Apply) -> Query[RangeClass]:
    for product, filler in itertools.permutations(node.inputs):
        # In mask * p + (1 - mask), the second term is 0 where the first counts.
        for mask in analysis.operands(product) if analysis.op(product) == mul else ():
            if (yield from is_one_minus(analysis, filler, mask)) and not (yield range_class, filler):
                return _sum_of([(yield range_class, product)])
    return _sum_of([(yield range_class, node.inputs[0]), (yield range_class, node.inputs[1])])


def _of_extreme(node: Apply) -> Query[RangeClass]:
    for x, bound in itertools.permutations(node.inputs):
        if (value := (yield number, bound)) is not None and value > 0:
            found = yield range_class, x
            return found._replace(underflows=False) if node.op == maximum else found._replace(overflows=False)
    left, right = (yield range_class, node.inputs[0]), (yield range_class, node.inputs[1])
    if not (left and right):
        return ORDINARY
    both = _sum_of([left, right])
    return both if node.op == maximum else both._replace(underflows=left.underflows or right.underflows)


def _of_exp(analysis: Analysis, exponent: Variable) -> RangeClass:
    bounds = analysis.range(exponent)
    large = bounds.hi > _HARMLESS_EXPONENT and shifted_by_peak(analysis, exponent) is None
    return RangeClass(underflows=bounds.lo < -_HARMLESS_EXPONENT, overflows=large)


def shifted_by_peak(analysis: Analysis, variable: Variable) -> Reduction | None:
    """The reduction, if the variable is `x - max(x)`."""
    if analysis.op(variable) != sub:
        return None
    x, shift = analysis.operands(variable)
    peak = reduction_in_place(analysis, shift, "max")
    return peak if peak is not None and peak.terms is x else None


def _of_variable_power(base: Variable) -> Query[RangeClass]:
    value = yield number, base
    if value is not None:
        return _POWER._replace(overflows=value > 1) if 0 < value < math.inf else ORDINARY
    inner = yield range_class, base
    # Exponents are mostly positive, and a negative one leaves a result that is out of range as it should be.
    return inner if inner else _POWER


def _product_of(node: Apply, left: RangeClass, right: RangeClass) -> RangeClass:
    if left and right:
        return RangeClass(
            left.underflows or right.underflows,
            left.overflows or right.overflows,
            min(left.form, right.form),
            left.weighted or right.weighted,
            left.reduced or right.reduced,
            left.only_scaled and right.only_scaled,
            left.has_terms or right.has_terms,
        )
    found = left or right
    factor, other = node.inputs if left else node.inputs[::-1]
    is_scale = not found.reduced and all(factor.broadcastable) and not all(other.broadcastable)
    return found._replace(weighted=True, only_scaled=found.only_scaled or is_scale) if found else ORDINARY


def _sum_of(terms: Sequence[RangeClass]) -> RangeClass:
    terms = [ORDINARY if term.only_scaled else term for term in terms]
    form = min(term.form if term else Form.MIXED for term in terms)
    if any(term.weighted for term in terms):
        form = min(form, Form.WEIGHTED)
    small, large = all(term.underflows for term in terms), any(term.overflows for term in terms)
    has_terms = sum(map(bool, terms)) > 1 or any(term.has_terms for term in terms)
    return RangeClass(small, large, form, reduced=any(term.reduced for term in terms), has_terms=has_terms)


def _of_choices(options: Sequence[Variable]) -> Query[RangeClass]:
    """A 0 or a 1 among the choices is a mask, and another constant is a floor."""
    found, has_floor = [], False
    for choice in options:
        value = yield number, choice
        has_floor |= value not in (None, 0, 1)
        if value is None:
            found.append((yield range_class, choice))
    found = [choice for choice in found if choice]
    if not found:
        return ORDINARY
    small, large = any(choice.underflows for choice in found), any(choice.overflows for choice in found)
    form, has_terms = min(choice.form for choice in found), any(choice.has_terms for choice in found)
    return RangeClass(small and not has_floor, large, form, weighted=True, has_terms=has_terms)


def saturating_difference(analysis: Analysis, node: Apply) -> Query[tuple[float, Variable, Variable] | None]:
    """(scale, p, q), if a sum is `scale * (p - q)` for two values that have the same `limits`."""
    left, right = (yield affine, node.inputs[0]), (yield affine, node.inputs[1])
    cancels = left.scale == (right.scale if node.op == sub else -right.scale) and not (left.offset or right.offset)
    ends = (yield limits, left.core) if cancels else None
    return (left.scale, left.core, right.core) if ends is not None and ends == (yield limits, right.core) else None


def limits(analysis: Analysis, variable: Variable) -> Query[tuple[float, float] | None]:
    """The two values that a variable approaches exponentially fast, as a distribution function does 0 and 1."""
    node = analysis.node(variable)
    scale, core, offset = yield affine, variable
    if core is not variable:
        ends = None if offset or scale < 0 else (yield limits, core)
        return (scale * ends[0], scale * ends[1]) if ends is not None and scale * ends[1] in LEVELS else None
    if node is None:
        return None
    if node.primitive.is_rearrangement:
        return (yield limits, node.inputs[0])
    if choices(node):
        found = set()
        for choice in choices(node):
            if (yield number, choice) is None:
                found.add((yield limits, choice))
        return found.pop() if len(found) == 1 else None
    return None if node.primitive.scalar is None else _LIMITS.get(node.op)


def _of_tensor_op(analysis: Analysis, node: Apply) -> Query[RangeClass]:
    op = node.op
    if node.primitive.is_rearrangement:
        return (yield range_class, node.inputs[0])
    if isinstance(op, Softmax):
        return _SMALL
    if op == Det():
        return _POWER._replace(reduced=True)
    if op == matmul:
        left, right = (yield range_class, node.inputs[0]), (yield range_class, node.inputs[1])
        return _sum_of([_product_of(node, left, right)._replace(form=Form.MIXED, reduced=True)])
    if not isinstance(op, Reduce | Cumulative):
        return ORDINARY
    inner = yield range_class, node.inputs[0]
    if op.kind == "prod":
        is_pure = inner and not inner.weighted and inner.form >= Form.POWER
        return (inner if is_pure else _POWER)._replace(reduced=True)
    exponent = analysis.argument(node.inputs[0], exp)
    peak = None if exponent is None else shifted_by_peak(analysis, exponent)
    if peak is not None and reduced_axes(node, "sum") == peak.axes:
        return ORDINARY
    return _sum_of([inner])._replace(reduced=True, has_terms=inner.has_terms or op.kind == "sum")
