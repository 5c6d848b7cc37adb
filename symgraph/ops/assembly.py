"""Joining tensors, and taking apart the small vectors that describe shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symgraph.graph import Apply, Constant, Length, Primitive, Shape, Variable, describe, upcast
from symgraph.graph.op import Values
from symgraph.graph.reads import Access, Axis, Index, Key, Read
from symgraph.ops.constants import as_variable, constant, scalar_value
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.scalar.arithmetic import add
from symgraph.ops.scalar.casts import cast
from symgraph.ops.slicing import Slice, along, take_slice
from symgraph.ops.views import (
    Alloc,
    DimShuffle,
    Iota,
    Rebroadcast,
    Reshape,
    ShapeOf,
    dimshuffle,
    length_of,
    lengths_of,
    normalize_axis,
    with_pattern,
)


@dataclass(frozen=True)
class Concatenate(Primitive):
    """Joins tensors of one dtype and rank along an axis."""

    axis: int
    moves_data = has_finite_slope = True

    def make_node(self, *parts: Variable) -> Apply:
        pattern = [any(flags) for flags in zip(*(part.broadcastable for part in parts), strict=True)]
        pattern[self.axis] = len(parts) == 1 and pattern[self.axis]
        return self._node(parts, parts[0].dtype, pattern)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        first, axis = shapes[0], self.axis
        for shape in shapes[1:]:
            if shape[:axis] != first[:axis] or shape[axis + 1 :] != first[axis + 1 :]:
                raise ValueError(f"Cannot join shapes {first} and {shape} along axis {axis}: the other axes differ.")
        return [(*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        return np.concatenate(values, self.axis)

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        pieces = []
        start: Variable = constant(0, dtype="int64")
        for part in inputs:
            stop = start + length_of(part, self.axis)
            pieces.append(with_pattern(take_slice(grads[0], along(self.axis, slice(start, stop))), part.broadcastable))
            start = stop
        return pieces

    def reads(self, node: Apply) -> Sequence[Read]:
        axes = tuple(None if axis == self.axis else axis for axis in range(node.out.ndim))
        return [Read(Access.ROUTED, axes)] * len(node.inputs)

    def sources(self, node: Apply, at: Index, run: Values) -> list[tuple[int, Key]]:
        place = list(at)
        for position, part in enumerate(node.inputs):
            if place[self.axis] < run.shape(part)[self.axis]:
                return [(position, tuple(place))]
            place[self.axis] -= run.shape(part)[self.axis]
        raise IndexError(at)

    def length(self, result: Variable, axis: int) -> Axis | Variable | None:
        assert result.owner is not None
        return add(*(length_of(part, axis) for part in result.owner.inputs))

    def with_leading_axis(self) -> Primitive:
        return Concatenate(self.axis + 1)

    def __str__(self) -> str:
        return f"concatenate{{{self.axis}}}"


def concatenate(parts: Sequence[Any], axis: Any = 0) -> Variable:
    variables = [as_variable(part) for part in parts]
    if not variables:
        raise ValueError("Cannot concatenate an empty list of tensors.")
    for variable in variables:
        if variable.ndim != variables[0].ndim or variable.ndim == 0:
            raise TypeError(
                f"Only tensors of one rank, at least 1, can be joined, but {describe(variables[0])} has "
                f"{variables[0].ndim} dimensions and {describe(variable)} has {variable.ndim}."
            )
    axis = normalize_axis(axis, variables[0].ndim)
    if len(variables) == 1:
        return variables[0]
    dtype = upcast(*(variable.dtype for variable in variables))
    return Concatenate(axis)(*(cast(variable, dtype) for variable in variables))


def stack(parts: Sequence[Any], axis: Any = 0) -> Variable:
    variables = [as_variable(part) for part in parts]
    if not variables:
        raise ValueError("Cannot stack an empty list of tensors.")
    axis = normalize_axis(axis, variables[0].ndim + 1)
    return concatenate([dimshuffle(v, [*range(min(axis, v.ndim)), "x", *range(axis, v.ndim)]) for v in variables], axis)


def vector_elements(vector: Variable, depth: int = 32) -> list[Variable] | None:
    """The elements of a vector whose length the graph shows, such as `x.shape[1:]`; otherwise None."""
    if vector.ndim != 1 or depth == 0:
        return None
    if isinstance(vector, Constant):
        return [constant(element) for element in vector.data]
    node = vector.owner
    if node is not None:
        elements = _elements_made_by(node, depth - 1)
        if elements is not None:
            return elements
    return [dimshuffle(vector, [])] if vector.broadcastable[0] else None


def _elements_made_by(node: Apply, depth: int) -> list[Variable] | None:
    op, inputs = node.op, node.inputs
    if isinstance(op, ShapeOf):
        return lengths_of(inputs[0])
    if isinstance(op, DimShuffle) and inputs[0].ndim == 0:
        return [inputs[0]]
    if isinstance(op, Rebroadcast):
        return vector_elements(inputs[0], depth)
    if isinstance(op, Concatenate):
        parts = [vector_elements(part, depth) for part in inputs]
        return None if None in parts else [element for part in parts for element in part or ()]
    if isinstance(op, Slice) and inputs[0].ndim == 1:
        whole, numbers = vector_elements(inputs[0], depth), [scalar_value(number) for number in inputs[1:]]
        return None if whole is None or None in numbers else whole[op.key_from(numbers)[0]]
    if isinstance(op, Elemwise):
        return _mapped_elements(op, inputs, depth)
    if isinstance(op, Alloc | Reshape | Iota):
        length = scalar_value(inputs[-1])
        if length is not None and length >= 0:
            return [take_slice(node.out, [position]) for position in range(length)]
    return None


def _mapped_elements(op: Elemwise, inputs: Sequence[Variable], depth: int) -> list[Variable] | None:
    columns = []
    for operand in inputs:
        # Halving the depth keeps a heavily shared expression from taking exponential time.
        column = [operand] if operand.ndim == 0 else vector_elements(operand, depth // 2)
        if column is None:
            return None
        columns.append(column)
    lengths = {len(column) for column, x in zip(columns, inputs, strict=True) if not all(x.broadcastable)} or {1}
    if len(lengths) > 1:
        return None
    return [op(*(column[position % len(column)] for column in columns)) for position in range(lengths.pop())]
