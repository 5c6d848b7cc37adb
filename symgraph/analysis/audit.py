"""The audit: which of the user's expressions can become NaN or Inf, why, and the usual remedy."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from symgraph.analysis.fixed_point import fixed_point
from symgraph.analysis.growth import find_runaways
from symgraph.analysis.ranges import Key, Ranges
from symgraph.analysis.remedies import emptied_by, explain
from symgraph.analysis.risks import Risk, WrittenRisks, find_risks, graphs_within
from symgraph.analysis.shapes import Axis
from symgraph.graph import Graph, Location, Origin, SharedVariable, Variable, describe
from symgraph.graph.errors import in_scope
from symgraph.graph.interval import FINITE, INF, Interval, Numbers, point
from symgraph.ops.products import matmul
from symgraph.ops.scan import Scan

__all__ = ["Finding", "Remark", "audit_graph"]

_HUGE = 1e9
_NOWHERE = Location("<unknown>", 0, "", "", None, None)


@dataclass(frozen=True)
class Remark:
    """Something to say of one expression in the user's code."""

    location: Location
    phase: str  # "forward", "gradient" or "input"
    message: str
    scopes: tuple[str, ...] = ()  # of each evaluation of the expression that this concerns, if it has one

    @classmethod
    def at(cls, origin: Origin, message: str) -> Self:
        return cls(
            origin.location or _NOWHERE,
            "gradient" if origin.gradient else "forward",
            message,
            (origin.scope,) if origin.scope else (),
        )

    @property
    def scope(self) -> str:
        return self.scopes[0] if self.scopes else ""

    @property
    def filename(self) -> str:
        return self.location.filename

    @property
    def lineno(self) -> int:
        return self.location.lineno

    def __str__(self) -> str:
        source = self.location.text.strip()
        scopes = in_scope(self.scope) + (f" and {len(self.scopes) - 1} more" if len(self.scopes) > 1 else "")
        return f"{self.location}{scopes}: {self.message}" + (f"\n    {source}" if source else "")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.location}: {self.message}>"


class Finding(Remark):
    """An expression whose value or gradient can become NaN or Inf. The message says why, and what usually helps."""


def audit_graph(
    graph: Graph, written: Graph, given: Mapping[Variable, Any], states: Sequence[SharedVariable]
) -> list[Finding]:
    """The findings for `graph`, worded as for `written`, its form before the rules, where that has the same fault.

    `given` has ranges for inputs. The last outputs are the next values of `states`.
    """
    written_ranges = _ranges_over_all_calls(written, given, states)
    as_written: dict[tuple[Any, ...], Risk] = {}
    written_risks = WrittenRisks(written, written_ranges)
    for risk in written_risks.risks:
        as_written.setdefault(_fault(risk.node.origin, risk), risk)
    risky_as_written = {frames for frames, _, _ in as_written}

    def is_false_alarm(origin: Origin) -> bool:
        """A rule may recompute what a switch tests, and so hide that the switch protects a derivative."""
        return bool(origin.rules) and origin.gradient and origin.frames not in risky_as_written

    ranges = _ranges_over_all_calls(graph, given, states)
    risks = [(origin, risk) for risk in find_risks(graph, ranges) for origin in written_risks.origins_of(risk)]

    # One finding for an expression, apart from its emptiness: that of its value, if its gradient can fail as well.
    first: dict[tuple[Location, bool], Finding] = {}
    for origin, risk in sorted(risks, key=lambda pair: pair[0].gradient):
        if is_false_alarm(origin):
            continue
        key = (origin.location or _NOWHERE, emptied_by(risk) is not None)
        if key not in first:
            is_own = not origin.rules and origin.frames == risk.node.origin.frames
            first[key] = Finding.at(origin, explain(risk if is_own else as_written.get(_fault(origin, risk), risk)))
        elif origin.scope and origin.scope not in first[key].scopes:
            first[key] = replace(first[key], scopes=(*first[key].scopes, origin.scope))
    for finding in (*_bad_state(graph), *_runaways(written, written_ranges, _feedback(written, given, states))):
        first.setdefault((finding.location, False), finding)
    return sorted(first.values(), key=lambda finding: (finding.filename, finding.lineno))


