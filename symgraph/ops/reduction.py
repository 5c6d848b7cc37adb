"""Reductions over axes, and running reductions along one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from symgraph.graph import Apply, Length, Primitive, Shape, Variable, as_dtype, reads
from symgraph.graph.interval import Intervals, Outcome
from symgraph.graph.reads import Access, Axis, Read
from symgraph.ops.constants import like
from symgraph.ops.scalar.arithmetic import add, mul
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.logic import eq, maximum, minimum, only_where
from symgraph.ops.views import broadcast_like, dimshuffle, lengths_of, normalize_axis, reshape, with_pattern

COMBINERS = {"sum": add, "prod": mul, "max": maximum, "min": minimum}


def accumulator_dtype(kind: str, dtype: str) -> str:
    """Sums and products of floats accumulate in float64, and those of integers in 64 bits."""
    return dtype if kind in ("max", "min") else as_dtype(dtype).accumulator


def normwise(result: np.ndarray) -> np.ndarray:
    """The `error_scale` of an op whose rounding errors are relative to its largest result."""
    size = np.abs(result)
    return size + np.where(np.isfinite(size), size, 0).max(initial=0)


def _check_not_empty(name: str, shape: Shape, axes: Sequence[int]) -> None:
    if any(shape[axis] == 0 for axis in axes):
        raise ValueError(f"The {name} of no elements is undefined: an axis of shape {shape} that it reduces is empty.")


@dataclass(frozen=True)
class Reduce(Primitive):
    """Removes `axes`, which are sorted, by a "sum", "prod", "max" or "min". NaN propagates."""

    kind: str
    axes: tuple[int, ...]
    is_cheap = True
    accumulates_in_float64 = True

    def make_node(self, x: Variable) -> Apply:
        dtype = x.dtype if x.dtype.is_float else accumulator_dtype(self.kind, x.dtype)
        return self._node([x], dtype, self.kept(x.broadcastable))

    def kept(self, per_axis: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(item for axis, item in enumerate(per_axis) if axis not in self.axes)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        if self.kind in ("max", "min"):
            _check_not_empty(self.kind, shapes[0], self.axes)
        return [self.kept(shapes[0])]

    def evaluate(self, node: Apply, *values: np.ndarray) -> Any:
        (x,) = values
        if self.kind in ("max", "min"):
            return getattr(x, self.kind)(self.axes)
        dtype = np.promote_types(x.dtype, node.out.dtype.accumulator) if x.dtype.kind == "f" else node.out.dtype
        return getattr(x, self.kind)(self.axes, dtype=dtype)

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        x, gradient = inputs[0], restore_axes(grads[0], self.axes)
        if self.kind == "sum":
            return [broadcast_like(gradient, x)]
        if self.kind == "prod":
            return [gradient * _product_of_others(cast(x, gradient.dtype), self.axes)]
        # Each tie gets the whole gradient.
        return [only_where(eq(x, restore_axes(outputs[0], self.axes)), gradient)]

    @property
    def has_finite_slope(self) -> bool:  # type: ignore[override]
        return self.kind != "prod"

    def reads(self, node: Apply) -> Sequence[Read]:
        return [reads.lanes(node.inputs[0], self.axes)]

    def with_leading_axis(self) -> Primitive:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))

    @property
    def combiner(self) -> str | None:
        return self.kind

    def __str__(self) -> str:
        return f"{self.kind}{{{','.join(map(str, self.axes))}}}"


@dataclass(frozen=True)
class ArgReduce(Primitive):
    """The position of the first "max" or "min" along an axis, or of the first NaN."""

    kind: str
    axis: int
    is_cheap = True

    def make_node(self, x: Variable) -> Apply:
        return self._node([x], "int64", x.broadcastable[: self.axis] + x.broadcastable[self.axis + 1 :])

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        _check_not_empty(f"arg{self.kind}", shapes[0], [self.axis])
        return [shapes[0][: self.axis] + shapes[0][self.axis + 1 :]]

    def evaluate(self, node: Apply, *values: np.ndarray) -> Any:
        return getattr(values[0], f"arg{self.kind}")(self.axis)

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        return [None]

    def reads(self, node: Apply) -> Sequence[Read]:
        return [reads.lanes(node.inputs[0], [self.axis])]

    def with_leading_axis(self) -> Primitive:
        return replace(self, axis=self.axis + 1)

    def bounds(self, node: Apply, known: Intervals) -> Outcome:
        return known.of(Axis(node.inputs[0], self.axis)).positions(), ()

    def __str__(self) -> str:
        return f"arg{self.kind}{{{self.axis}}}"


@dataclass(frozen=True)
class Cumulative(Primitive):
    """The running "sum" or "prod" along an axis, in the input's dtype. A running "max" serves to choose shifts."""

    kind: str
    axis: int
    is_cheap = True

    def make_node(self, x: Variable) -> Apply:
        return self._node([x], x.dtype, x.broadcastable)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [shapes[0]]

    def evaluate(self, node: Apply, *values: np.ndarray) -> Any:
        if self.kind == "max":
            return np.maximum.accumulate(values[0], self.axis)
        return getattr(values[0], f"cum{self.kind}")(self.axis, dtype=values[0].dtype)

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        from symgraph.ops.slicing import flip

        x, axis = inputs[0], self.axis
        if self.kind == "max":
            raise NotImplementedError("A running maximum has no gradient.")
        if self.kind == "sum":
            return [flip(self(flip(grads[0], axis)), axis)]
        # With s[i] = g[i] + x[i + 1] s[i + 1], the gradient is s times the product of the earlier factors.
        later = Recurrence(axis)(shifted_along(flip(x, axis), axis, 0), flip(cast(grads[0], x.dtype), axis))
        return [shifted_along(outputs[0], axis, 1) * flip(later, axis)]

    def error_scale(self, values: Sequence[np.ndarray], result: np.ndarray) -> np.ndarray:
        return np.abs(result) * np.sqrt(values[0].shape[self.axis])

    @property
    def has_finite_slope(self) -> bool:  # type: ignore[override]
        return self.kind == "sum"

    def reads(self, node: Apply) -> Sequence[Read]:
        return [reads.lanes(x, [self.axis], keepdims=True, access=Access.PREFIX) for x in node.inputs]

    def with_leading_axis(self) -> Primitive:
        return replace(self, axis=self.axis + 1)

    @property
    def combiner(self) -> str | None:
        return self.kind

    def __str__(self) -> str:
        return f"cum{self.kind}{{{self.axis}}}"


