"""Where a value lost its digits: follows the gap between a replay and the same replay in float64."""

from __future__ import annotations

import numpy as np

from symgraph.guard.explain.upstream import Step, follow, label, rounded_constant
from symgraph.guard.naming import Names, formula, number, op_name, where
from symgraph.guard.replay.interpreter import Element, Replay
from symgraph.guard.trace.sources import chosen_operands, copies, operands, regions
from symgraph.ops.elemwise import Elemwise

_MOST_STEPS = 2000


def follow_error(element: Element, wide: Replay, names: Names) -> list[Step]:
    """Go to the operand whose own error accounts for most of the result's, until an op's own rounding does."""
    steps: list[Step] = []
    for turn in range(_MOST_STEPS):
        name, element = label(element, names), copies(element)[-1]
        node = element.node
        if node is None:
            return [*steps, *filter(None, [rounded_constant(element)])]
        with np.errstate(all="ignore"):
            culprit = _worst_operand(element, wide) if isinstance(node.op, Elemwise) else _worst_term(element, wide)
        if culprit is None:
            return [*steps, *_own_rounding(element, name, wide, names)]
        if isinstance(node.op, Elemwise) and node.op.scalar.name in ("add", "sub"):
            values = [operand.value for operand in operands(element)]
            if abs(element.value) < 1e-3 * abs(float(values[0])):
                working = formula(node, [number(value, exact=True) for value in values])
                text = f"{name if turn else 'It'} is {working} = {number(element.value)}{where(element)}"
                text += f", and should be {number(element.within(wide).value)}" if turn else ""
                steps = [Step(f"{text}: nearly equal numbers cancel, which leaves only their error.", "cancellation")]
        if chosen_operands(element) and rounded_constant(culprit):
            working = formula(node, [number(operand.value) for operand in operands(element)])
            steps.append(
                Step(f"{name} is {working} = {number(element.value)}{where(element)}: the bound lets it through.")
            )
        element = culprit
    return steps


def _worst_operand(element: Element, wide: Replay) -> Element | None:
    node = element.node
    assert node is not None
    given = operands(element)
    narrow = [wide.arithmetic.load(np.asarray(operand.value)) for operand in given]
    true = [np.asarray(operand.within(wide).value) for operand in given]

    def result(values: list[np.ndarray]) -> float:
        return float(wide.arithmetic.evaluate(node, values)[0])

    own = abs(float(element.value) - result(narrow))
    shares = np.nan_to_num(
        [abs(result([*true[:i], narrow[i], *true[i + 1 :]]) - result(true)) for i in range(len(given))]
    )
    return given[int(shares.argmax())] if shares.max() > own else None


def _worst_term(element: Element, wide: Replay) -> Element | None:
    """The input element with the largest error, unless that is too small to account for the result's."""
    truth = float(element.within(wide).value)
    worst, culprit = 0.0, None
    for region in regions(element):
        true = region._replace(frame=wide.frame_like(region.frame)).values.astype("float64")
        if true.size and region.variable.dtype.startswith("float"):
            errors = np.nan_to_num(np.abs(region.values - true))
            if errors.max() > worst:
                free = iter(np.unravel_index(errors.argmax(), errors.shape))
                at = tuple(int(next(free)) + (i.start or 0) if isinstance(i, slice) else i for i in region.key)
                worst, culprit = errors.max() * errors.size, Element(region.frame, region.variable, at)
    assert element.node is not None
    is_additive = op_name(element.node) in ("sum", "cumsum", "max", "min", "inc_slice", "inc_take")
    return culprit if is_additive and worst >= 0.5 * abs(float(element.value) - truth) else None


def _own_rounding(element: Element, name: str, wide: Replay, names: Names) -> list[Step]:
    node, dtype = element.node, element.variable.dtype
    assert node is not None
    local = follow(element, "exact", names)
    if local and local[0].cause in ("underflow", "vanished", "saturated", "constant"):
        return local
    working = ""
    if isinstance(node.op, Elemwise):
        working = formula(node, [number(operand.value, exact=True) for operand in operands(element)]) + " = "
    truth = f"{float(element.within(wide).value):.12g}"
    text = f"{name} is {working}{number(element.value, exact=True)}{where(element)}: {dtype} cannot hold {truth}."
    return [Step(text, "absorbed" if local and local[0].cause == "absorbed" else "rounding")]
