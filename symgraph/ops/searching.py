"""Ops that find positions: of non-zeros, in sorted order, of distinct values. They run on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symgraph.graph import Apply, Length, Primitive, Shape, TensorType, Variable, describe, reads
from symgraph.graph.op import then_indices
from symgraph.graph.reads import Access, Read


class _Positions(Primitive):
    """An op whose outputs are int64 positions, which have no gradient and cannot carry a NaN."""

    image = (0.0, math.inf)

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        return [None] * len(inputs)

    def _vectors(self, inputs: Sequence[Variable], count: int) -> Apply:
        return Apply(self, inputs, [TensorType("int64", (False,))() for _ in range(count)])

    def reads(self, node: Apply) -> Sequence[Read]:
        return then_indices(node, Read(Access.LANE))


@dataclass(frozen=True)
class Nonzero(_Positions):
    """One vector per axis, of the coordinates of the non-zeros.

    Inputs: the tensor, then, if it is a mask, the lengths of the axes that it selects from.
    """

    def make_node(self, x: Variable, *lengths: Variable) -> Apply:
        if x.ndim == 0:
            raise ValueError(f"nonzero needs at least one axis, but {describe(x)} is a scalar.")
        return self._vectors([x, *lengths], x.ndim)

    def evaluate(self, node: Apply, *values: np.ndarray) -> list[np.ndarray]:
        x, expected = values[0], tuple(int(length) for length in values[1:])
        if expected and x.shape != expected:
            raise IndexError(f"A mask of shape {x.shape} cannot select from axes of shape {expected}.")
        return [np.ascontiguousarray(coordinates) for coordinates in np.nonzero(x)]

    def __str__(self) -> str:
        return "nonzero"


@dataclass(frozen=True)
class ArgSort(_Positions):
    """The order that sorts an axis. Equal elements keep their order, and NaN comes last."""

    axis: int

    def make_node(self, x: Variable) -> Apply:
        return self._node([x], "int64", x.broadcastable)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [shapes[0]]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        return np.argsort(values[0], self.axis, kind="stable")

    def reads(self, node: Apply) -> Sequence[Read]:
        return [reads.lanes(node.inputs[0], [self.axis], keepdims=True)]

    def with_leading_axis(self) -> Primitive:
        return ArgSort(self.axis + 1)

    def __str__(self) -> str:
        return f"argsort{{{self.axis}}}"


@dataclass(frozen=True)
class SearchSorted(_Positions):
    """Inputs: a sorted vector, and values to place in it, on the "left" or "right" of their equals."""

    side: str

    def make_node(self, ordered: Variable, wanted: Variable) -> Apply:
        return self._node([ordered, wanted], "int64", wanted.broadcastable)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [shapes[1]]

    def evaluate(self, node: Apply, *values: np.ndarray) -> Any:
        return np.searchsorted(values[0], values[1], "left" if self.side == "left" else "right")

    def reads(self, node: Apply) -> Sequence[Read]:
        return [Read(Access.LANE), reads.elementwise(node.inputs[1])]

    def batch(self, node: Apply, inputs: Sequence[Variable], size: Variable) -> Sequence[Variable] | None:
        return [self(*inputs)] if inputs[0].ndim == 1 else None

    def __str__(self) -> str:
        return "searchsorted"


@dataclass(frozen=True)
class Distinct(_Positions):
    """For the sorted distinct values along the first axis: first occurrences, each element's value, and counts."""

    def make_node(self, x: Variable) -> Apply:
        return self._vectors([x], 3)

    def evaluate(self, node: Apply, *values: np.ndarray) -> list[np.ndarray]:
        (x,) = values
        found = np.unique(x, return_index=True, return_inverse=True, return_counts=True, axis=0 if x.ndim > 1 else None)
        return [positions.ravel() for positions in found[1:]]

    def __str__(self) -> str:
        return "unique"


@dataclass(frozen=True)
class RepeatedPositions(_Positions):
    """0, 1, ..., n - 1, each as often as a vector of counts says. Inputs: the counts, then n."""

    def make_node(self, counts: Variable, n: Variable) -> Apply:
        return self._vectors([counts, n], 1)

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        counts, n = values
        if len(counts) not in (1, n) or (counts < 0).any():
            raise ValueError(f"repeat needs a count, not negative, for each of {n} elements, but got {counts}.")
        return np.repeat(np.arange(int(n)), counts.astype("int64"))

    def reads(self, node: Apply) -> Sequence[Read]:
        return then_indices(node)

    def __str__(self) -> str:
        return "repeat"
