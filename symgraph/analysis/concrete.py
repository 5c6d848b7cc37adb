"""The shapes that the variables of a graph would have in one call, worked out without running it."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import zip_longest

import numpy as np

from symgraph.control.conditional import IfElse
from symgraph.control.open_loop import OpenLoop
from symgraph.graph import Apply, Constant, Graph, Variable, evaluate_node, toposort
from symgraph.graph.errors import blame, blame_call
from symgraph.ops.scan import Scan

Shape = tuple[int, ...]

# Sizes are computed from scalars and shape vectors. Anything larger is data.
_LARGEST_EVALUATED = 64
SIZE_ERRORS = (ValueError, IndexError, ZeroDivisionError)


class ConcreteShapes:
    """`shapes[variable]` is a tuple, or None if only running the graph can tell.

    `scalar(variable)` gives the value of an input, or None. It is asked only for inputs that decide a shape.
    Arguments that do not fit raise the ValueError, IndexError or ZeroDivisionError that the call would raise.

    If `checked` is given, an error is certain. Only those nodes raise one, any other that fails has results of unknown
    shape, and so has a loop that may stop early.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Shape | None],
        scalar: Callable[[Variable], np.ndarray | None],
        checked: Container[Apply] | None = None,
    ) -> None:
        self._shapes = dict(zip(graph.inputs, inputs, strict=True))
        self._inputs, self._scalar, self._checked = set(graph.inputs), scalar, checked
        self._values: dict[Variable, np.ndarray | None] = {}
        self.bodies: dict[Apply, ConcreteShapes] = {}
        fed = _open_loop_feeds(graph)
        for node in graph.nodes:
            if node.out in fed:
                loop, feed, dropped = fed[node.out]
                self._shapes[node.out] = None if self._may_skip_step(loop) else _tail(self[feed], dropped)
                continue
            try:
                self._shapes.update(zip(node.outputs, self._infer(node) or (), strict=False))
            except SIZE_ERRORS as error:
                if checked is None:
                    raise
                if node in checked:
                    blame(error, node, [self[variable] for variable in node.inputs])
                    if isinstance(error, ValueError):
                        blame_call(error, node, graph.nodes, self._shapes)
                    raise

    def __getitem__(self, variable: Variable) -> Shape | None:
        if isinstance(variable, Constant):
            return variable.data.shape
        return self._shapes.get(variable) if variable.ndim else ()

    def elements(self, variable: Variable) -> int:
        """How many elements the variable has, or 0 if that is not known."""
        shape = self[variable]
        return 0 if shape is None else math.prod(shape)

    def integer(self, variable: Variable) -> int | None:
        """The value of an integer scalar, if it follows from shapes, constants and scalar inputs."""
        for node in toposort([variable], stop=self):
            results = self._evaluate(node)
            self._values.update(zip_longest(node.outputs, results or ()))
        value = self._value(variable)
        return None if value is None else int(value)

    def __contains__(self, variable: object) -> bool:
        """Whether `integer` need not look behind the variable."""
        assert isinstance(variable, Variable)
        if variable in self._values or variable in self._inputs or variable.owner is None:
            return True
        is_data = self[variable] is None or self.elements(variable) > _LARGEST_EVALUATED
        return is_data or variable.owner.primitive.reads_only_shape

    def _value(self, variable: Variable) -> np.ndarray | None:
        if isinstance(variable, Constant):
            return variable.data
        if variable in self._inputs:
            return None if variable.ndim else self._scalar(variable)
        node = variable.owner
        if node is not None and node.primitive.reads_only_shape and (shape := self[node.inputs[0]]) is not None:
            return np.asarray(node.primitive.evaluate(node, np.broadcast_to(False, shape)))
        return self._values.get(variable)

    def _evaluate(self, node: Apply) -> Sequence[np.ndarray] | None:
        op = node.primitive
        if op.is_foreign or op.has_effects or op.graphs:
            return None
        values = [value for variable in node.inputs if (value := self._value(variable)) is not None]
        if len(values) < len(node.inputs):
            return None
        try:
            with np.errstate(all="ignore"):
                return evaluate_node(node, values)
        except NotImplementedError:  # a gradient or a loop that is not expanded yet
            return None
        except SIZE_ERRORS:
            if self._checked is None:
                raise
            return None  # it may be in a side of an ifelse that is not taken

    def _infer(self, node: Apply) -> Sequence[Shape | None] | None:
        op, given = node.primitive, [self[variable] for variable in node.inputs]
        if isinstance(op, Scan):
            sequences, states, invariants = op.split_inputs(given[1:])
            outer = dict(zip(op.body.inputs, node.inputs[1:], strict=True))
            fixed = set(op.split_inputs(op.body.inputs)[2])

            def scalar(inner: Variable) -> np.ndarray | None:
                is_integer = inner in fixed and inner.dtype.is_integer
                value = self.integer(outer[inner]) if is_integer else None
                return None if value is None else np.asarray(value, inner.dtype)

            step = [*(_tail(shape, 1) for shape in sequences), *states, *invariants]
            checked = () if self._may_skip_step(node) else self._checked
            self.bodies[node] = body = ConcreteShapes(op.body, step, scalar, checked)
            return [*states, *self._stacks(node, [body[row] for row in op.split_outputs(op.body.outputs)[1]])]
        if isinstance(op, OpenLoop):
            results = op.split(given)[2][: len(node.outputs)]
            return [*results[: op.n_states], *self._stacks(node, results[op.n_states :])]
        if isinstance(op, IfElse):
            count = len(node.outputs)
            return [a if a == b else None for a, b in zip(given[1 : 1 + count], given[1 + count :], strict=True)]
        shapes = [shape for shape in given if shape is not None]
        if len(shapes) < len(given):
            return None
        sizes = [self.integer(node.inputs[position]) for position in op.size_inputs(node)]
        return None if None in sizes else op.output_shapes(node, shapes, sizes)

    def _may_skip_step(self, loop: Apply) -> bool:
        """Whether errors must be certain, and one in this loop's step would not be, since it may never run."""
        return self._checked is not None and (self.integer(loop.inputs[0]) or 0) <= 0

    def _stacks(self, loop: Apply, rows: Sequence[Shape | None]) -> list[Shape | None]:
        """Unless errors must be certain, a loop that may stop early is counted at its full length."""
        assert isinstance(loop.op, Scan | OpenLoop)
        steps = None if loop.op.until and self._checked is not None else self.integer(loop.inputs[0])
        return [None if steps is None or row is None else (max(steps, 0), *row) for row in rows]


def _tail(shape: Shape | None, dropped: int) -> Shape | None:
    return None if shape is None else shape[dropped:]


def _open_loop_feeds(graph: Graph) -> Mapping[Variable, tuple[Apply, Variable, int]]:
    """For each step input of an open loop: the loop, what feeds it, and how many leading axes it lacks of that."""
    fed = {}
    for node in graph.nodes:
        if isinstance(node.op, OpenLoop):
            (_, *feeds), changing, _ = node.op.split(node.inputs)
            fed.update({v: (node, feeds[k], int(k < node.op.n_sequences)) for k, v in enumerate(changing)})
    return fed