def _fault(origin: Origin, risk: Risk) -> tuple[Any, ...]:
    return origin.frames, origin.gradient, risk.hazard.kind


def _feedback(graph: Graph, given: Container[Variable], states: Sequence[SharedVariable]) -> dict[Variable, Variable]:
    """The next value of each state that was not given a range."""
    new_values = graph.outputs[len(graph.outputs) - len(states) :]
    return {state: new for state, new in zip(states, new_values, strict=True) if state not in given}


def _ranges_over_all_calls(graph: Graph, given: Mapping[Variable, Any], updated: Sequence[SharedVariable]) -> Ranges:
    known: dict[Key, Any] = {}
    for variable, bounds in given.items():
        known[variable] = bounds
        known.update({Axis(variable, axis): Interval(1.0, INF, open_hi=True) for axis in _free_axes(variable)})
    for variable in graph.inputs:
        if isinstance(variable, SharedVariable):
            value = variable.get_value(borrow=True)
            known.update({Axis(variable, axis): point(length) for axis, length in enumerate(value.shape)})
            present = Interval.of_array(value)._replace(may_be_nan=False)
            if variable.dtype.is_float and present.magnitude > _HUGE:  # so it is not of ordinary size
                known.setdefault(variable, present.join(FINITE if present.may_be_infinite else present.negated()))
    updates = _feedback(graph, given, updated)
    states = [state for state in updated if state in updates]

    def ranges_with(intervals: Sequence[Interval]) -> Ranges:
        return Ranges({**known, **dict(zip(states, intervals, strict=True))}, numbers=Numbers.ORDINARY)

    def step(intervals: Sequence[Interval]) -> list[Interval]:
        ranges = ranges_with(intervals)
        return [ranges.of(updates[state]) for state in states]

    initial = [Interval.of_array(state.get_value(borrow=True))._replace(may_be_nan=False) for state in states]
    return ranges_with(fixed_point(initial, step, [state.dtype for state in states], Numbers.ORDINARY))


def _free_axes(variable: Variable) -> list[int]:
    return [axis for axis, is_unit in enumerate(variable.broadcastable) if not is_unit]


def _bad_state(graph: Graph) -> Iterator[Finding]:
    for variable in graph.inputs:
        if isinstance(variable, SharedVariable) and variable.dtype.is_float:
            if count := int(np.isnan(variable.get_value(borrow=True)).sum()):
                message = f"{describe(variable)} already holds NaN, in {count} places. Check how it is initialised."
                yield replace(Finding.at(variable.origin, message), phase="input")


def _runaways(outermost: Graph, outer_ranges: Ranges, updates: Mapping[Variable, Variable]) -> Iterator[Finding]:
    for runaway in find_runaways(outermost, outer_ranges, list(updates.items())):
        for node in runaway.squares or runaway.amplifiers[:1]:
            yield Finding.at(
                node.origin,
                f"Nothing bounds {describe(runaway.state)} from one call to the next, and if it diverges, this "
                "overflows first. Clip the gradient or lower the learning rate; if it stays bounded, give its range.",
            )
    for body, ranges, owner in graphs_within(outermost, outer_ranges):
        if owner is not None and isinstance(owner.op, Scan):
            states, new_states = owner.op.split_inputs(body.inputs)[1], owner.op.split_outputs(body.outputs)[0]
            for runaway in find_runaways(body, ranges, list(zip(states, new_states, strict=True))):
                # A matrix product is the likeliest cause, where there is one.
                node = max(runaway.amplifiers, key=lambda node: node.op == matmul)
                what = "the gradient" if node.origin.gradient else "the state"
                remedy = "Use grad_clip" if node.origin.gradient else "Bound it with tanh or clip"
                yield Finding.at(
                    node.origin,
                    f"Each step of the scan multiplies {what} here, so it can grow exponentially and overflow. "
                    f"{remedy}, or keep the factor below 1.",
                )
