"""The lazy conditional op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symgraph.graph import Apply, Graph, Nested, Variable, evaluate_graph


@dataclass(frozen=True)
class Branch(Nested):
    """Runs only one of two graphs. Inputs: a scalar condition, then the arguments, which both graphs take."""

    if_true: Graph
    if_false: Graph

    @property
    def graphs(self) -> Sequence[Graph]:
        return (self.if_true, self.if_false)

    def with_graphs(self, graphs: Sequence[Graph]) -> Branch:
        return Branch(*graphs)

    def make_node(self, condition: Variable, *arguments: Variable) -> Apply:
        return Apply(self, [condition, *arguments], [output.type() for output in self.if_true.outputs])

    def evaluate(self, node: Apply, *values: np.ndarray) -> list[np.ndarray]:
        return self.evaluate_nested(node, values, evaluate_graph)

    def evaluate_nested(self, node: Apply, values: Sequence[Any], run: Callable[[Graph, Sequence[Any]], Any]) -> Any:
        return run(self.if_true if values[0] else self.if_false, values[1:])

    def batch(self, node: Apply, inputs: Sequence[Variable], size: Variable) -> Sequence[Variable] | None:
        from symgraph.ops.batching import batch_branch

        return batch_branch(self, node, inputs, size)

    def __str__(self) -> str:
        return "branch"
