"""What replaying a graph costs, worked out from its shapes. Unlike a clock, this gives the same answer on every run."""

from __future__ import annotations

import math
from collections.abc import Sequence

from symgraph.analysis.concrete import ConcreteShapes
from symgraph.graph import Apply, Graph, Variable
from symgraph.graph.reads import Access
from symgraph.guard.replay.blocks import Value

# Seconds on one core of a current processor. Only their order of magnitude matters.
NODE_SECONDS = 1e-5
COMPILE_SECONDS = 0.25
_ELEMENT_SECONDS = 4e-10  # for each element that is read or written
_MULTIPLY_ADD_SECONDS = 3e-11
# A loop with `until` often has a limit that it never comes near, so until it has run it counts as this many steps.
_LIKELY_STEPS = 32


class Costs:
    """For each node, nested ones too: the seconds of its `arithmetic`, and how many `evaluations` of nodes it takes.

    A variable whose shape depends on data is taken to be as large as its node's largest input.
    """

    def __init__(self, graph: Graph, arguments: Sequence[Value]) -> None:
        self.arithmetic: dict[Apply, float] = {}
        self.evaluations: dict[Apply, int] = {}
        self.steps: dict[Apply, int] = {}  # for which each loop was counted
        self.largest_size = 0
        given = dict(zip(graph.inputs, arguments, strict=True))
        shapes = ConcreteShapes(graph, [argument.shape for argument in arguments], given.get)
        self._measure(graph, shapes, max((argument.size for argument in arguments), default=0))

    def _measure(self, graph: Graph, shapes: ConcreteShapes, largest_input: int) -> None:
        guesses: dict[Variable, int] = {}

        def size(variable: Variable) -> int:
            shape = shapes[variable]
            return guesses.get(variable, largest_input) if shape is None else math.prod(shape)

        for node in graph.nodes:
            op, largest = node.primitive, max(map(size, node.inputs), default=1)
            guesses.update(dict.fromkeys(node.outputs, largest))
            self.largest_size = max(self.largest_size, largest, *map(size, node.outputs))
            if op.graphs:
                self._measure_nested(node, shapes, largest)
                continue
            is_free = op.is_view or op.reads_only_shape
            seconds = 0.0 if is_free else _ELEMENT_SECONDS * (largest + sum(map(size, node.outputs)))
            if op.combiner and node.reads[0].access is Access.FACTOR and (shape := shapes[node.inputs[0]]):
                seconds += _MULTIPLY_ADD_SECONDS * size(node.out) * shape[-1]
            self.arithmetic[node], self.evaluations[node] = seconds, 1

    def _measure_nested(self, node: Apply, shapes: ConcreteShapes, largest: int) -> None:
        graphs, steps = node.primitive.graphs, 1
        if node in shapes.bodies:
            known = shapes.integer(node.inputs[0])
            steps = self.steps[node] = max(min(largest, _LIKELY_STEPS) if known is None else known, 1)
            if node.op.until:  # type: ignore[attr-defined]
                steps = self.steps[node] = min(steps, _LIKELY_STEPS)
        for graph in graphs:
            given = [shapes[variable] for variable in node.inputs[1:]]
            self._measure(graph, shapes.bodies.get(node) or ConcreteShapes(graph, given, lambda _: None), largest)
        self.arithmetic[node] = steps * max(sum(self.arithmetic[inner] for inner in g.nodes) for g in graphs)
        self.evaluations[node] = steps * max(1 + sum(self.evaluations[inner] for inner in g.nodes) for g in graphs)