@dataclass(frozen=True)
class Recurrence(Primitive):
    """s[0] = b[0] and s[i] = a[i] s[i - 1] + b[i] along an axis: a rescaled running sum, and cumprod's gradient."""

    axis: int

    def make_node(self, a: Variable, b: Variable) -> Apply:
        return self._node([a, with_pattern(b, a.broadcastable)], b.dtype, a.broadcastable)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [shapes[1]]

    def evaluate(self, node: Apply, *values: np.ndarray) -> Any:
        result = values[1].copy()
        factors, sums = np.moveaxis(values[0], self.axis, 0), np.moveaxis(result, self.axis, 0)
        for step in range(1, len(sums)):
            sums[step] += factors[step] * sums[step - 1]
        return result

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        from symgraph.ops.slicing import flip

        a, axis = inputs[0], self.axis
        later = flip(self(shifted_along(flip(a, axis), axis, 0), flip(cast(grads[0], a.dtype), axis)), axis)
        return [later * shifted_along(outputs[0], axis, 0), later]

    def reads(self, node: Apply) -> Sequence[Read]:
        return [reads.lanes(x, [self.axis], keepdims=True, access=Access.PREFIX) for x in node.inputs]

    def with_leading_axis(self) -> Primitive:
        return replace(self, axis=self.axis + 1)

    def __str__(self) -> str:
        return f"recurrence{{{self.axis}}}"


def shifted_along(x: Variable, axis: int, first: float) -> Variable:
    """`x` moved one place up along `axis`, with `first` coming in."""
    from symgraph.ops.slicing import along, set_slice, take_slice

    filled = broadcast_like(like(first, x), x)
    return set_slice(filled, along(axis, slice(1, None)), take_slice(x, along(axis, slice(None, -1))))


def _product_of_others(x: Variable, axes: Sequence[int]) -> Variable:
    """For each element, the product of the others that it is reduced with. Right at zeros, to any order."""
    from symgraph.ops.slicing import flip

    order = [axis for axis in range(x.ndim) if axis not in axes] + list(axes)
    moved = dimshuffle(cast(x, "float64"), order)
    last = x.ndim - len(axes)
    lengths = lengths_of(moved)
    rows = reshape(moved, [*lengths[:last], mul(*lengths[last:])])
    running = Cumulative("prod", last)
    before = shifted_along(running(rows), last, 1)
    after = flip(shifted_along(running(flip(rows, last)), last, 1), last)
    others = dimshuffle(reshape(cast(before * after, x.dtype), lengths), [order.index(axis) for axis in range(x.ndim)])
    return with_pattern(others, x.broadcastable)


def normalize_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """Sorted axes, given None for all, one axis, or several."""
    if axes is None:
        return tuple(range(ndim))
    if isinstance(axes, Variable) or not np.iterable(axes):
        axes = [axes]
    return tuple(sorted({normalize_axis(axis, ndim) for axis in axes}))


def restore_axes(reduced: Variable, axes: Sequence[int]) -> Variable:
    """Put back, as broadcastable, the axes that a reduction removed."""
    kept = iter(range(reduced.ndim))
    return dimshuffle(reduced, ["x" if axis in axes else next(kept) for axis in range(reduced.ndim + len(axes))])


def reduce(kind: str, x: Variable, axes: Iterable[int] | int | None = None, keepdims: bool = False) -> Variable:
    chosen = normalize_axes(axes, x.ndim)
    if not chosen:
        return x if x.dtype.is_float else cast(x, accumulator_dtype(kind, x.dtype))
    result = Reduce(kind, chosen)(x)
    return restore_axes(result, chosen) if keepdims else result


def reduce_to(kind: str, value: Variable, model: Variable) -> Variable:
    """Undo broadcasting: reduce `value` over the axes along which `model`, of rank 0 or the same rank, stretched."""
    if model.ndim == 0:
        return reduce(kind, value)
    axes = [axis for axis in range(model.ndim) if model.broadcastable[axis] and not value.broadcastable[axis]]
    return with_pattern(reduce(kind, value, axes, keepdims=True), model.broadcastable)


def sum_to(gradient: Variable, model: Variable) -> Variable:
    return reduce_to("sum", gradient, model)
