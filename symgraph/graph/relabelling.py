"""Copying a graph with other origins and names."""

from __future__ import annotations

from collections.abc import Callable

from symgraph.graph.op import Apply, Nested
from symgraph.graph.traversal import Graph
from symgraph.graph.variable import Variable


def relabelled(graph: Graph, relabel: Callable[[Apply], None]) -> Graph:
    """A copy on the same inputs. `relabel` may set the origin and output names of each new node, nested ones too."""
    new: dict[Variable, Variable] = {variable: variable for variable in graph.inputs}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Nested):
            op = op.with_graphs([relabelled(inner, relabel) for inner in op.graphs])
        copy = node.rebuilt([new.get(variable, variable) for variable in node.inputs], op)
        relabel(copy)
        for old, output in zip(node.outputs, copy.outputs, strict=True):
            new.setdefault(old, output)
    return Graph(graph.inputs, [new.get(variable, variable) for variable in graph.outputs])
