"""Keeping the origins of the nodes that a pass merges as common subexpressions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from symgraph.graph import Apply, Graph, Origin, Variable, rebuild


class MergedOrigins:
    """Collects origins during a pass and attaches them once at its end, so that n duplicates cost O(n) and not O(n^2).

    With `log(1 + exp(x))` on lines 1 and 2, the nodes of line 2 are duplicates of those of line 1. A rule replaces
    those by a softplus with the origin of line 1, and so the softplus is given line 2 as well.
    """

    def __init__(self) -> None:
        self._duplicates: dict[Apply, list[Origin]] = defaultdict(list)

    def add(self, first: Apply, duplicate: Apply) -> None:
        origin = duplicate.origin
        if origin.merged is not first.origin.merged or _expression(origin) != _expression(first.origin):
            self._duplicates[first].append(origin)

    def attached_to(self, graph: Graph, source: Graph) -> Graph:
        """`graph` is the pass's result. Its own new nodes are completed in place, and those of `source` are copied."""
        if not self._duplicates:
            return graph
        survivors = set(graph.nodes)
        replaced: dict[object, list[Origin]] = defaultdict(list)
        for first, origins in self._duplicates.items():
            if first not in survivors:
                replaced[_expression(first.origin)] += origins
        # Joined once, so that all the nodes which a rule built for one expression share the result.
        inherited: dict[object, Origin] = {}

        def origin_of(node: Apply) -> Origin:
            if node not in self._duplicates and not node.origin.rules:
                return node.origin
            origins = [node.origin, *self._duplicates.get(node, ())]
            for position, origin in enumerate(origins):
                if origin.rules and (key := _expression(origin)) in replaced:
                    if (key, id(origin.merged)) not in inherited:
                        inherited[key, id(origin.merged)] = origin.joined(replaced[key])
                    origins[position] = origin._replace(merged=inherited[key, id(origin.merged)].merged)
            return origins[0].joined(origins[1:]) if len(origins) > 1 else origins[0]

        given = set(source.nodes)

        def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
            origin = origin_of(node)
            if origin.merged is node.origin.merged and inputs == node.inputs:
                return ()
            own = node.rebuilt(inputs) if node in given else node
            own.origin, own.inputs = origin, inputs
            return own.outputs

        return Graph(graph.inputs, rebuild(graph, visit).outputs)  # `graph` has cached the readers of the old inputs


def _expression(origin: Origin) -> object:
    return origin.serial or origin.frames, origin.gradient
