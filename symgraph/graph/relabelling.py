"""Copying a graph with other origins and names."""

from __future__ import annotations

from collections.abc import Callable

from symgraph.graph.op import Apply
from symgraph.graph.traversal import Graph, map_graphs, rebuild
from symgraph.graph.variable import Variable


def relabelled(graph: Graph, relabel: Callable[[Apply], None]) -> Graph:
    """A copy on the same inputs. `relabel` may set the origin and output names of each new node, nested ones too."""

    def visit(node: Apply, inputs: list[Variable]) -> list[Variable]:
        copy = node.rebuilt(inputs, map_graphs(node.op, lambda inner: relabelled(inner, relabel)))
        relabel(copy)
        return copy.outputs

    return rebuild(graph, visit)
