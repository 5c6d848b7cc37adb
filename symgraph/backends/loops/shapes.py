"""The shape of every variable in a graph, given those of its inputs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from symgraph.backends.loops.polynomial import Expr, product
from symgraph.backends.loops.sizes import Sizes, untraced
from symgraph.graph import Apply, Constant, Graph, Variable, evaluate_graph, leaves, toposort
from symgraph.graph.dtypes import INT64, UINT64
from symgraph.graph.reads import Access
from symgraph.graph.types import MAX_ELEMENTS
from symgraph.ops.branch import Branch
from symgraph.ops.lengths import larger, smaller
from symgraph.ops.scan import Scan
from symgraph.ops.views import Dim

Extents = tuple[Expr, ...]

# Memory is set aside for both sides of a compiled branch. With more elements than this, Python's share is nothing.
_LARGEST_IN_A_BRANCH = 1 << 22

_INT64_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "int_div": operator.floordiv,
    "maximum": larger,
    "minimum": smaller,
    "cast_int64": lambda x: x,
    "switch": lambda condition, x, y: x if condition else y,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq")} | {"neq": operator.ne}


class BranchNeedsHost(Exception):
    """At these sizes, a side of a branch cannot be compiled before it is known to be the one that runs."""


def is_integer_scalar(variable: Variable) -> bool:
    return variable.ndim == 0 and not variable.dtype.is_float


def reads_only_shapes(node: Apply) -> bool:
    return bool(node.inputs) and all(read.access is Access.NOTHING for read in node.reads)


def size_positions(node: Apply) -> Sequence[int]:
    """The inputs whose values decide shapes: the node's own, and for a scan or a branch those inside it."""
    op = node.primitive
    if not isinstance(op, Scan | Branch):
        return op.size_inputs(node)
    return [*op.size_inputs(node), *(1 + position for graph in op.graphs for position in sizing_inputs(graph))]


def sizing_inputs(graph: Graph) -> list[int]:
    """The positions of the inputs whose values decide shapes."""
    deciding: set[Variable] = set()
    for node in reversed(graph.nodes):
        if not deciding.isdisjoint(node.outputs) and not reads_only_shapes(node):
            deciding.update(node.inputs)
        deciding.update(node.inputs[position] for position in size_positions(node))
    return [position for position, variable in enumerate(graph.inputs) if variable in deciding]


