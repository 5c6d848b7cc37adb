"""From a finding of the precision checks to its report."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symgraph.graph import Apply
from symgraph.graph.dtypes import FLOAT64
from symgraph.guard.bundle.snapshot import Snapshot
from symgraph.guard.explain.excerpts import picture, subgraph, summarize_inputs
from symgraph.guard.naming import Names, formula, key_text, number, op_name, where
from symgraph.guard.precision.clamps import Held, locate_held
from symgraph.guard.precision.findings import Finding, HeldByBound, StalledUpdate
from symgraph.guard.precision.shadow import ShadowedCall
from symgraph.guard.precision.tracing import ErrorTrail, Loss, trace_error, unrounded
from symgraph.guard.replay.interpreter import Element
from symgraph.guard.report import Report, own_stack
from symgraph.guard.trace.attribution import Expressions
from symgraph.guard.trace.birth import Fault, Trail
from symgraph.guard.trace.sources import operands
from symgraph.ops.scan import Scan


class _Story(NamedTuple):
    headline: str
    trail: Trail
    causes: tuple[str, ...]
    why: Sequence[str]
    advice: Sequence[str]


@np.errstate(all="ignore")
def explain_finding(finding: Finding, snapshot: Snapshot) -> Report:
    call = ShadowedCall(snapshot.graph, snapshot.arguments, snapshot.hosts, snapshot.updates)
    result = Element(call.narrow.root, snapshot.graph.outputs[finding.output], finding.at)
    if isinstance(finding, HeldByBound):
        story = _held_story(finding, locate_held(call, finding), snapshot)
    elif (error := trace_error(result, call)) is None:
        raise ValueError("the error does not recur on this machine")
    elif isinstance(finding, StalledUpdate):
        story = _stall_story(finding, error, result, call, snapshot)
    else:
        story = _digits_story(finding, error, result, call, snapshot)
    birth, names = story.trail.birth, snapshot.names
    origin = _node(birth).origin
    stack = own_stack(origin.stack, snapshot.context)
    own_file = f"({os.path.basename(stack[0].filename)}:" if stack else "(line "
    boxes, arrows = picture(Fault(call.narrow, story.trail, [finding.output]), birth, snapshot)
    return Report(
        kind="precision",
        phase="gradient" if origin.gradient else "forward",
        function=snapshot.function,
        call_number=snapshot.call_number,
        headline=story.headline,
        stack=stack,
        scope=origin.scope,
        repetition=Expressions(snapshot.source).repetition(origin) if snapshot.source else "",
        op=str(_node(birth).op),
        index=birth.at,
        scan_steps=tuple(step for outer, step in birth.frame.path if isinstance(outer.op, Scan)),
        causes=story.causes,
        why=[text.replace(own_file, "(line ") for text in story.why],
        inputs=summarize_inputs(birth, names),
        subgraph=subgraph(birth, names),
        reaches=f"{snapshot.output_labels[finding.output]}.",
        history=[snapshot.sampling],
        advice=story.advice,
        boxes=boxes,
        arrows=arrows,
    )


def _node(element: Element) -> Apply:
    assert element.node is not None
    return element.node


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:] if text.startswith(("the ", "a ", "output ")) else text


def _label(finding: Finding, snapshot: Snapshot) -> str:
    return _capitalized(snapshot.output_labels[finding.output]) + (f" at {key_text(finding.at)}" if finding.at else "")


def _true(element: Element, call: ShadowedCall) -> np.generic:
    value = element.within(call.wide).value
    return np.float64(value) if value.dtype.kind == "f" else value


def _working(element: Element, names: Names) -> str:
    """Such as "`a - b` is 5 - 5 = 0 (model.py:12)"."""
    node, value = _node(element), number(element.value, exact=True)
    if node.primitive.scalar is not None:
        value = f"{formula(node, [number(x.value, exact=True) for x in operands(element)])} = {value}"
    return f"{_capitalized(names.element(element))} is {value}{where(element)}"


def _rounding(origin: Element, call: ShadowedCall, names: Names) -> str:
    """What was rounded."""
    dtype, true = origin.variable.dtype, unrounded(origin, call)
    digits = str(true) if dtype == FLOAT64 else f"{true:.11g}"
    if origin.node is None:
        return f"The constant {digits} is {float(origin.value):.11g} in {dtype}."
    if abs(true) < dtype.tiny:
        return f"{_working(origin, names)}: {number(np.float64(true))} is too small for {dtype}."
    return f"{_working(origin, names)}: {dtype} cannot hold {digits}."


def _digits_story(
    finding: Finding, error: ErrorTrail, result: Element, call: ShadowedCall, snapshot: Snapshot
) -> _Story:
    names, birth, origin = snapshot.names, error.trail.birth, error.origin
    reference = "long double" if birth.variable.dtype == FLOAT64 else "float64"
    found, true = result.value, _true(result, call)
    if (old := call.old_value(finding.output)) is not None:
        steps = [number(np.float64(value) - old[finding.at]) for value in (found, true)]
        effect = f"is a step of {steps[0]}, and in {reference} of {steps[1]}"
    else:
        effect = f"is {number(found)}, and in {reference} it is {number(true)}"
    share = f" Of its {finding.total:,} elements, {finding.count:,} went wrong." if finding.total > 1 else ""
    why = [f"{_label(finding, snapshot)} {effect}.{share}"]
    wrong = f"{_working(birth, names)}, and should be {number(_true(birth, call))}"
    if error.loss is Loss.CANCELLATION:
        why.append(f"{wrong}: nearly equal numbers cancel, which leaves only their error.")
    elif error.loss is Loss.ILL_CONDITIONED:
        why.append(f"{wrong}: {op_name(_node(birth))} magnifies its operand's small error {error.gain:.1g} times.")
    elif error.loss is Loss.ACCUMULATED:
        why.append(f"The roundings of {error.roundings:,} operations add up. One of the largest:")
        origin = birth
    why.append(_rounding(origin, call, names))
    return _Story("Lost digits", error.trail, (error.loss.value,), why, [_ADVICE[error.loss]])


_ADVICE = {
    Loss.CANCELLATION: "Rearrange the formula so that the large parts cancel before they are rounded.",
    Loss.ILL_CONDITIONED: "Centre or scale the data first, or compute the operand in a wider dtype.",
    Loss.ACCUMULATED: "Keep the running value in a wider dtype.",
    Loss.UNDERFLOW: "Scale the values up before this step and down after it, or work with logarithms.",
    Loss.ROUNDING: "Use a dtype that can hold this value.",
}


def _stall_story(
    finding: Finding, error: ErrorTrail, result: Element, call: ShadowedCall, snapshot: Snapshot
) -> _Story:
    name, dtype = snapshot.names.inputs[snapshot.updates[finding.output]], result.variable.dtype
    step = np.float64(call.effect(finding.output)[finding.at])
    spacing = max(2.0 ** math.floor(math.log2(abs(result.value) or dtype.smallest)) * dtype.eps, dtype.smallest)
    element = f"{name}{key_text(finding.at)}" if finding.at else f"'{name}'"
    why = [f"{element} is {number(result.value)} and should move by {number(step)}, but it stays as it is."]
    if abs(step) <= spacing / 2:
        why.append(f"Neighbouring {dtype} numbers are {number(spacing)} apart there, so the step rounds away.")
    else:
        why.append(_rounding(error.origin, call, snapshot.names))
    share = f"to {finding.count:,} of the {finding.total:,} elements that should move, " if finding.total > 1 else ""
    why.append(f"That happens {share}in every call that was checked since call {finding.since}.")
    wider = f"Store '{name}' in {dtype.wider}, or make" if dtype.wider else "Make"
    advice = [f"{wider} larger steps less often."]
    return _Story("An update that rounds away", error.trail, ("stall",), why, advice)


def _held_story(finding: Finding, held: Held, snapshot: Snapshot) -> _Story:
    names, noun = snapshot.names, "floor" if held.is_floor else "ceiling"
    given = names.of(held.given.frame, held.given.variable)
    limit = number(held.limit, exact=bool(held.limit > 0.5))
    why = [
        f"The {noun} of {limit} overrides {finding.count:,} of the {finding.total:,} values of {given}.",
        f"{_capitalized(names.element(held.given))} is {number(held.truth)} in higher precision{where(held.given)}.",
    ]
    if held.unbounded is None:
        why.append(
            f"No gradient passes a bound that holds, so {snapshot.output_labels[finding.output]} has done nothing "
            f"in every call that was checked since call {finding.since}."
        )
    else:
        free = number(held.unbounded)
        effect = f"{'a step of ' * (finding.output in snapshot.updates)}{number(held.bounded)}"
        why.append(f"{_label(finding, snapshot)} is {effect}. Without the {noun} it would be {free}.")
    advice = [f"Find out why {given} is so far out: the {noun} only hides it."]
    trail = Trail()
    trail.path.append(held.element)
    return _Story(f"A {noun} that holds most values", trail, ("bound",), why, advice)
