"""Copying a graph with other origins."""

from __future__ import annotations

from collections.abc import Callable

from symgraph.graph.op import Nested
from symgraph.graph.origin import Origin
from symgraph.graph.traversal import Graph
from symgraph.graph.variable import Variable


def with_origins(graph: Graph, change: Callable[[Origin], Origin]) -> Graph:
    """The same computation on the same inputs, with `change` applied to the origin of each node, nested ones too."""
    new: dict[Variable, Variable] = {variable: variable for variable in graph.inputs}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Nested):
            op = op.with_graphs([with_origins(inner, change) for inner in op.graphs])
        copy = node.rebuilt([new.get(variable, variable) for variable in node.inputs], op)
        copy.origin = change(node.origin)
        for old, output in zip(node.outputs, copy.outputs, strict=True):
            new.setdefault(old, output)
    return Graph(graph.inputs, [new.get(variable, variable) for variable in graph.outputs])
