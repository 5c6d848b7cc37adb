"""Sliding windows and their transpose. Convolution is a product with windows, and pooling is a reduction of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symgraph.graph import Apply, Length, Primitive, Shape, Variable
from symgraph.graph.interval import Intervals, Outcome
from symgraph.graph.op import Values, then_indices
from symgraph.graph.reads import Access, Axis, Index, Key, Read
from symgraph.ops.constants import scalar_value
from symgraph.ops.lengths import positive_part
from symgraph.ops.views import Movement, check_lengths, lengths_of, with_pattern


@dataclass(frozen=True)
class _Sliding(Primitive):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def rank(self) -> int:
        """How many trailing axes the window slides over."""
        return len(self.strides)

    def size_inputs(self, node: Apply) -> Sequence[int]:
        return range(1, len(node.inputs))

    def reads(self, node: Apply) -> Sequence[Read]:
        leading = min(node.inputs[0].ndim, node.out.ndim) - self.rank
        return then_indices(node, Read(Access.ROUTED, (*range(leading), *[None] * (node.inputs[0].ndim - leading))))

    def length(self, result: Variable, axis: int) -> Axis | Variable | None:
        assert result.owner is not None
        x, *lengths = result.owner.inputs
        position = axis - min(x.ndim, result.ndim) + self.rank
        return lengths[position] if position < len(lengths) else None

    def with_leading_axis(self) -> Primitive:
        return self

    def positions(self, image: Shape, window: Shape) -> Shape:
        if any(extent < 1 for extent in window):
            raise ValueError(f"A window needs at least one element on each axis, but its shape is {tuple(window)}.")
        counts = []
        for length, extent, stride, dilation in zip(image, window, self.strides, self.dilations, strict=True):
            counts.append(positive_part((length - (extent - 1) * dilation - 1) // stride + 1))
        return tuple(counts)

    def _cells(self, window: Shape, positions: Shape) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """For each cell of the window, its key in the windows and in the image."""
        for cell in np.ndindex(*window):
            steps = zip(cell, self.dilations, self.strides, positions, strict=True)
            in_image = [slice(k * dilation, k * dilation + n * stride, stride) for k, dilation, stride, n in steps]
            yield (..., *cell, *[slice(None)] * self.rank), (..., *in_image)


@dataclass(frozen=True)
class Windows(_Sliding, Movement):
    """out[..., k, p] = x[..., p * stride + k * dilation], where k and p stand for `rank` axes each.

    Inputs: the image, then the window's lengths. Only windows that lie wholly inside the image are taken.
    """

    is_rearrangement = False  # a function of the windows is a copy many times the size of the image

    def make_node(self, x: Variable, *window: Variable) -> Apply:
        pattern = [*x.broadcastable[: -self.rank], *(scalar_value(n) == 1 for n in window), *[False] * self.rank]
        return self._node([x, *window], x.dtype, pattern)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [(*shapes[0][: -self.rank], *sizes, *self.positions(shapes[0][-self.rank :], tuple(sizes)))]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        x, window = values[0], [int(length) for length in values[1:]]
        steps = x.strides[-self.rank :]
        strides = [*x.strides[: -self.rank], *np.multiply(steps, self.dilations), *np.multiply(steps, self.strides)]
        (shape,) = self.output_shapes(node, [x.shape], window)
        return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)

    def move_back(self, gradient: Variable, x: Variable, *others: Variable) -> Variable:
        return OverlapAdd(self.strides, self.dilations)(gradient, *lengths_of(x)[-self.rank :])

    def __str__(self) -> str:
        return "windows"


@dataclass(frozen=True)
class OverlapAdd(_Sliding):
    """Adds each element of some windows to its place in an image. Inputs: the windows, then the image's lengths."""

    def make_node(self, windows: Variable, *image: Variable) -> Apply:
        pattern = [*windows.broadcastable[: -2 * self.rank], *[False] * self.rank]
        return self._node([windows, *image], windows.dtype, pattern)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        check_lengths(sizes)
        window, positions = shapes[0][-2 * self.rank : -self.rank], shapes[0][-self.rank :]
        expected = self.positions(tuple(sizes), window)
        if positions != expected:
            raise ValueError(
                f"An image of shape {tuple(sizes)} has {expected} windows of shape {window}, but got {positions}."
            )
        return [(*shapes[0][: -2 * self.rank], *sizes)]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        windows = values[0]
        image = np.zeros((*windows.shape[: -2 * self.rank], *map(int, values[1:])), windows.dtype)
        window, positions = windows.shape[-2 * self.rank : -self.rank], windows.shape[-self.rank :]
        for in_windows, in_image in self._cells(window, positions):
            image[in_image] += windows[in_windows]
        return image

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        window = lengths_of(inputs[0])[-2 * self.rank : -self.rank]
        gradient = Windows(self.strides, self.dilations)(grads[0], *window)
        return [with_pattern(gradient, inputs[0].broadcastable), *[None] * self.rank]

    has_finite_slope, combiner = True, "sum"

    def sources(self, node: Apply, at: Index, run: Values) -> list[tuple[int, Key]]:
        shape, rank = run.shape(node.inputs[0]), self.rank
        found: list[tuple[int, Key]] = []
        for cell in np.ndindex(*shape[-2 * rank : -rank]):
            steps = zip(at[-rank:], cell, self.dilations, self.strides, strict=True)
            places = [divmod(i - k * dilation, stride) for i, k, dilation, stride in steps]
            if all(rest == 0 and 0 <= p < n for (p, rest), n in zip(places, shape[-rank:], strict=True)):
                found.append((0, (*at[:-rank], *cell, *(p for p, _ in places))))
        return found

    def bounds(self, node: Apply, known: Intervals) -> Outcome:
        (x, *_), rank = node.inputs, self.rank
        return known.summed(known.of(x), known.count(x, range(x.ndim - 2 * rank, x.ndim - rank)))

    def __str__(self) -> str:
        return "overlap_add"
