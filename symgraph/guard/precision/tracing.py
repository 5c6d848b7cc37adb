"""Following an error back, from a wrong result to the place where its digits were lost.

Each step goes to the operand whose own error accounts for most of the result's, until an op's own rounding does. Take
`(1e8 + 3) - 1e8` in float32. The sum rounds to 1e8, which is the error's *origin*, though the sum is right to 7 digits.
The difference is 0 and has no right digit. It is the *birth*: the step at which the relative error grew most.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from enum import Enum

import numpy as np

from symgraph.graph import Apply
from symgraph.guard.precision.shadow import ShadowedCall, size_of, wide_eps
from symgraph.guard.replay.hosts import TRIAL_ERRORS
from symgraph.guard.replay.interpreter import Element
from symgraph.guard.trace.birth import Trail
from symgraph.guard.trace.sources import copied_from, operands, regions
from symgraph.ops.elemwise import EXACT
from symgraph.ops.scalar.arithmetic import add, sub

_MOST_STEPS = 20_000
_SUDDEN = 16  # a step that multiplies the relative error by this much has lost digits by itself


class Loss(Enum):
    """How the digits were lost at the birth."""

    CANCELLATION = "cancellation"  # a sum or a difference uncovered its operands' errors
    ILL_CONDITIONED = "ill-conditioned"  # another op magnified them
    UNDERFLOW = "underflow"
    ROUNDING = "rounding"  # its own
    ACCUMULATED = "accumulated"  # no one step lost them, and the birth is the largest of many roundings


@dataclass(frozen=True)
class ErrorTrail:
    trail: Trail  # from the result to the birth
    origin: Element  # what was rounded: an op's result, or a constant
    loss: Loss
    gain: float  # the largest factor by which one step raised the relative error
    roundings: int  # how many computed values the error passed through

    @property
    def nodes(self) -> list[Apply]:
        """Those from the result to the birth, and the origin's."""
        return [element.node for element in (*self.trail.path, self.origin) if element.node is not None]


def _wide_value(element: Element, call: ShadowedCall) -> np.longdouble:
    return np.longdouble(element.within(call.wide).value)


def error_of(element: Element, call: ShadowedCall) -> float:
    return float(abs(np.longdouble(element.value) - _wide_value(element, call)))


@np.errstate(all="ignore")
def trace_error(start: Element, call: ShadowedCall) -> ErrorTrail | None:
    """The trail of an element of `call.narrow`, or None if its difference from `call.wide` is nobody's fault.

    That is so if it comes from a tie, an overflow that the program dealt with, or a value that is 0 by algebra.
    """
    path = Trail().path
    # The best candidates for the birth, as (score, the path to it): by amplification, and by own rounding error.
    sudden: tuple[float, deque[Element]] = (0.0, path)
    gradual: tuple[float, deque[Element]] = (-1.0, path)
    element, roundings = start, 0
    for _ in range(_MOST_STEPS):
        path.append(element)
        if not np.isfinite(element.value) or _is_zero_by_algebra(element, call):
            return None
        copy, node = copied_from(element), element.node
        if copy is not None and _wide_value(copy, call) == _wide_value(element, call):
            element = copy
            continue
        if node is None:
            break
        culprit, own_error = _culprit(element, node, call)
        if culprit is not None and _is_tie(element, node, culprit, call):
            return None
        roundings += 1
        if element.variable.dtype.is_float:
            gain = _relative_error(element, call) / max(_inherited_error(culprit, call), element.variable.dtype.eps)
            sudden = (gain, path.copy()) if gain > sudden[0] else sudden
            gradual = (own_error, path.copy()) if own_error > gradual[0] else gradual
        if culprit is None:
            break
        element = culprit
    if gradual[0] < 0:
        return None
    if sudden[0] < _SUDDEN:
        loss = Loss.ACCUMULATED if roundings > _SUDDEN else Loss.ROUNDING
        return ErrorTrail(Trail(gradual[1]), element, loss, sudden[0], roundings)
    return ErrorTrail(Trail(sudden[1]), element, _sudden_loss(sudden[1][-1], element, call), sudden[0], roundings)


def _sudden_loss(birth: Element, origin: Element, call: ShadowedCall) -> Loss:
    node = birth.node
    assert node is not None
    if 0 < abs(_wide_value(origin, call)) < origin.variable.dtype.tiny:
        return Loss.UNDERFLOW
    if node.primitive.combiner == "sum" or node.op in (add, sub):
        return Loss.CANCELLATION
    return Loss.ROUNDING if birth == origin else Loss.ILL_CONDITIONED