class Shapes:
    """Checks every node's inputs as the reference does. `values` holds those of the graph's `sizing_inputs`."""

    def __init__(self, sizes: Sizes, graph: Graph, inputs: Sequence[Extents], values: Mapping[int, Expr]) -> None:
        self.sizes = sizes
        self.bodies: dict[Apply, list[Shapes]] = {}
        self._shapes = dict(zip(graph.inputs, map(self._checked_extents, inputs), strict=True))
        self._values = {graph.inputs[position]: value for position, value in values.items()}
        for node in graph.nodes:
            sizes.current_node = node
            shapes = self._of_node(node)
            self._shapes.update(zip(node.outputs, map(self._checked_extents, shapes), strict=True))

    def __getitem__(self, variable: Variable) -> Extents:
        return variable.data.shape if isinstance(variable, Constant) else self._shapes[variable]

    def traced(self, variable: Variable) -> tuple[Any, ...]:
        return tuple(map(self.sizes.traced, self[variable]))

    def traced_sizes(self, node: Apply) -> list[Any]:
        return [self.sizes.traced(self.value(node.inputs[position])) for position in node.primitive.size_inputs(node)]

    def extent(self, length: Any) -> Expr:
        """A length as a plain 0 if it is known to be 0, and if general, in a form that shows it not to be negative."""
        extent = self.sizes.positive_part(untraced(length)) if self.sizes.general else untraced(length)
        return 0 if self.sizes.is_empty(extent) else extent

    def _checked_extents(self, shape: Sequence[Any]) -> Extents:
        sizes, extents = self.sizes, tuple(map(self.extent, shape))
        if sizes.decide(operator.gt, product(extent for extent in extents if extent != 0) - MAX_ELEMENTS):
            shown = tuple(map(sizes.present, extents))
            raise MemoryError(f"A tensor of shape {shown} is too big: the limit is 2**40 elements.")
        return extents

    def _of_node(self, node: Apply) -> Sequence[Sequence[Any]]:
        if isinstance(node.op, Scan):
            return self._of_scan(node, node.op)
        if isinstance(node.op, Branch):
            return self._of_branch(node, node.op)
        shapes = node.primitive.output_shapes(node, list(map(self.traced, node.inputs)), self.traced_sizes(node))
        assert shapes is not None
        return shapes

    def _of_scan(self, node: Apply, op: Scan) -> Sequence[Sequence[Any]]:
        (steps,) = self.traced_sizes(node)
        op.check_steps(node, list(map(self.traced, node.inputs)), steps)
        sequences, states, invariants = op.split_inputs(node.inputs[1:])
        inputs = [*(self[sequence][1:] for sequence in sequences), *(self[v] for v in (*states, *invariants))]
        body = self._of_body(node, op.body, inputs)
        new_states, rows = op.split_outputs(op.body.outputs)
        for position, (state, new_state) in enumerate(zip(states, new_states, strict=True)):
            op.check_state(position, self.traced(state), body.traced(new_state))
        return [*(self[state] for state in states), *((steps, *body[row]) for row in rows)]

    def _of_body(self, node: Apply, graph: Graph, inputs: Sequence[Extents]) -> Shapes:
        values = {position: self.value(node.inputs[1 + position]) for position in sizing_inputs(graph)}
        self.bodies.setdefault(node, []).append(Shapes(self.sizes, graph, inputs, values))
        return self.bodies[node][-1]

    def _of_branch(self, node: Apply, op: Branch) -> Sequence[Sequence[Any]]:
        try:
            sides = [self._of_body(node, graph, [self[v] for v in node.inputs[1:]]) for graph in op.graphs]
        except (ArithmeticError, IndexError, ValueError, MemoryError) as error:
            raise BranchNeedsHost from error  # it is an error only if that side is taken
        first, second = (list(map(side.traced, graph.outputs)) for side, graph in zip(sides, op.graphs, strict=True))
        if first != second or not all(side._is_small() for side in sides):
            raise BranchNeedsHost
        return first

    def _is_small(self) -> bool:
        made = {product(shape) for variable, shape in self._shapes.items() if variable.owner is not None}
        inner = (body for bodies in self.bodies.values() for body in bodies)
        is_small = all(self.sizes.assume_at_least(_LARGEST_IN_A_BRANCH, size, is_remote=True) for size in made)
        return is_small and all(body._is_small() for body in inner)

    def __contains__(self, variable: object) -> bool:
        """Whether the variable's value is at hand, with no node to evaluate."""
        assert isinstance(variable, Variable)
        return variable in self._values or variable.owner is None or reads_only_shapes(variable.owner)

    def value(self, variable: Variable) -> Expr:
        """The value of an integer scalar that depends only on shapes, constants and the sizing inputs."""
        for node in toposort([variable], stop=self):
            if is_integer_scalar(node.out):
                self._values[node.out] = self._computed(node)
        return self._numbers(variable)[0]

    def _numbers(self, variable: Variable) -> Extents:
        if variable in self._values:
            return (self._values[variable],)
        if isinstance(variable, Constant):
            return (int(variable.data),)
        assert variable.owner is not None
        op, shape = variable.owner.op, self[variable.owner.inputs[0]]
        return (shape[op.axis],) if isinstance(op, Dim) else shape

    def _computed(self, node: Apply) -> Expr:
        scalar = node.primitive.scalar
        if scalar is not None and all(is_integer_scalar(v) and v.dtype != UINT64 for v in node.inputs):
            functions = _INT64_FUNCTIONS if node.out.dtype == INT64 else _COMPARISONS
            name = scalar.name
            # These ask a question, so general sizes leave them to be evaluated with each call's values.
            if name in functions and not (self.sizes.general and (name == "switch" or name in _COMPARISONS)):
                operands = [self.sizes.traced(self._numbers(variable)[0]) for variable in node.inputs]
                return untraced(functions[name](*operands))
        sources = [variable for variable in leaves([node.out], stop=self) if not isinstance(variable, Constant)]
        graph, numbers = Graph(sources, [node.out]), [self._numbers(source) for source in sources]

        def evaluate(*operands: int) -> int:
            remaining = iter(operands)
            arrays = [np.array([next(remaining) for _ in n], v.dtype) for v, n in zip(sources, numbers, strict=True)]
            arguments = [array if v.ndim else array.reshape(()) for v, array in zip(sources, arrays, strict=True)]
            return int(evaluate_graph(graph, arguments)[0])

        return self.sizes.derived(evaluate, *(number for group in numbers for number in group))
