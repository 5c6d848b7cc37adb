"""Feedback that can grow exponentially: a state that is multiplied on its way back to itself, and never bounded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from symgraph.analysis.ranges import Ranges
from symgraph.analysis.shapes import Axis
from symgraph.graph import Apply, Graph, Variable
from symgraph.graph.interval import INF
from symgraph.ops.products import matmul
from symgraph.ops.scalar.arithmetic import mul, pow_, sqr, sqrt, true_div
from symgraph.ops.scalar.transcendental import log, log1p


class Runaway(NamedTuple):
    state: Variable
    amplifiers: list[Apply]  # the products on its way round, in graph order
    squares: list[Apply]  # the first squares and higher powers of what grows with it, which overflow before it does


def find_runaways(graph: Graph, ranges: Ranges, feedback: Sequence[tuple[Variable, Variable]]) -> Iterator[Runaway]:
    """`feedback` pairs each state, an input, with the output that is its next value."""

    def is_unbounded(variable: Variable) -> bool:
        return variable.dtype.is_float and ranges.of(variable).magnitude == INF

    feedback = [(state, new) for state, new in feedback if is_unbounded(state)]
    if not feedback:
        return
    import networkx

    flow = networkx.DiGraph((new, state) for state, new in feedback)
    for node in graph.nodes:
        if node.op in (sqrt, log, log1p):  # these damp what passes through them
            continue
        sources, results = filter(is_unbounded, node.inputs), list(filter(is_unbounded, node.outputs))
        flow.add_edges_from((source, result) for source in sources for result in results)
    for cycle in networkx.strongly_connected_components(flow):
        state = next((state for state, _ in feedback if state in cycle), None) if len(cycle) > 1 else None
        if state is not None:
            amplifiers = [node for node in graph.nodes if node.out in cycle and _amplifies(node, cycle, ranges)]
            if amplifiers:
                yield Runaway(state, amplifiers, _first_squares(graph, flow, cycle, ranges))


def _is_square(node: Apply, ranges: Ranges) -> bool:
    if node.op == pow_:
        return ranges.of(node.inputs[1]).hi > 1
    return node.op == sqr or (node.op == mul and node.inputs[0] is node.inputs[1])


def _amplifies(node: Apply, cycle: set[Variable], ranges: Ranges) -> bool:
    if _is_square(node, ranges):
        return True
    if node.op == true_div:
        divisor = ranges.of(node.inputs[1])
        return node.inputs[0] in cycle and node.inputs[1] not in cycle and divisor.lo < 1 and divisor.hi > -1
    if node.op != mul and node.op != matmul:
        return False
    first, second = node.inputs
    terms = ranges.of(Axis(second, second.ndim - 2)).hi if node.op == matmul else 1
    return any(x in cycle and ranges.of(y).magnitude * terms > 1 for x, y in ((first, second), (second, first)))


def _first_squares(graph: Graph, flow: Any, cycle: set[Variable], ranges: Ranges) -> list[Apply]:
    growing, squares = cycle.intersection(graph.inputs), []
    for node in graph.nodes:
        if any(x in growing and flow.has_edge(x, node.out) for x in node.inputs):
            if _is_square(node, ranges):
                squares.append(node)
            else:
                growing.update(node.outputs)
    return squares
