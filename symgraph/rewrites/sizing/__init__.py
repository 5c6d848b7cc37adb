"""Rewrites that pay only at some sizes, and so wait for the shapes of a call.

They are made on the graph as the user built it, before it is stabilised or differentiated, so gradients follow.
`regions.py` finds work of which only some rows are read, `lanes.py` says which ops a selection can pass, and
`narrowing.py` rebuilds the graph. `stacks.py` finds loops whose values must not be stored for all steps.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from symgraph.analysis.concrete import SIZE_ERRORS, ConcreteShapes, Shape
from symgraph.control.bodies import varying
from symgraph.control.open_loop import OpenLoop
from symgraph.gradient.deferred import requests_among
from symgraph.graph import Apply, Graph, Variable, toposort
from symgraph.ops.scan import Scan
from symgraph.rewrites.engine import Context, Firing, Rule, rule
from symgraph.rewrites.sizing.narrowing import narrowed
from symgraph.rewrites.sizing.regions import Method, Regions, RowRegion
from symgraph.rewrites.sizing.stacks import needs_low_memory

__all__ = ["SIZING_RULES", "Decisions", "Sizer"]


# These two are entered as rules so that they have names and tags, and appear in the manual. `Sizer` applies them.
@rule(tags=["selection"])
def select_rows_first(node: Apply, context: Context) -> None:
    """Where only some rows of a large result are read, as in `exp(dot(p, p.T)).sum(1)[i]`, only those are computed."""


@rule(tags=["loop_memory"])
def keep_loop_small(node: Apply, context: Context) -> None:
    """A loop whose steps make large temporaries stores none of them for all steps. Its gradient recomputes them."""


SIZING_RULES = [select_rows_first, keep_loop_small]


@dataclass(frozen=True)
class Decisions:
    """What to do to a graph for some shapes. Calls with equal decisions share their compiled code."""

    regions: tuple[tuple[RowRegion, Method], ...] = ()
    low_memory: tuple[Apply, ...] = ()  # loops
    bodies: tuple[tuple[Apply, Decisions], ...] = ()  # of loops

    def __bool__(self) -> bool:
        return bool(self.regions or self.low_memory or self.bodies)

    def _with_nested(self) -> list[Decisions]:
        found = [self]
        for decisions in found:  # grows as it goes
            found += [inner for _, inner in decisions.bodies]
        return found

    @property
    def narrowed(self) -> list[Variable]:
        """The variables of which only some rows are computed."""
        return [v for own in self._with_nested() for region, _ in own.regions for v, _ in region.members]

    def firings(self) -> Iterator[Firing]:
        for own in self._with_nested():
            yield from (Firing(select_rows_first.name, site.origin) for r, _ in own.regions for site, _ in r.sites)
            yield from (Firing(keep_loop_small.name, loop.origin) for loop in own.low_memory)


class Sizer:
    """Makes the decisions for one graph and the loops in it, and carries them out."""

    def __init__(
        self,
        graph: Graph,
        rules: Collection[Rule],
        is_differentiated: bool = False,
        changing: Collection[Variable] | None = None,
    ) -> None:
        """For a loop's body, `changing` holds the variables that differ from step to step."""
        self.graph, self._rules = graph, rules
        self._regions = Regions(graph)
        open_loops = {node: node.op for node in graph.nodes if isinstance(node.op, OpenLoop)}
        # What all steps share is computed once, so selecting from it first would repeat the work at every step.
        in_steps = {inner for node, op in open_loops.items() for inner in op.spanned(node)}
        self._candidates = [
            region
            for region in self._regions.found
            if select_rows_first in rules
            and (changing is None or all(variable in changing for variable, _ in region.members))
            and in_steps.isdisjoint(site for site, _ in region.sites)
        ]
        self._scans = scans = {node: node.op for node in graph.nodes if isinstance(node.op, Scan)}
        self._loops: list[Apply[Any]] = [*scans, *open_loops]
        costs = [end for request in requests_among(graph.nodes).values() for end in request.ends]
        self._differentiated = set(self._loops if is_differentiated else toposort(costs) if self._loops else ())
        self._bodies = {
            node: Sizer(op.body, rules, node in self._differentiated, varying(op)) for node, op in scans.items()
        }

    @property
    def has_choices(self) -> bool:
        return bool(self._rules and (self._candidates or self._loops))

    def decide(self, shapes: Sequence[Shape], scalar: Callable[[Variable], np.ndarray | None]) -> Decisions | None:
        """The decisions for inputs of these shapes, or None if they do not fit. See `ConcreteShapes` for `scalar`."""
        try:
            return self._decide(ConcreteShapes(self.graph, shapes, scalar))
        except SIZE_ERRORS:
            return None

    def _decide(self, shapes: ConcreteShapes) -> Decisions:
        loops = self._loops if keep_loop_small in self._rules else []
        return Decisions(
            tuple((region, method) for region in self._candidates if (method := self._regions.method(region, shapes))),
            tuple(loop for loop in loops if needs_low_memory(loop, self.graph, shapes, loop in self._differentiated)),
            tuple((loop, inner) for loop, body in self._bodies.items() if (inner := body._decide(shapes.bodies[loop]))),
        )

    def apply(self, decisions: Decisions) -> Graph:
        if not decisions:
            return self.graph
        ops: dict[Apply, Any] = {
            loop: self._scans[loop].with_graphs([self._bodies[loop].apply(inner)]) for loop, inner in decisions.bodies
        }
        ops |= {loop: replace(ops.get(loop, loop.op), low_memory=True) for loop in decisions.low_memory}
        return narrowed(self.graph, self._regions, dict(decisions.regions), ops)
