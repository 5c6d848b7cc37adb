"""The "Why" of a report: what went wrong at the birth, by the scalar table's facts, and what led up to it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from symgraph.graph import Apply, Constant, Nested, all_nodes
from symgraph.guard.explain.rounding import follow_error
from symgraph.guard.explain.upstream import Concern, Step, describe_term, follow, is_hidden, label, largest_term
from symgraph.guard.naming import Names, formula, key_text, listing, number, op_name, shorten, source_of, where
from symgraph.guard.options import BIG
from symgraph.guard.replay import blocks
from symgraph.guard.replay.hosts import StandIn
from symgraph.guard.replay.interpreter import Element, Replay
from symgraph.guard.trace.birth import TESTS, Fault, Trail, has_overflowed, is_written_infinity, kind_of
from symgraph.guard.trace.sources import copies, operands, regions
from symgraph.ops.elemwise import Elemwise, Scalar
from symgraph.ops.normalizers import Normalizer
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import Cumulative, Recurrence, Reduce

KINDS = {"nan": "NaN", "inf": "Inf", "big": f"A value above {BIG:g}"}
_MOST_PLAIN_STEPS = 4


def blamed(trail: Trail) -> Element:
    """The birth or, if that is a constant, the first result to hold it."""
    path = list(trail.path)
    if not isinstance(trail.birth.variable, Constant):
        return trail.birth
    holders = [element for element in reversed(path) if element.node is not None]
    written = [element for element in holders if not getattr(element.node.op, "is_relabelling", False)]  # type: ignore[union-attr]
    return next(iter(written or holders), trail.birth)


class Explanation:
    """`wide` gives the same call replayed in float64, or None if there is no such replay."""

    def __init__(self, fault: Fault, names: Names, wide: Callable[[], Replay | None]) -> None:
        self._fault, self._names, self._wide = fault, names, wide
        self.is_rounding = False
        self.steps = [*self._birth(fault.trail), *self._aftermath()]

    def _birth(self, trail: Trail) -> list[Step]:
        birth, node = trail.birth, trail.birth.node
        if node is None:
            return [self._given(birth), *self._mask_that_stayed(trail)]
        if trail.infinity is not None:
            return self._from_infinity(birth, node, trail.infinity)
        if isinstance(node.op, StandIn):
            whose = "Your op" if node.op.is_users else "The step"
            return [
                Step(f"{whose} {shorten(node.op.label)} returned {number(birth.value)} from finite inputs.", "host")
            ]
        if isinstance(node.op, Elemwise):
            return self._elementwise(birth, node, node.op.scalar)
        return self._combination(birth, node)

    def _given(self, birth: Element) -> Step:
        frame, variable, value = birth.frame, birth.variable, birth.value
        position = self._names.input_position(frame, variable)
        if isinstance(variable, Constant) and not is_written_infinity(birth) and kind_of(value) == "inf":
            return Step(
                f"The constant {variable.written:g} is too large for {variable.dtype}, so it is inf.", "literal"
            )
        subject = "a constant in the graph" if position is None else self._names.of_input(position)
        if variable.ndim == 0:
            text = f"{subject} is {number(value)}"
        else:
            array, test = frame.value(variable), TESTS[kind_of(value)]
            first = blocks.find(array, test) or birth.at
            text = f"{subject} holds {number(array[first])} at [{', '.join(map(str, first))}]"
            total = blocks.count(array, test)
            text += f", the first of {total} such elements among {array.size}" if total > 1 else ", and nowhere else"
            text += f". The one followed here is at [{', '.join(map(str, birth.at))}]" if first != birth.at else ""
        if position is None:
            return Step(f"{text}, and it ends up in a result.", "written")
        cause = "bad data" if np.isnan(value) else "infinite data"
        cause = cause if position < self._names.first_shared else "bad state"
        return Step(f"{text}. It was there when the call began.", cause, self._names.inputs[position])

    def _mask_that_stayed(self, trail: Trail) -> list[Step]:
        """For a written infinity: what selected it, and a reduction that had nothing else to choose."""
        if not is_written_infinity(trail.birth):
            return []
        steps = self._selector(blamed(trail))
        for element in reversed(trail.path):
            if element.node is not None and op_name(element.node) in ("max", "min", "logsumexp"):
                (row,) = regions(element)
                if row.first(np.isfinite) is None:
                    name = f"{self._names.of(row.frame, row.variable)}{key_text(row.key)}"
                    text = f"All of {name} is masked, so its {op_name(element.node)} is {number(element.value)} too"
                    return [*steps, Step(f"{text}{where(element)}.", "masked row")]
        return steps

    def _from_infinity(self, birth: Element, node: Apply, infinity: Trail) -> list[Step]:
        source, names = blamed(infinity), self._names
        if is_written_infinity(infinity.birth) and source.node is None:
            origin = "is written into this expression"
        elif is_written_infinity(infinity.birth):
            origin = f"was put into {names.of(source.frame, source.variable)} as a constant{where(source)}"
        elif (position := names.input_position(source.frame, source.variable)) is not None:
            origin = f"came in with {names.of_input(position)}"
        else:
            origin = f"was made by {self._working(source)}{where(source)}"
        steps = [Step(f"The {number(infinity.birth.value)} {origin}.")]
        if isinstance(node.op, Normalizer) and infinity.birth.value < 0:
            (row,) = regions(birth)
            scores = f"{names.of(row.frame, row.variable)}{key_text(row.key)}"
            text = f"Every score in {scores} is -inf: the whole row is masked, so its {op_name(node)} is 0 / 0."
            return [Step(text, "masked row"), *steps, *self._selector(source)]
        working = self._spelled(birth, node) if isinstance(node.op, Elemwise) else self._working(birth)
        return [Step(f"{working}, which has no value.", "infinity"), *steps]

    def _selector(self, element: Element) -> list[Step]:
        if element.node is None or op_name(element.node) != "switch":
            return []
        condition = operands(element)[0]
        return [Step(f"The switch chose it because {label(condition, self._names)} is {number(condition.value)}.")]

    def _working(self, element: Element) -> str:
        """The op with the numbers that went into it, such as `0 * -inf`."""
        node = element.node
        assert node is not None
        if isinstance(node.op, Elemwise):
            return formula(node, [number(operand.value) for operand in operands(element)])
        signs = [t for t in (np.isposinf, np.isneginf) if any(region.first(t) for region in regions(element))]
        if len(signs) == 2:
            return f"a {op_name(node)} of both inf and -inf"
        return f"a {op_name(node)} with an infinite operand" if signs else f"a {op_name(node)}"

    def _spelled(self, element: Element, node: Apply) -> str:
        """The op on its operands' names, and then on their values: `a[1] / b[1] is 0 / 0`."""
        working, written = self._working(element), shorten(source_of(node.origin.location))
        labels = [label(operand, self._names) for operand in operands(element)]
        if node.origin.gradient:
            return working
        if node.origin.rules and written and not node.op.scalar.symbol:  # type: ignore[attr-defined]
            # A stable form stands in for what the user wrote.
            return f"`{written}` is computed as {working}"
        if written and node.origin.call not in ("", op_name(node)) and any(map(is_hidden, labels)):
            return f"Inside `{written}`, {working}"
        named = formula(node, labels)
        if any(is_hidden(name) or name.startswith("`") for name in labels) or len(named) > 70:
            named = f"`{written}`" if written and not node.origin.call else working
        return working if named == working else f"{named} is {working}"

    def _elementwise(self, birth: Element, node: Apply, scalar: Scalar) -> list[Step]:
        given = operands(birth)
        values, result = [operand.value for operand in given], birth.value
        said, x = f"{self._spelled(birth, node)} = {number(result)}", values[0]
        low, high = scalar.domain
        if kind_of(result) == "big":
            return self._overflow(birth, f"{said}, which is above {BIG:g}.")
        if scalar.arity == 1 and not low <= x <= high:
            return self._out_of_domain(node, scalar, given[0], said)
        if scalar.arity == 1 and x in scalar.poles:
            return self._singular(birth, given[0], Step(f"{said}.", "pole", op_name(node)))
        if scalar.name == "pow" and x < 0 and np.isnan(result):
            step = Step(f"{said}: a negative number has no fractional power.", "domain", "0")
            return self._singular(birth, given[0], step, "low")
        if zero := next((given[i] for i in scalar.absorbs if values[i] == 0), None):
            steps = self._singular(
                birth, zero, Step(f"{said}.", "zero divisor", self._names.of(zero.frame, zero.variable))
            )
            if any(step.cause == "empty" for step in steps) and np.isnan(result) and not node.origin.gradient:
                mean = node.origin.call if node.origin.call in ("mean", "var", "std") else ""
                return [Step(f"The {mean} of an empty array is 0 / 0." if mean else f"{said}."), *steps[1:]]
            if np.isnan(result) and not node.origin.gradient and scalar.symbol == "/":
                told = [step.text for step in steps]
                ends = [step for step in follow(given[0], "exact", self._names, True)[-1:] if step.text not in told]
                # Where state starts at 0 above the line, an epsilon below it alone would keep the ratio at 0 for good.
                is_state = any(step.subject in self._names.inputs[self._names.first_shared :] for step in ends)
                cause = "zero over zero" if is_state else ""
                steps += [
                    Step(f"As for the numerator, {end.text}", cause, steps[0].subject) for end in ends if end.cause
                ]
            return steps
        if np.isinf(result):
            return self._overflow(birth, f"{self._spelled(birth, node)}, which {self._too_large(birth)}")
        return [Step(f"{said}: {scalar.name} is not defined there.", "undefined")]

    def _out_of_domain(self, node: Apply, scalar: Scalar, operand: Element, said: str) -> list[Step]:
        (low, high), x = scalar.domain, operand.value
        bound = low if x < low else high
        limits = f"at least {low:g}" if high == math.inf else f"at most {high:g}" if low == -math.inf else ""
        function = "it" if node.origin.rules else scalar.name
        text = f"{said}: {function} needs a value {f'of {limits}' if limits else f'from {low:g} to {high:g}'}."
        if node.origin.gradient:
            text = f"The derivative of {_expression(node)} is undefined here: {text}"
        is_barely = bound != 0 and abs(x - bound) < 100 * np.finfo(node.out.dtype).eps
        if is_barely:
            text += f" This one is only {number(abs(x - bound))} beyond, the size of a rounding error."
        step = Step(text, "barely" if is_barely else "domain", f"{low:g}" if high == math.inf else f"{low:g}, {high:g}")
        return self._singular(None, operand, step, "low" if x < low else "high", bound)

    def _singular(
        self, birth: Element | None, operand: Element, first: Step, concern: Concern = "exact", bound: float = 0.0
    ) -> list[Step]:
        """The birth, and why its operand is at a bad point: by rounding, if float64 puts it elsewhere."""
        if birth is not None and birth.node is not None and birth.node.origin.gradient:
            first = self._in_forward_terms(birth, birth.node, first)
        truth = self._in_float64(operand)
        is_sound = truth is not None and {"low": truth >= bound, "high": truth <= bound}.get(
            concern, truth != operand.value
        )
        wide = self._wide() if is_sound else None
        if wide is None:
            return [first, *_abridged(follow(operand, concern, self._names))]
        self.is_rounding = True
        name = label(operand, self._names)
        gap = f"{'That operand' if is_hidden(name) else name} is {number(operand.value)} only through rounding"
        verdict = Step(f"{gap}: in float64 it is {number(truth)}.")
        return [first, verdict, *_abridged(follow_error(operand, wide, self._names))]

    def _in_float64(self, element: Element) -> Any:
        wide = self._wide() if element.variable.dtype == "float32" else None
        try:
            value = None if wide is None else element.within(wide).value
        except (ValueError, IndexError):  # a loop or a selection came out with another length
            return None
        return value if value is not None and np.isfinite(value) else None

    def _in_forward_terms(self, birth: Element, node: Apply, step: Step) -> Step:
        """The user wrote the function, not its derivative."""
        subject = _expression(node)
        family = [n for n in all_nodes(birth.frame.replay.graph) if n.origin.frames == node.origin.frames]
        scalars = [n.op.scalar for n in family if isinstance(n.op, Elemwise) and not n.origin.gradient]
        text = (
            f"The derivative of {subject} is {'infinite' if np.isinf(birth.value) else 'undefined'} here: {step.text}"
        )
        for scalar in scalars:
            if scalar.steep or (scalar.name == "pow" and op_name(node) == "pow"):
                points = " or ".join(f"{point:g}" for point in scalar.steep or [0])
                what = f"the {scalar.name}" if scalar.steep else "a power below 1"
                text = (
                    f"{subject} takes {what} of exactly {points}. The value is finite there, but the slope is infinite"
                )
                return Step(f"{text}: {step.text}", "steep", scalar.name)
        return Step(text, "singular gradient")

    def _too_large(self, birth: Element) -> str:
        dtype, truth = birth.variable.dtype, self._in_float64(birth)
        limit = f"overflows {dtype} (limit {np.finfo(dtype).max:.2g})."
        is_cast = birth.node is not None and op_name(birth.node).startswith("cast")
        return limit if truth is None or is_cast else f"would be {number(truth)}, and {limit}"

    def _overflow(self, birth: Element, text: str) -> list[Step]:
        assert birth.node is not None
        if birth.node.origin.gradient:
            text = f"In the gradient of this line, {text.replace(', which ', ' ', 1)}"
        # The birth's own step only repeats `text`, but it knows which operand to ask about.
        steps = follow(birth, "large", self._names)
        is_own = bool(steps) and steps[0].text.startswith(f"{label(birth, self._names)} is ")
        return [Step(text, "overflow", op_name(birth.node)), *_abridged(steps[is_own:])]

    def _combination(self, birth: Element, node: Apply) -> list[Step]:
        near, names = regions(birth), self._names
        source = listing(list(dict.fromkeys(names.of(region.frame, region.variable) for region in near)), 2)
        if not sum(region.count() for region in near):
            steps = follow(birth, "exact", names)
            return [Step(f"The {op_name(node)} of no elements is {number(birth.value)}."), *steps]
        is_summing = isinstance(node.op, MatMul | Reduce | Cumulative | Recurrence)
        if np.isnan(birth.value) and not is_summing:
            reason = getattr(node.op, "undefined_when", "")
            text = f"The {op_name(node)} of {source} has no value" + (f": {reason}." if reason else ".")
            return [Step(text, "undefined")]
        problem = (
            f"is {number(birth.value)}, above {BIG:g}." if kind_of(birth.value) == "big" else self._too_large(birth)
        )
        noun = "product" if op_name(node) in ("dot", "prod") else op_name(node)
        terms = f"{near[0].count()} elements of " if isinstance(node.op, Reduce) else ""
        text = f"The {noun} of {terms}{source} {problem}"
        text = f"In the gradient of this line, t{text[1:]}" if node.origin.gradient else text
        if isinstance(node.op, MatMul):
            factors = largest_term(birth)
            text, top = f"{text} {describe_term(factors, names)}", factors[0]
        else:
            top = max(filter(None, (region.best(np.abs) for region in near)), key=lambda term: abs(term.value))
        return [Step(text, "overflow", op_name(node)), *_abridged(follow(top, "large", names))]

    def _aftermath(self) -> list[Step]:
        """What the bad value did on its way: turned into a NaN, survived a mask, or was lost in a finite result."""
        fault, steps = self._fault, []
        is_exact = not has_overflowed(fault.trail.birth)
        if (turned := fault.trail.turned) is not None and turned.node is not None:
            phase = " in the gradient" if turned.node.origin.gradient else ""
            steps.append(Step(f"The Inf then became NaN{phase}, in {self._working(turned)}{where(turned)}."))
        for element in reversed(fault.trail.path):
            if _is_written_product(element.node):
                zeros = [operand for operand in operands(element) if operand.value == 0]
                if (
                    zeros
                    and element != fault.trail.birth
                    and ((element == turned and is_exact) or _is_meant_to_remove(zeros[0], element))
                ):
                    text = f"Multiplying by {label(zeros[0], self._names)}, which is 0, does not remove it"
                    steps.append(Step(f"{text}{where(element)}." if element != turned else "", "zero mask"))
                    break
        if fault.lost_at is not None and fault.lost is not None and fault.lost_at.node is not None:
            steps.append(self._loss(fault.lost_at, fault.lost_at.node, fault.lost))
        if (site := fault.masking) is not None and (node := site.node) is not None:
            working = self._working(site) if isinstance(node.op, Elemwise) else op_name(node)
            steps.append(Step(f"Some outputs hide this: {working} gave {number(site.value)}{where(site)}."))
        return steps

    def _loss(self, site: Element, node: Apply, lost: Element) -> Step:
        if np.isinf(lost.value) and site.variable.dtype.startswith("float"):
            truth = self._in_float64(site)
            should = "" if truth is None else f", where float64 gives {number(truth)}"
            return Step(
                f"The Inf was then absorbed: {self._working(site)} gives {number(site.value)}{where(site)}{should}."
            )
        what = KINDS[kind_of(lost.value)]
        if isinstance(node.op, Nested):
            return Step(f"The {what} then decided which way {op_name(node)} went{where(site)}.")
        working = self._working(site) if isinstance(node.op, Elemwise) else op_name(node)
        return Step(f"The {what} then decided a result: {working} gave {number(site.value)}{where(site)}.")


