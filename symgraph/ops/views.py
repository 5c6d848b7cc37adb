"""Ops that see the same elements under another shape, and the ops that read shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symgraph.graph import Apply, Constant, Length, Primitive, Shape, TensorType, Variable, describe, reads
from symgraph.graph.interval import Intervals, Outcome, join_all, point
from symgraph.graph.op import Values, then_indices
from symgraph.graph.reads import Access, Axis, Index, Key, Read
from symgraph.ops.constants import as_size, as_variable, constant, scalar_value
from symgraph.ops.lengths import positive_part, stretches_to

# A length that no reshape accepts. A product gives it to one when the lengths of its factors do not match.
MISMATCH = -2


def normalize_axis(axis: Any, ndim: int) -> int:
    """An axis from 0 to ndim - 1, given one that may be negative or a constant."""
    if isinstance(axis, Variable):
        if scalar_value(axis) is None:
            raise TypeError(
                f"An axis must be known when the graph is built, but {describe(axis)} is symbolic. "
                "To compare two tensors, use T.maximum or T.minimum."
            )
        axis = scalar_value(axis)
    if isinstance(axis, np.ndarray) and axis.ndim == 0:
        axis = axis.item()
    if not isinstance(axis, int | np.integer):
        raise TypeError(f"An axis must be an integer known when the graph is built, not {axis!r}.")
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(f"Axis {axis} is out of range for a tensor with {ndim} dimensions.")
    return int(axis) % ndim


def check_lengths(lengths: Sequence[Length]) -> None:
    if any(length < 0 for length in lengths):
        raise ValueError(f"A shape cannot have negative lengths, but got {tuple(lengths)}.")


class Movement(Primitive):
    """An op whose output holds elements of its first input. Any other inputs say which, or in what shape."""

    moves_data = has_finite_slope = is_view = is_rearrangement = True

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        x, *others = inputs
        return [with_pattern(self.move_back(grads[0], x, *others), x.broadcastable), *[None] * len(others)]

    def move_back(self, gradient: Variable, x: Variable, *others: Variable) -> Variable:
        """Add each element of `gradient` to the place in `x` that its output element came from."""
        raise NotImplementedError

    def reads(self, node: Apply) -> Sequence[Read]:
        return then_indices(node, reads.ROUTED)

    def sources(self, node: Apply, at: Index, run: Values) -> list[tuple[int, Key]]:
        # Moving each element's own coordinates shows where it came from. They are views that take no room.
        shape, others = run.shape(node.inputs[0]), [np.asarray(run.value(v)) for v in node.inputs[1:]]
        lines = (np.broadcast_to(line, shape) for line in np.indices(shape, sparse=True))
        return [(0, tuple(int(self.evaluate(node, line, *others)[at]) for line in lines))]


@dataclass(frozen=True)
class DimShuffle(Movement):
    """Permutes axes, inserts broadcastable ones ("x"), and drops broadcastable ones that `order` leaves out.

    Parameters
    ----------
    order
        For each axis of the result, the input's axis or "x".
    """

    order: tuple[int | str, ...]
    is_relabelling = True

    def make_node(self, x: Variable) -> Apply:
        kept = [axis for axis in self.order if isinstance(axis, int)]
        if len(set(kept)) != len(kept) or not all(0 <= axis < x.ndim for axis in kept):
            raise ValueError(f"{self.order} is not an order for the {x.ndim} axes of {describe(x)}.")
        for axis in range(x.ndim):
            if axis not in kept and not x.broadcastable[axis]:
                raise ValueError(f"Cannot drop axis {axis} of {describe(x)}: it is not broadcastable.")
        return self._node([x], x.dtype, self.arrange(x.broadcastable, True))

    def arrange(self, per_axis: Sequence[Any], inserted: Any) -> tuple[Any, ...]:
        return tuple(per_axis[axis] if isinstance(axis, int) else inserted for axis in self.order)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [self.arrange(shapes[0], 1)]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        (x,) = values
        kept = [axis for axis in self.order if isinstance(axis, int)]
        dropped = [axis for axis in range(x.ndim) if axis not in kept]
        return x.transpose(kept + dropped).reshape(self.arrange(x.shape, 1))

    def move_back(self, gradient: Variable, x: Variable, *others: Variable) -> Variable:
        return dimshuffle(gradient, [self.order.index(axis) if axis in self.order else "x" for axis in range(x.ndim)])

    def reads(self, node: Apply) -> Sequence[Read]:
        sources = range(node.inputs[0].ndim)
        return [Read(Access.ELEMENT, tuple(self.order.index(axis) if axis in self.order else None for axis in sources))]

    def with_leading_axis(self) -> Primitive:
        return DimShuffle((0, *(axis + 1 if isinstance(axis, int) else axis for axis in self.order)))

    def notation(self, node: Apply) -> Sequence[str | Variable] | None:
        (x,) = node.inputs
        if self.order == ("x",) * (len(self.order) - x.ndim) + tuple(range(x.ndim)):
            return [x]
        return [x, ".T"] if self.order == (1, 0) and x.ndim == 2 else None

    def __str__(self) -> str:
        return f"dimshuffle{{{','.join(map(str, self.order))}}}"


@dataclass(frozen=True)
class Rebroadcast(Movement):
    """Changes the broadcast pattern, checking that each axis marked broadcastable has length 1."""

    pattern: tuple[bool, ...]
    is_relabelling = True

    def make_node(self, x: Variable) -> Apply:
        if len(self.pattern) != x.ndim:
            raise ValueError(f"The pattern {self.pattern} does not fit {describe(x)}, which has {x.ndim} axes.")
        return self._node([x], x.dtype, self.pattern)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        for axis, length in enumerate(shapes[0]):
            if self.pattern[axis] and length != 1:
                raise ValueError(f"Axis {axis} was declared broadcastable, so its length must be 1, not {length}.")
        return [tuple(1 if unit else length for unit, length in zip(self.pattern, shapes[0], strict=True))]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        return values[0]

    def move_back(self, gradient: Variable, x: Variable, *others: Variable) -> Variable:
        return gradient

    def reads(self, node: Apply) -> Sequence[Read]:
        return [Read(Access.ELEMENT, tuple(range(len(self.pattern))))]

    def with_leading_axis(self) -> Primitive:
        return Rebroadcast((False, *self.pattern))

    def notation(self, node: Apply) -> Sequence[str | Variable]:
        return node.inputs

    def __str__(self) -> str:
        return "rebroadcast"


@dataclass(frozen=True)
class Reshape(Movement):
    """Inputs: a tensor, then one length per output axis, of which one may be -1."""

    def make_node(self, x: Variable, *lengths: Variable) -> Apply:
        return self._node([x, *lengths], x.dtype, [scalar_value(length) == 1 for length in lengths])

    def size_inputs(self, node: Apply) -> Sequence[int]:
        return range(1, len(node.inputs))

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        size, lengths = math.prod(shapes[0]), list(sizes)
        unknown = [axis for axis, length in enumerate(lengths) if length < 0]
        if len(unknown) == 1 and lengths[unknown[0]] == -1:
            known = math.prod(length for axis, length in enumerate(lengths) if axis != unknown[0])
            if known > 0:
                lengths[unknown[0]] = size // known
        if any(length < 0 for length in lengths) or math.prod(lengths) != size:
            if MISMATCH in sizes and node.origin.call != "reshape":
                raise ValueError("The axes that are summed together must have equal lengths, pair by pair.")
            raise ValueError(f"Cannot reshape {size} elements of shape {shapes[0]} into shape {tuple(sizes)}.")
        return [tuple(lengths)]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        return values[0].reshape([int(length) for length in values[1:]])

    def move_back(self, gradient: Variable, x: Variable, *others: Variable) -> Variable:
        return reshape(gradient, lengths_of(x))

    def sources(self, node: Apply, at: Index, run: Values) -> list[tuple[int, Key]]:
        flat = np.ravel_multi_index(at, run.shape(node.out)) if at else 0
        return [(0, tuple(map(int, np.unravel_index(flat, run.shape(node.inputs[0])))))]

    def length(self, result: Variable, axis: int) -> Axis | Variable | None:
        assert result.owner is not None
        x, *lengths = result.owner.inputs
        if is_non_negative(lengths[axis]):
            return lengths[axis]
        others = [scalar_value(length) or 0 for position, length in enumerate(lengths) if position != axis]
        if any(length <= 0 for length in others):
            return None
        return _product(lengths_of(x)) // as_size(math.prod(others)) if others else _product(lengths_of(x))

    def batch(self, node: Apply, inputs: Sequence[Variable], size: Variable) -> Sequence[Variable] | None:
        x, *lengths = inputs
        if any(length.ndim for length in lengths):
            return None
        return [reshape(x, [size, *without_wildcard(lengths, lengths_of(x)[1:])])]

    def __str__(self) -> str:
        return "reshape"


@dataclass(frozen=True)
class Alloc(Movement):
    """Repeats a value along its broadcastable axes. Inputs: the value, of rank 0 or full rank, then the lengths."""

    stretched_input = 0

    def make_node(self, value: Variable, *lengths: Variable) -> Apply:
        return self._node([value, *lengths], value.dtype, [scalar_value(length) == 1 for length in lengths])

    def size_inputs(self, node: Apply) -> Sequence[int]:
        return range(1, len(node.inputs))

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        check_lengths(sizes)
        if not fits_into(shapes[0], tuple(sizes)):
            raise ValueError(f"Cannot fill shape {tuple(sizes)} with a value of shape {shapes[0]}.")
        return [tuple(sizes)]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values[0], [int(length) for length in values[1:]])

    def move_back(self, gradient: Variable, x: Variable, *others: Variable) -> Variable:
        from symgraph.ops.reduction import sum_to

        return sum_to(gradient, x)

    def length(self, result: Variable, axis: int) -> Axis | Variable | None:
        assert result.owner is not None
        return result.owner.inputs[1 + axis]

    def batch(self, node: Apply, inputs: Sequence[Variable], size: Variable) -> Sequence[Variable] | None:
        value, *lengths = inputs
        return None if any(n.ndim for n in lengths) else [alloc(pad_right(value, 1 + len(lengths)), [size, *lengths])]

    def __str__(self) -> str:
        return "alloc"


def fits_into(shape: Shape, target: Shape) -> bool:
    """Whether a value of `shape`, of rank 0 or full rank, broadcasts to `target` as it would in NumPy."""
    return all(stretches_to(length, wanted) for length, wanted in zip(shape, target, strict=False))


class ShapeReader(Primitive):
    """An op that needs only the shape of its input, which therefore need not be computed."""

    reads_only_shape = is_cheap = True

    def notation(self, node: Apply) -> Sequence[str | Variable]:
        return [node.inputs[0], f".{self}"]

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        return [None]

    def reads(self, node: Apply) -> Sequence[Read]:
        return [reads.NOTHING]


@dataclass(frozen=True)
class Dim(ShapeReader):
    """The length of one axis."""

    axis: int

    def make_node(self, x: Variable) -> Apply:
        return self._node([x], "int64", ())

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [()]

    def evaluate(self, node: Apply, *values: np.ndarray) -> int:
        return int(values[0].shape[self.axis])

    def batch(self, node: Apply, inputs: Sequence[Variable], size: Variable) -> Sequence[Variable] | None:
        return [length_of(inputs[0], self.axis + 1)]

    def measured_axis(self, node: Apply) -> Axis:
        return Axis(node.inputs[0], self.axis)

    def bounds(self, node: Apply, known: Intervals) -> Outcome:
        return known.of(self.measured_axis(node)), ()

    def __str__(self) -> str:
        return f"shape[{self.axis}]"


@dataclass(frozen=True)
class ShapeOf(ShapeReader):
    """The lengths of all axes, as a vector."""

    def make_node(self, x: Variable) -> Apply:
        return self._node([x], "int64", (False,))

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [(len(shapes[0]),)]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        return np.array(values[0].shape, "int64")

    def length(self, result: Variable, axis: int) -> Axis | Variable | None:
        assert result.owner is not None
        return as_size(result.owner.inputs[0].ndim)

    def batch(self, node: Apply, inputs: Sequence[Variable], size: Variable) -> Sequence[Variable] | None:
        from symgraph.ops.slicing import take_slice

        return [take_slice(self(inputs[0]), [slice(1, None)])]

    def bounds(self, node: Apply, known: Intervals) -> Outcome:
        (x,) = node.inputs
        return join_all([known.of(Axis(x, axis)) for axis in range(x.ndim)] or [point(0)]), ()

    def __str__(self) -> str:
        return "shape"


@dataclass(frozen=True)
class Iota(Primitive):
    """The int64 vector 0, 1, ..., n - 1."""

    is_cheap = True

    def make_node(self, n: Variable) -> Apply:
        return self._node([n], "int64", (False,))

    def size_inputs(self, node: Apply) -> Sequence[int]:
        return (0,)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [(positive_part(sizes[0]),)]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        return np.arange(int(values[0]))

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        return [None]

    def reads(self, node: Apply) -> Sequence[Read]:
        return [reads.INDEX]

    def length(self, result: Variable, axis: int) -> Axis | Variable | None:
        from symgraph.ops.scalar.logic import maximum

        assert result.owner is not None
        (n,) = result.owner.inputs
        return n if is_non_negative(n) else maximum(n, as_size(0))

    def bounds(self, node: Apply, known: Intervals) -> Outcome:
        return known.of(node.inputs[0]).positions(), ()

    def __str__(self) -> str:
        return "iota"


def dimshuffle(x: Variable, order: Iterable[Any]) -> Variable:
    axes = tuple(axis if isinstance(axis, str) and axis == "x" else normalize_axis(axis, x.ndim) for axis in order)
    return x if axes == tuple(range(x.ndim)) else DimShuffle(axes)(x)


def pad_left(x: Variable, ndim: int) -> Variable:
    """`x` with broadcastable axes in front, up to rank `ndim`."""
    return dimshuffle(x, ["x"] * (ndim - x.ndim) + list(range(x.ndim)))


def pad_right(x: Variable, ndim: int) -> Variable:
    """`x` with broadcastable axes at the end, up to rank `ndim`."""
    return dimshuffle(x, [*range(x.ndim), *["x"] * (ndim - x.ndim)])


def pad_batched(x: Variable, ndim: int) -> Variable:
    """A batch of tensors with broadcastable axes after the first, up to rank `ndim`."""
    return dimshuffle(x, [0, *["x"] * (ndim - x.ndim), *range(1, x.ndim)])


def repeated(x: Variable, count: Variable) -> Variable:
    """`x` in each row of a new leading axis."""
    return with_pattern(alloc(pad_left(x, x.ndim + 1), [count, *lengths_of(x)]), (False, *x.broadcastable))


def as_batch(x: Variable, original: Variable, size: Variable) -> Variable:
    """`x`, which stands for `original` in `size` examples, with an axis for them even if they all share it."""
    return x if x.ndim > original.ndim else repeated(x, size)


def aligned(x: Variable, ndim: int) -> Variable:
    """`x` with rank 0 or `ndim`, the two ranks that a broadcast operand may have."""
    if x.ndim > ndim:
        raise TypeError(f"{describe(x)} has {x.ndim} dimensions, but at most {ndim} fit here.")
    return x if x.ndim in (0, ndim) else pad_left(x, ndim)


def with_pattern(x: Variable, pattern: Iterable[Any]) -> Variable:
    pattern = tuple(map(bool, pattern))
    return x if pattern == x.broadcastable else Rebroadcast(pattern)(x)


def length_of(x: Variable, axis: int) -> Variable:
    if x.broadcastable[axis]:
        return constant(1, dtype="int64")
    if isinstance(x, Constant):
        return constant(x.data.shape[axis], dtype="int64")
    return Dim(axis % x.ndim)(x)


def lengths_of(x: Variable) -> list[Variable]:
    return [length_of(x, axis) for axis in range(x.ndim)]


def is_non_negative(size: Variable, depth: int = 8) -> bool:
    """Whether the form of an integer scalar shows that it is a length, and so not the -1 of a reshape."""
    from symgraph.ops.scalar.arithmetic import add, int_div, mul
    from symgraph.ops.scalar.logic import maximum, minimum

    value, node = scalar_value(size), size.owner
    if value is not None:
        return bool(value >= 0)
    if node is None or depth == 0 or size.dtype != "int64":
        return False
    if node.op in (add, mul, int_div, minimum):
        return all(is_non_negative(operand, depth - 1) for operand in node.inputs)
    if node.op == maximum:
        return any(is_non_negative(operand, depth - 1) for operand in node.inputs)
    return isinstance(node.op, Dim)


def _product(lengths: Sequence[Variable]) -> Variable:
    from symgraph.ops.scalar.arithmetic import mul

    return mul(*lengths) if lengths else as_size(1)


def without_wildcard(lengths: Sequence[Variable], old: Sequence[Variable]) -> list[Variable]:
    """The lengths of a reshape from the `old` ones, with any -1 worked out. An empty batch could not determine it."""
    from symgraph.ops.scalar.logic import eq, maximum, switch

    def missing(position: int) -> Variable:
        return _product(old) // maximum(_product([*lengths[:position], *lengths[position + 1 :]]), as_size(1))

    return [n if is_non_negative(n) else switch(eq(n, -1), missing(k), n) for k, n in enumerate(lengths)]


def reshape(x: Variable, lengths: Iterable[Any]) -> Variable:
    return Reshape()(x, *map(as_size, lengths))


def alloc(value: Any, lengths: Iterable[Any]) -> Variable:
    sizes = [as_size(length) for length in lengths]
    value = aligned(as_variable(value), len(sizes))
    return Alloc()(value, *sizes) if sizes else value


def broadcast_like(value: Any, model: Variable) -> Variable:
    """`value` repeated to the shape and broadcast pattern of `model`, whose elements are not read."""
    return with_pattern(alloc(value, lengths_of(model)), model.broadcastable)


def zeros_like(model: Variable, dtype: str | None = None) -> Variable:
    return broadcast_like(constant(0, dtype=dtype or model.dtype), model)


def iota(n: Any) -> Variable:
    return Iota()(as_size(n))


def conform(x: Variable, wanted: TensorType) -> Variable:
    """`x`, which has the right shape, with exactly the type `wanted`."""
    from symgraph.ops.scalar.casts import cast

    return with_pattern(pad_left(cast(x, wanted.dtype), wanted.ndim), wanted.broadcastable)
