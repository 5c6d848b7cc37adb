"""The loop op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from symgraph.graph import (
    Apply,
    Graph,
    Length,
    Nested,
    Shape,
    TensorType,
    Variable,
    blame,
    describe,
    evaluate_graph,
)
from symgraph.graph.reads import Axis

Item = TypeVar("Item")


@dataclass(frozen=True)
class Scan(Nested):
    """Runs `body` for a number of steps. Taps, shared variables and direction of travel are the front end's business.

    node inputs    the number of steps, sequences (each at least that long), initial states, invariants
    body inputs    one row of each sequence, the states, the invariants
    body outputs   the new states, one row of each stack, and, if `until`, a scalar that ends the loop when true
    node outputs   the final states, the stacks

    Step t reads and writes row t. With `reverse`, t runs from steps - 1 down to 0. A state keeps its shape.
    """

    body: Graph
    n_sequences: int
    n_states: int
    reverse: bool = False
    until: bool = False
    truncate_gradient: int = -1
    name: str | None = None
    # The body's values are large, so none is stored for all steps: not by a rule, and not for the gradient.
    low_memory: bool = False

    @property
    def graphs(self) -> Sequence[Graph]:
        return (self.body,)

    def with_graphs(self, graphs: Sequence[Graph]) -> Scan:
        return replace(self, body=graphs[0])

    def split_inputs(self, items: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item], Sequence[Item]]:
        """Sequences, states and invariants, from the body's inputs or the node's inputs after the first."""
        end = self.n_sequences + self.n_states
        return items[: self.n_sequences], items[self.n_sequences : end], items[end:]

    def split_outputs(self, items: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item]]:
        """States and stacks, from the node's outputs or the body's (whose stop condition is left out)."""
        return items[: self.n_states], items[self.n_states : len(self.body.outputs) - self.until]

    def make_node(self, steps: Variable, *inputs: Variable) -> Apply:
        states, rows = self.split_outputs(self.body.outputs)
        stacks = [TensorType(row.dtype, (False, *row.broadcastable))() for row in rows]
        return Apply(self, [steps, *inputs], [*(state.type() for state in states), *stacks])

    def size_inputs(self, node: Apply) -> Sequence[int]:
        return (0,)

    def check_steps(self, node: Apply, shapes: Sequence[Shape], steps: Length) -> None:
        problems: list[Exception] = [
            ValueError(f"scan was asked for {steps} steps, but {describe(variable)} has {shape[0]} rows.")
            for variable, shape in zip(node.inputs[1 : 1 + self.n_sequences], shapes[1:], strict=False)
            if shape[0] < steps
        ]
        if steps < 0:
            problems = [IndexError(f"scan was asked for {steps} steps. To run backwards, use go_backwards=True.")]
        if problems:
            blame(problems[0], node, shapes)
            raise problems[0]

    def check_state(self, position: int, before: Shape, after: Shape) -> None:
        if before != after:
            state = self.body.inputs[self.n_sequences + position]
            raise ValueError(
                f"A scan's state must keep its shape, but {describe(state)} went from {before} to {after}."
            )

    def evaluate(self, node: Apply, *values: np.ndarray) -> list[Any]:
        return self.evaluate_nested(node, values, evaluate_graph)

    def evaluate_nested(self, node: Apply, values: Sequence[Any], run: Callable[[Graph, Sequence[Any]], Any]) -> Any:
        self.check_steps(node, [value.shape for value in values], int(values[0]))
        return self.run(node, values, lambda arguments: run(self.body, arguments))

    def run(
        self,
        node: Apply,
        values: Sequence[Any],
        step: Callable[[list[Any]], Sequence[Any]],
        stack: Callable[[list[Any]], Any] = np.stack,
    ) -> list[Any]:
        """Drive the loop from Python, with `step` evaluating the body."""
        steps = int(values[0])
        sequences, states, invariants = self.split_inputs(values[1:])
        if steps == 0:
            return [*states, *self._empty_stacks(node, values)]
        rows_by_step = []
        for t in reversed(range(steps)) if self.reverse else range(steps):
            results = step([*(sequence[t, ...] for sequence in sequences), *states, *invariants])
            new_states, rows = self.split_outputs(results)
            for position, (state, new_state) in enumerate(zip(states, new_states, strict=True)):
                try:
                    self.check_state(position, state.shape, new_state.shape)
                except ValueError as error:
                    blame(error, node, [value.shape for value in values])
                    raise
            states = new_states
            rows_by_step.append(rows)
            if self.until and results[-1]:
                break
        if self.reverse:
            rows_by_step.reverse()
        by_output = list(zip(*rows_by_step, strict=True))
        for variable, rows in zip(self.split_outputs(self.body.outputs)[1], by_output, strict=True):
            if len(shapes := list(dict.fromkeys(row.shape for row in rows))) > 1:
                problem = ValueError(
                    f"A scan stacks its outputs, so they need one shape at every step, but {describe(variable)} had "
                    f"{shapes[0]} and then {shapes[1]}. Pad it to a fixed shape."
                )
                blame(problem, node, [value.shape for value in values])
                raise problem
        return [*states, *(stack(list(rows)) for rows in by_output)]

    def _empty_stacks(self, node: Apply, values: Sequence[Any]) -> list[np.ndarray]:
        """With no steps, the rows' shapes come from a trial step on zeros, where the body allows one."""
        sequences, states, invariants = self.split_inputs(values[1:])
        trial = [np.zeros(sequence.shape[1:], sequence.dtype) for sequence in sequences]
        outputs = self.split_outputs(self.body.outputs)[1]
        try:
            rows = evaluate_graph(Graph(self.body.inputs, outputs), [*trial, *map(np.asarray, (*states, *invariants))])
            shapes = [row.shape for row in rows]
        except (IndexError, ValueError, ZeroDivisionError):
            shapes = [tuple(map(int, output.broadcastable)) for output in outputs]
        return [np.zeros((0, *shape), output.dtype) for shape, output in zip(shapes, outputs, strict=True)]

    def length(self, result: Variable, axis: int) -> Axis | Variable | None:
        assert result.owner is not None
        if result.index < self.n_states:
            return Axis(result.owner.inputs[1 + self.n_sequences + result.index], axis)
        return result.owner.inputs[0] if axis == 0 and not self.until else None

    def batch(self, node: Apply, inputs: Sequence[Variable], size: Variable) -> Sequence[Variable] | None:
        from symgraph.ops.batching import batch_scan

        return batch_scan(self, node, inputs, size)

    def __str__(self) -> str:
        return "scan" + (f"{{{self.name}}}" if self.name else "")
