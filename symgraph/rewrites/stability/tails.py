"""The question "can this underflow or overflow long before its logarithm does?".

The answer decides only whether a rewrite is worth its cost. Every rewrite is right whatever the answer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from symgraph.graph import Apply, Op, Variable, is_float
from symgraph.ops.assembly import Concatenate
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.gathering import Put
from symgraph.ops.normalizers import LogSoftmax, Softmax
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import Cumulative, Reduce
from symgraph.ops.scalar.arithmetic import abs_, add, mul, pow_, sub, true_div
from symgraph.ops.scalar.gamma import gamma
from symgraph.ops.scalar.logic import clip, maximum, minimum, switch
from symgraph.ops.scalar.special import erf, erfc
from symgraph.ops.scalar.stable import logistic, saturating, sech_squared, sloped_tanh, times_exp
from symgraph.ops.scalar.transcendental import cosh, exp, exp2, expm1, log1p, sigmoid, sinh, softplus, tanh
from symgraph.ops.slicing import SetSlice
from symgraph.ops.views import conform
from symgraph.rewrites.stability.gaps import LEVELS, is_one_minus, without_cancellation
from symgraph.rewrites.stability.inquiry import Asking, Inquiry
from symgraph.rewrites.stability.spelling import (
    MOVES,
    Reduction,
    affine,
    as_power,
    covers,
    number,
    reduction_in_place,
    through_move,
)

_HARMLESS_EXPONENT = 20
_STEEP_POWER = 8
# f -> f'(0), for functions that are as small as a small argument.
SLOPES_AT_ZERO: dict[Op, float] = {expm1: 1.0, log1p: 1.0, tanh: 1.0, sloped_tanh: 1.0, erf: 2 / math.sqrt(math.pi)}
# f -> the limits that it approaches exponentially fast
_LIMITS = {
    sigmoid: (0.0, 1.0),
    logistic: (0.0, 1.0),
    tanh: (-1.0, 1.0),
    sloped_tanh: (-1.0, 1.0),
    erf: (-1.0, 1.0),
    erfc: (0.0, 2.0),
}


class Purity(IntEnum):
    MIXED = 0  # a sum with ordinary numbers in it, such as a layer's input or a residual
    WEIGHTED = 1  # a weighted sum of exponentials, such as a mixture or a gate
    POWER = 2  # a power or a long product of ordinary numbers, which is often exact as written
    EXPONENTIAL = 3


class Tails(NamedTuple):
    small: bool = False
    large: bool = False
    purity: Purity = Purity.EXPONENTIAL
    weighted: bool = False  # it has an ordinary factor
    pooled: bool = False  # it is made from a reduction, so that being a scalar does not make it a mere scale
    incidental: bool = False  # it is an ordinary tensor times one scale, as in residuals * exp(-log_sigma)

    def __bool__(self) -> bool:
        return self.small or self.large

    def inverted(self) -> Tails:
        return self._replace(small=self.large, large=self.small)


NONE = Tails()
_SMALL, _LARGE = Tails(small=True), Tails(large=True)
_POWER = Tails(small=True, large=True, purity=Purity.POWER)


def tails(inquiry: Inquiry, variable: Variable) -> Asking[Tails]:
    node = inquiry.node(variable)
    if node is None or not is_float(variable.dtype):
        return NONE
    line = yield affine, variable
    if line.offset:
        return (yield from _of_constant_plus(variable, line.core))
    if line.core is not variable:
        return (yield tails, line.core)
    if (clearer := (yield plainer, variable)) is not None:
        return (yield tails, clearer)
    if isinstance(node.op, Elemwise):
        return (yield from _of_elementwise(inquiry, node))
    return (yield from _of_tensor_op(inquiry, node))


def plainer(inquiry: Inquiry, variable: Variable) -> Asking[Variable | None]:
    """An equal expression that shows how it nears 0: without an idle floor, or in probabilities for their logs."""
    op, operands = inquiry.op(variable), inquiry.operands(variable)
    if op == expm1:
        shares = yield _as_softmax, operands[0]
        return None if shares is None else shares - 1
    for x, floor in itertools.permutations(operands) if op == maximum else [operands[:2]] if op == clip else []:
        if (yield number, floor) == 0 and covers(x, variable) and (yield tails, x) and inquiry.range(x).lo >= 0:
            return conform(minimum(x, operands[2]) if op == clip else x, variable.type)
    return None


def _as_softmax(inquiry: Inquiry, logs: Variable) -> Asking[Variable | None]:
    """exp(logs), if they are elements of a log-softmax."""
    node = inquiry.node(logs)
    scale, core, offset = yield affine, logs
    if node is None or (scale, offset) != (1, 0) or core.dtype != logs.dtype:
        return None
    if core is not logs:
        return (yield _as_softmax, core)
    if isinstance(node.op, MOVES):
        return (yield from through_move(node, _as_softmax))
    if node.op == sub and (total := reduction_in_place(inquiry, node.inputs[1], "logsumexp")) is not None:
        return Softmax(total.axes)(total.terms) if total.terms is node.inputs[0] else None
    return Softmax(node.op.axes)(node.inputs[0]) if isinstance(node.op, LogSoftmax) else None


def _of_constant_plus(variable: Variable, term: Variable) -> Asking[Tails]:
    inner = yield tails, term
    respelled = yield without_cancellation, variable, True
    remainder = NONE if respelled is None else (yield tails, respelled)
    total = _sum_of([inner])
    return total._replace(small=remainder.small, purity=remainder.purity if remainder.small else total.purity)


def _of_elementwise(inquiry: Inquiry, node: Apply) -> Asking[Tails]:
    op, first = node.op, node.inputs[0]
    if op in (exp, exp2):
        return _of_exp(inquiry, first)._replace(purity=Purity.EXPONENTIAL if op == exp else Purity.POWER)
    if op == times_exp:
        return _of_exp(inquiry, node.inputs[1])._replace(weighted=True)
    if op in (sigmoid, logistic, softplus, erfc, sech_squared):
        return _SMALL
    if op in (cosh, sinh, gamma):
        return _LARGE
    if op in SLOPES_AT_ZERO:
        inner = yield tails, first
        small = inner.small and inner.purity >= Purity.POWER and not inner.incidental
        return Tails(small, op == expm1 and _of_exp(inquiry, first).large, weighted=small and inner.weighted)
    if op in (abs_, saturating):
        return (yield tails, first)
    if (power := (yield as_power, node.out)) is not None:
        inner = (yield tails, power[0]) or (_POWER if abs(power[1]) >= _STEEP_POWER else NONE)
        return inner if power[1] > 0 else inner.inverted()
    if op == pow_:
        return (yield from _of_variable_power(first))
    if op in (mul, true_div):
        left, right = (yield tails, first), (yield tails, node.inputs[1])
        return _product_of(node, left, right if op == mul else right.inverted())
    if op in (add, sub):
        if (yield from saturating_difference(inquiry, node)) is not None:
            return Tails(small=True, purity=Purity.MIXED)
        return (yield from _of_two_terms(inquiry, node))
    if op in (maximum, minimum):
        return (yield from _of_extreme(node))
    if op == switch:
        return (yield from _of_choices(node.inputs[1:]))
    return NONE


def _of_two_terms(inquiry: Inquiry, node: Apply) -> Asking[Tails]:
    for masked, filler in itertools.permutations(node.inputs):
        # In mask * p + (1 - mask), the second term is 0 where the first counts.
        for mask in inquiry.operands(masked) if inquiry.op(masked) == mul else ():
            if (yield from is_one_minus(inquiry, filler, mask)) and not (yield tails, filler):
                return _sum_of([(yield tails, masked)])
    return _sum_of([(yield tails, node.inputs[0]), (yield tails, node.inputs[1])])


def _of_extreme(node: Apply) -> Asking[Tails]:
    for x, bound in itertools.permutations(node.inputs):
        if (value := (yield number, bound)) is not None and value > 0:
            found = yield tails, x
            return found._replace(small=False) if node.op == maximum else found._replace(large=False)
    left, right = (yield tails, node.inputs[0]), (yield tails, node.inputs[1])
    if not (left and right):
        return NONE
    both = _sum_of([left, right])
    return both if node.op == maximum else both._replace(small=left.small or right.small)


def _of_exp(inquiry: Inquiry, exponent: Variable) -> Tails:
    bounds = inquiry.range(exponent)
    large = bounds.hi > _HARMLESS_EXPONENT and shifted_by_peak(inquiry, exponent) is None
    return Tails(small=bounds.lo < -_HARMLESS_EXPONENT, large=large)


def shifted_by_peak(inquiry: Inquiry, variable: Variable) -> Reduction | None:
    """The reduction, if the variable is `x - max(x)`."""
    if inquiry.op(variable) != sub:
        return None
    x, shift = inquiry.operands(variable)
    peak = reduction_in_place(inquiry, shift, "max")
    return peak if peak is not None and peak.terms is x else None


def _of_variable_power(base: Variable) -> Asking[Tails]:
    value = yield number, base
    if value is not None:
        return _POWER._replace(large=value > 1) if 0 < value < math.inf else NONE
    inner = yield tails, base
    # Exponents are mostly positive, and a negative one leaves a result that is out of range as it should be.
    return inner if inner else _POWER


def _product_of(node: Apply, left: Tails, right: Tails) -> Tails:
    if left and right:
        return Tails(
            left.small or right.small,
            left.large or right.large,
            min(left.purity, right.purity),
            left.weighted or right.weighted,
            left.pooled or right.pooled,
            left.incidental and right.incidental,
        )
    found = left or right
    factor, other = node.inputs if left else node.inputs[::-1]
    is_scale = not found.pooled and all(factor.broadcastable) and not all(other.broadcastable)
    return found._replace(weighted=True, incidental=found.incidental or is_scale) if found else NONE


def _sum_of(terms: Sequence[Tails]) -> Tails:
    terms = [NONE if term.incidental else term for term in terms]
    purity = min(term.purity if term else Purity.MIXED for term in terms)
    if any(term.weighted for term in terms):
        purity = min(purity, Purity.WEIGHTED)
    small, large = all(term.small for term in terms), any(term.large for term in terms)
    return Tails(small, large, purity, pooled=any(term.pooled for term in terms))


def _of_choices(choices: Sequence[Variable]) -> Asking[Tails]:
    """A 0 or a 1 among the choices is a mask, and another constant is a floor."""
    found, has_floor = [], False
    for choice in choices:
        value = yield number, choice
        has_floor |= value not in (None, 0, 1)
        if value is None:
            found.append((yield tails, choice))
    found = [choice for choice in found if choice]
    if not found:
        return NONE
    small, large = any(choice.small for choice in found), any(choice.large for choice in found)
    return Tails(small and not has_floor, large, min(choice.purity for choice in found), weighted=True)


def saturating_difference(inquiry: Inquiry, node: Apply) -> Asking[tuple[float, Variable, Variable] | None]:
    """(scale, p, q), if a sum is `scale * (p - q)` for two values that have the same `limits`."""
    left, right = (yield affine, node.inputs[0]), (yield affine, node.inputs[1])
    cancels = left.scale == (right.scale if node.op == sub else -right.scale) and not (left.offset or right.offset)
    ends = (yield limits, left.core) if cancels else None
    return (left.scale, left.core, right.core) if ends is not None and ends == (yield limits, right.core) else None


def limits(inquiry: Inquiry, variable: Variable) -> Asking[tuple[float, float] | None]:
    """The two values that a variable approaches exponentially fast, as a distribution function does 0 and 1."""
    op, operands = inquiry.op(variable), inquiry.operands(variable)
    scale, core, offset = yield affine, variable
    if core is not variable:
        ends = None if offset or scale < 0 else (yield limits, core)
        return (scale * ends[0], scale * ends[1]) if ends is not None and scale * ends[1] in LEVELS else None
    if isinstance(op, MOVES):
        return (yield limits, operands[0])
    if isinstance(op, Concatenate) or op == switch:
        found = set()
        for choice in operands[1:] if op == switch else operands:
            if (yield number, choice) is None:
                found.add((yield limits, choice))
        return found.pop() if len(found) == 1 else None
    return _LIMITS.get(op) if isinstance(op, Elemwise) else None


def _of_tensor_op(inquiry: Inquiry, node: Apply) -> Asking[Tails]:
    op = node.op
    if isinstance(op, MOVES):
        return (yield tails, node.inputs[0])
    if isinstance(op, Softmax):
        return _SMALL
    if isinstance(op, Concatenate):
        return (yield from _of_choices(node.inputs))
    if isinstance(op, MatMul):
        left, right = (yield tails, node.inputs[0]), (yield tails, node.inputs[1])
        return _sum_of([_product_of(node, left, right)._replace(purity=Purity.MIXED, pooled=True)])
    if isinstance(op, SetSlice | Put) and op.mode == "set":
        return (yield from _of_choices(node.inputs[:2]))
    if not isinstance(op, Reduce | Cumulative):
        return NONE
    inner = yield tails, node.inputs[0]
    if op.kind == "prod":
        is_pure = inner and not inner.weighted and inner.purity >= Purity.POWER
        return (inner if is_pure else _POWER)._replace(pooled=True)
    exponent = inquiry.argument(node.inputs[0], exp)
    peak = None if exponent is None else shifted_by_peak(inquiry, exponent)
    if peak is not None and op == Reduce("sum", peak.axes):
        return NONE
    return _sum_of([inner])._replace(pooled=True)