def unrounded(element: Element, call: ShadowedCall) -> np.floating:
    """What the op would have given for its operands as they were, or a constant as it was typed."""
    node, arithmetic = element.node, call.wide.arithmetic
    if node is None:
        return element.within(call.wide).value
    given = [arithmetic.load(np.asarray(value)) for value in element.frame.compute(node.inputs)]
    return arithmetic.evaluate(node, given)[element.variable.index][element.at]


def _relative_error(element: Element, call: ShadowedCall) -> float:
    size = max(abs(np.longdouble(element.value)), abs(_wide_value(element, call)))
    return float(error_of(element, call) / size) if size else 0.0


def _inherited_error(culprit: Element | None, call: ShadowedCall) -> float:
    """A constant has no line of its own, so its error counts as that of the op that reads it."""
    is_constant = culprit is not None and culprit.node is None and culprit.variable not in culprit.frame.arguments
    return 0.0 if culprit is None or is_constant else _relative_error(culprit, call)


def _is_zero_by_algebra(element: Element, call: ShadowedCall) -> bool:
    """Such as the gradient of a bias that a normalisation removes, or the correction of a compensated sum."""
    dtype = element.variable.dtype
    if not dtype.is_float:
        return False
    noise = error_of(element, call) * max(1e-6, 64 * wide_eps(dtype) / dtype.eps)
    try:
        return bool(abs(_wide_value(element, call)) < noise and abs(element.within(call.far).value) < noise)
    except TRIAL_ERRORS:  # those inputs took another branch
        return False


def _culprit(element: Element, node: Apply, call: ShadowedCall) -> tuple[Element | None, float]:
    """The operand whose error matters most, or None if the op's own rounding matters more, and that rounding error."""
    frame, wide = element.frame, call.wide
    if node.primitive.graphs:  # the two replays differ in a condition, or in a number of steps
        decision = Element(frame, node.inputs[0], ())
        if not error_of(decision, call):
            raise ValueError("the loop stopped at another step")
        return decision, 0.0
    given = operands(element) if node.primitive.scalar else None
    if given is not None:
        narrow, true = [np.asarray(x.value) for x in given], [np.asarray(x.within(wide).value) for x in given]
    else:
        narrow, true = ([np.asarray(f.value(x)) for x in node.inputs] for f in (frame, wide.frame_like(frame)))
    narrow = [value.astype(other.dtype) for value, other in zip(narrow, true, strict=True)]

    def result(values: list[np.ndarray]) -> np.longdouble:
        whole = wide.arithmetic.evaluate(node, values)[element.variable.index]
        return np.longdouble(whole[() if given is not None else element.at])

    truth, own_error = _wide_value(element, call), float(abs(np.longdouble(element.value) - result(narrow)))
    shares = {
        k: np.nan_to_num(abs(result([*true[:k], narrow[k], *true[k + 1 :]]) - truth), nan=np.inf)
        for k in range(len(true))
        if not np.array_equal(narrow[k], true[k], equal_nan=True)
    }
    if not shares or (own_error > 0 and own_error >= max(shares.values())):
        return None, own_error
    worst = max(shares, key=shares.__getitem__)
    if given is not None:
        return given[worst], own_error
    variable, errors = node.inputs[worst], np.nan_to_num(np.abs(narrow[worst].astype(np.longdouble) - true[worst]))
    near = np.zeros(errors.shape, bool)
    for region in regions(element):
        near[region.key if region.variable is variable else False] = True
    errors = errors * near if errors[near].any() else errors
    return Element(frame, variable, tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))), own_error


def _is_tie(element: Element, node: Apply, culprit: Element, call: ShadowedCall) -> bool:
    """Whether a comparison or a step function turned on an operand that was as accurate as can be asked."""
    dtype, scalar, error = culprit.variable.dtype, node.primitive.scalar, error_of(culprit, call)
    if not dtype.is_float or (scalar is not None and scalar.arity == 1 and error >= 0.5):
        return False
    if element.variable.dtype.is_float:
        if scalar is None or scalar.ulps != EXACT:
            return False
        # A continuous function passes on about half of half the error. A step passes on all or nothing.
        pairs = [(np.asarray(x.value), np.asarray(x.within(call.wide).value)) for x in operands(element)]
        halfway = [np.asarray(true + (value - true) / 2) if true.dtype.kind == "f" else true for value, true in pairs]
        passed_on = abs(call.wide.arithmetic.evaluate(node, halfway)[0] - _wide_value(element, call))
        if 0.1 < passed_on / error_of(element, call) < 0.9:
            return False
    true = culprit.within(call.wide)
    size = max(abs(true.value), size_of(np.asarray(true.frame.value(true.variable))))
    return bool(error <= np.sqrt(max(dtype.eps, call.eps)) * size)
