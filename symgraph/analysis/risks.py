"""The nodes of a graph that can make a NaN or an infinity which no switch then discards."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from symgraph.analysis.conditions import facts_from, seen
from symgraph.analysis.interval import Hazard
from symgraph.analysis.ranges import Ranges
from symgraph.graph import Apply, Graph, Nested, Variable, is_float
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.scalar.casts import CASTS
from symgraph.ops.scalar.logic import isinf, isnan, switch
from symgraph.ops.scalar.stable import held, times_exp
from symgraph.ops.scalar.transcendental import exp
from symgraph.ops.views import DimShuffle, Rebroadcast, ShapeReader

# A value that gets further than this many nodes is taken to reach the outputs.
_FOLLOWED_NODES = 64


class Risk(NamedTuple):
    node: Apply
    hazard: Hazard
    ranges: Ranges  # of the graph that holds the node


def graphs_within(
    graph: Graph, ranges: Ranges, owner: Apply | None = None
) -> Iterator[tuple[Graph, Ranges, Apply | None]]:
    """The graph and those nested in it, each with its ranges and the node that holds it."""
    yield graph, ranges, owner
    for node in graph.nodes:
        if isinstance(node.op, Nested):
            for inner, inner_ranges in zip(node.op.graphs, ranges.inside(node), strict=True):
                yield from graphs_within(inner, inner_ranges, node)


def find_risks(outermost: Graph, outermost_ranges: Ranges) -> Iterator[Risk]:
    for graph, ranges, _ in graphs_within(outermost, outermost_ranges):
        outputs, scaffolding = set(graph.outputs), _scaffolding(graph)
        for node in graph.nodes:
            if not any(is_float(output.dtype) for output in node.outputs):
                continue
            for hazard in ranges.hazards(node):
                if node in scaffolding and hazard not in ranges.over_reals.hazards(node):
                    continue
                if _escapes(Risk(node, hazard, ranges), graph, outputs):
                    yield Risk(node, hazard, ranges)


def _scaffolding(graph: Graph) -> set[Apply]:
    """The nodes in which a stability rule has shifted or widened values so that nothing rounds away.

    Intervals cannot show that, so these are judged as if they worked on real numbers.
    """
    shifted: set[Variable] = set()
    nodes, outputs = set(), set(graph.outputs)
    for node in graph.nodes:
        passes_on = node.origin.rules or getattr(node.op, "moves_data", False)
        if node.op == held or (passes_on and not shifted.isdisjoint(node.inputs)):
            shifted.update(node.outputs)
            # Where the shift is undone, the true value may well overflow.
            readers = graph.readers.get(node.out, ())
            is_result = node.out in outputs or any(_reads_result(reader) for reader in readers)
            if not (is_result and node.op in (exp, times_exp) and not node.origin.gradient):
                nodes.add(node)
        elif node.origin.rules and node.op in CASTS.values():
            nodes.add(node)
    return nodes


def _reads_result(reader: Apply) -> bool:
    return not (reader.origin.rules or reader.origin.gradient or isinstance(reader.op, ShapeReader))


def _escapes(risk: Risk, graph: Graph, outputs: set[Variable]) -> bool:
    """Follow the bad elements forward, for as long as they keep their places."""
    reached: list[tuple[Variable, DimShuffle | None]] = [(risk.node.out, None)]
    for variable, view in reached:
        if variable in outputs or len(reached) > _FOLLOWED_NODES:
            return True
        for reader in graph.readers.get(variable, ()):
            op, next_view = reader.op, view
            if isinstance(op, ShapeReader) or op in (isnan, isinf):
                continue
            if op == switch and _is_discarded(risk, reader, variable, view):
                continue
            if isinstance(op, DimShuffle) and view is None:
                next_view = op
            elif not isinstance(op, Elemwise | Rebroadcast):
                return True
            if (reader.out, next_view) not in reached:
                reached.append((reader.out, next_view))
    return False


def _is_discarded(risk: Risk, choice: Apply, variable: Variable, view: DimShuffle | None) -> bool:
    """Whether the switch chooses `variable` only where the hazard cannot happen, or has been tested for."""
    (node, hazard, ranges), (condition, if_true, if_false) = risk, choice.inputs
    if variable is condition or if_true is if_false:
        return False
    truth = variable is if_true
    if not ranges.of(condition).holds(float(truth)) and condition.dtype == "bool":
        return True
    facts = facts_from(condition, truth, ranges.of, ranges.numbers)
    tested = facts.get(seen(node.out, view))
    if tested is not None and not (tested.may_be_nan if hazard.makes_nan else tested.may_be_infinite):
        return True
    return hazard not in ranges.hazards(node, facts, view)