def _expression(node: Apply) -> str:
    written = shorten(source_of(node.origin.location))
    return f"`{written}`" if written else "this line"


def _is_written_product(node: Apply | None) -> bool:
    """Whether the user wrote this multiplication, rather than a function or a derivative that holds one."""
    return node is not None and op_name(node) == "mul" and node.origin.call in ("", "mul") and not node.origin.gradient


def _is_meant_to_remove(zero: Element, product: Element) -> bool:
    """Whether `zero` is part of a mask of 0s and 1s that is 0 at every bad element of the product."""
    mask, result = (element.frame.value(element.variable) for element in (zero, product))
    is_computed_zero = copies(zero)[-1].node is not None and blocks.find(mask, np.asarray) is None
    if is_computed_zero or blocks.find(mask, lambda x: (x != 0) & (x != 1)) is not None:
        return False
    pairs = ((mask[blocks.stretched(key, mask.shape)], block) for key, block in blocks.blocks(result))
    return all(((factors == 0) | np.isfinite(block)).all() for factors, block in pairs)


def _abridged(steps: list[Step]) -> list[Step]:
    """Every step that names a cause and a few of the others: the first, the last, and those about named variables."""
    steps = list({step.text: step for step in steps}.values())
    plain = [position for position, step in enumerate(steps) if not step.cause]
    ranked = sorted(plain[1:-1], key=lambda position: steps[position].text.startswith(("`", "the ", "a ")))
    dropped = set(ranked[_MOST_PLAIN_STEPS - 2 :])
    kept = [step for position, step in enumerate(steps) if position not in dropped]
    return kept if len(kept) <= 6 else [*kept[:3], *kept[-3:]]
