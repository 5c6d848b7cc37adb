"""`f.maker`: the attributes through which libraries look into a Theano function."""

from __future__ import annotations

from dataclasses import dataclass

from symgraph.compile.io import In, Out
from symgraph.compile.mode import Mode
from symgraph.graph import Apply, Graph, Variable


class FunctionGraph(Graph):
    """The rewritten graph, with Theano's names for its nodes."""

    def toposort(self) -> list[Apply]:
        return list(self.nodes)

    @property
    def apply_nodes(self) -> set[Apply]:
        return set(self.nodes)

    @property
    def variables(self) -> set[Variable]:
        return {*self.inputs, *self.outputs, *self.readers, *(v for node in self.nodes for v in node.outputs)}


@dataclass(frozen=True)
class Maker:
    """`inputs` lists the arguments, and then the shared variables as implicit inputs."""

    inputs: list[In]
    outputs: list[Out]
    mode: Mode
    fgraph: FunctionGraph

    @property
    def expanded_inputs(self) -> list[In]:
        return self.inputs
