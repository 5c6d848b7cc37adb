"""Tensors during lowering: functions from an index to a value. Fusion is their composition."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from symgraph.backends.loops.polynomial import Expr, product
from symgraph.backends.loops.shapes import Extents
from symgraph.backends.loops.values import Buffer, Load, Value
from symgraph.graph.dtypes import DType

Index = tuple[Expr, ...]


class Weight(NamedTuple):
    """What it takes to compute one element."""

    cost: int = 0  # of the work that differs from element to element
    size: int = 1  # of the text
    depth: int = 1
    streams: frozenset[Buffer] = frozenset()  # the buffers that are read, and not broadcast

    def repeated(self, times: int) -> Weight:
        return Weight(times * (self.cost + 1), times * (self.size + 1), self.depth + 1, self.streams)


def combined(cost: int, weights: Iterable[Weight]) -> Weight:
    weights = list(weights)
    return Weight(
        cost + sum(weight.cost for weight in weights),
        1 + sum(weight.size for weight in weights),
        1 + max(weight.depth for weight in weights),
        frozenset().union(*(weight.streams for weight in weights)),
    )


@dataclass(eq=False)
class Tensor:
    dtype: DType
    shape: Extents
    element: Callable[[Index], Value]
    weight: Weight = Weight()
    buffer: Buffer | None = None  # if the tensor is exactly this buffer, as opposed to a view or a formula
    _elements: dict[Index, Value] = field(default_factory=dict)

    def at(self, index: Sequence[Expr]) -> Value:
        key = tuple(index)
        if key not in self._elements:
            self._elements[key] = self.element(key)
        return self._elements[key]

    def place(self, index: Sequence[Expr]) -> Load:
        """Where an element is, for a view of a buffer."""
        value = self.at(index)
        assert isinstance(value, Load)
        return value

    @property
    def size(self) -> Expr:
        return product(self.shape)

    def view(self, shape: Sequence[Expr], source: Callable[[Index], Sequence[Expr]]) -> Tensor:
        """The tensor whose element at `index` is this one's at `source(index)`."""
        weight = self.weight._replace(depth=self.weight.depth + 1)
        return Tensor(self.dtype, tuple(shape), lambda index: self.at(source(index)), weight)

    def section(self, axis: int, start: Expr, length: Expr) -> Tensor:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.view(shape, lambda index: (*index[:axis], index[axis] + start, *index[axis + 1 :]))

    def row(self, position: Expr) -> Tensor:
        return self.view(self.shape[1:], lambda index: (position, *index))


def flat_offset(index: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    offset: Expr = 0
    for position, extent in zip(index, shape, strict=True):
        offset = offset * extent + position
    return offset


def in_buffer(buffer: Buffer, shape: Extents, order: Sequence[int] | None = None) -> Tensor:
    """`order` lists the axes from the outermost in memory to the innermost, if that is not their own order."""

    def element(index: Index) -> Value:
        if order is None:
            return Load(buffer, flat_offset(index, shape))
        return Load(buffer, flat_offset([index[axis] for axis in order], [shape[axis] for axis in order]))

    return Tensor(buffer.dtype, shape, element, Weight(streams=frozenset([buffer])), buffer)


def new_tensor(dtype: DType, shape: Extents) -> Tensor:
    return in_buffer(Buffer(dtype, product(shape)), shape)


def uniform(value: Value, shape: Extents) -> Tensor:
    return Tensor(value.dtype, shape, lambda index: value)
