"""The length of an axis in terms of a node's inputs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from symgraph.graph import Apply, Constant, Variable
from symgraph.ops.assembly import Concatenate
from symgraph.ops.constants import constant, scalar_value
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.gathering import Put, Take
from symgraph.ops.normalizers import LogSumExp, Normalizer
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import ArgReduce, Cumulative, Recurrence, Reduce
from symgraph.ops.scalar.arithmetic import add, int_div, mul
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.logic import maximum, minimum
from symgraph.ops.scan import Scan
from symgraph.ops.slicing import SetSlice, Slice
from symgraph.ops.views import Alloc, Dim, DimShuffle, Iota, Rebroadcast, Reshape, ShapeOf, length_of, lengths_of
from symgraph.ops.windows import OverlapAdd, Windows

_MAX_DEPTH = 16


class Axis(NamedTuple):
    """Stands for the length of one axis of a variable."""

    variable: Variable
    axis: int


def equal_lengths(variable: Variable, axis: int) -> list[Axis | Variable]:
    """Axes of the owner's inputs, and integer scalars, that equal this length unless the owner raises an error."""
    node = variable.owner
    if variable.broadcastable[axis] or isinstance(variable, Constant):
        return [length_of(variable, axis)]
    if node is None:
        return []
    op, x = node.op, node.inputs[0] if node.inputs else variable
    if isinstance(op, Elemwise) or (isinstance(op, MatMul) and axis < variable.ndim - 2):
        return [Axis(v, axis) for v in node.inputs if v.ndim and not v.broadcastable[axis]]
    if isinstance(op, MatMul):
        return [Axis(node.inputs[axis - variable.ndim], axis)]
    if isinstance(op, Reduce | LogSumExp | ArgReduce):
        removed = (op.axis,) if isinstance(op, ArgReduce) else op.axes
        return [Axis(x, [kept for kept in range(x.ndim) if kept not in removed][axis])]
    if isinstance(op, Rebroadcast | Cumulative | Recurrence | SetSlice | Put | Normalizer):
        return [Axis(x, axis)]
    if isinstance(op, DimShuffle):
        return [Axis(x, int(op.order[axis]))]
    if isinstance(op, Alloc):
        return [node.inputs[1 + axis]]
    if isinstance(op, Iota):
        return [x if is_non_negative(x) else maximum(x, _size(0))]
    if isinstance(op, ShapeOf):
        return [_size(x.ndim)]
    if isinstance(op, Concatenate):
        if axis == op.axis:
            return [add(*(length_of(part, axis) for part in node.inputs))]
        return [Axis(part, axis) for part in node.inputs]
    if isinstance(op, Reshape):
        return _reshaped(x, node.inputs[1:], axis)
    if isinstance(op, Slice):
        return _sliced(op, node, axis)
    if isinstance(op, Take):
        return _taken(x, node.inputs[1:], axis)
    if isinstance(op, Windows | OverlapAdd):
        leading = min(x.ndim, variable.ndim) - op.rank
        return [Axis(x, axis)] if axis < leading else list(node.inputs[1 + axis - leading :][:1])
    if isinstance(op, Scan):
        if variable.index < op.n_states:
            return [Axis(node.inputs[1 + op.n_sequences + variable.index], axis)]
        return [x] if axis == 0 and not op.until else []
    return []


def as_scalar(length: Axis | Variable) -> Variable:
    return length_of(*length) if isinstance(length, Axis) else cast(length, "int64")


def is_non_negative(size: Variable, depth: int = 8) -> bool:
    """Whether the form of an integer scalar shows that it is a length, and so not the -1 of a reshape."""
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


def _size(value: int) -> Variable:
    return constant(value, dtype="int64")


def _reshaped(x: Variable, lengths: list[Variable], axis: int) -> list[Axis | Variable]:
    if is_non_negative(lengths[axis]):
        return [lengths[axis]]
    others = [scalar_value(length) or 0 for position, length in enumerate(lengths) if position != axis]
    if any(length <= 0 for length in others):
        return []
    size = mul(*lengths_of(x)) if x.ndim else _size(1)
    return [size // _size(math.prod(others)) if others else size]


def _sliced(op: Slice, node: Apply, axis: int) -> list[Axis | Variable]:
    x = node.inputs[0]
    source, part = [(i, p) for i, p in enumerate(op.key_from(node.inputs[1:])) if isinstance(p, slice)][axis]
    bounds = [part.start, part.stop, part.step]
    if any(bound is not None and scalar_value(bound) is None for bound in bounds):
        return []
    start, stop, step = (None if bound is None else scalar_value(bound) for bound in bounds)
    if start is None and stop is None and step in (None, 1, -1):
        return [Axis(x, source)]
    if step not in (None, 1) or max(abs(start or 0), abs(stop or 0)) >= 2**62:
        return []
    start, n = start or 0, length_of(x, source)
    if start < 0:
        return [minimum(n, _size(-start))] if stop is None else []
    if stop is not None and stop >= 0:
        n, stop = minimum(n, _size(stop)), 0
    dropped = start - (stop or 0)
    return [maximum(n - _size(dropped), _size(0)) if dropped else n]


def _taken(x: Variable, indices: list[Variable], axis: int) -> list[Axis | Variable]:
    rank = indices[0].ndim
    if axis >= rank:
        return [Axis(x, axis - rank + len(indices))]
    # An index of length 1 stretches whatever its type says, so of several indices none need have this length.
    stretched = index_axes(indices, axis)
    return [*stretched] if len(stretched) == 1 else []


def index_axes(indices: Sequence[Variable], axis: int) -> list[Axis]:
    return [Axis(index, axis) for index in indices if axis < index.ndim and not index.broadcastable[axis]]


class Lengths:
    """Follows lengths back to where they come from, and so tells which are equal if no node raises an error."""

    def __init__(self) -> None:
        self._sources: dict[Axis, Axis | Variable] = {}
        self._keys: dict[Variable, Hashable] = {}
        self._expressions: dict[Hashable, object] = {}

    def source(self, length: Axis, depth: int = _MAX_DEPTH) -> Axis | Variable:
        """The earliest axis or integer scalar that has this length."""
        path = []
        found: Axis | Variable = length
        while isinstance(found, Axis) and found not in self._sources:
            path.append(found)
            self._sources[found] = found
            found = next(iter(equal_lengths(*found) or self._agreeing_indices(found, depth)), found)
        found = self._sources[found] if isinstance(found, Axis) else found
        self._sources.update(dict.fromkeys(path, found))
        return found

    def _agreeing_indices(self, length: Axis, depth: int) -> list[Axis]:
        node = length.variable.owner
        if node is None or not isinstance(node.op, Take) or depth == 0:
            return []
        axes = index_axes(node.inputs[1:], length.axis)
        return axes if len({self.key(axis, depth - 1) for axis in axes}) == 1 else []

    def key(self, length: Axis | Variable, depth: int = _MAX_DEPTH) -> Hashable:
        """Something that is equal for two lengths only if they are. For a constant it is the number."""
        length = self.source(length, depth) if isinstance(length, Axis) else length
        if isinstance(length, Constant):
            return scalar_value(length)
        if isinstance(length, Axis) or length.owner is None or depth == 0:
            return length
        if length not in self._keys:
            op, inputs = length.owner.op, length.owner.inputs
            key: Hashable = length
            if isinstance(op, Dim):
                key = self.key(Axis(inputs[0], op.axis), depth - 1)
            elif isinstance(op, Elemwise):
                operands = tuple((x.dtype, self.key(x, depth - 1)) for x in inputs)
                key = self._expressions.setdefault((op, operands), object())
            self._keys[length] = key
        return self._keys[length]

    def equal(self, first: Axis | Variable, second: Axis | Variable) -> bool:
        return self.key(first) == self.key(second)

    def same_shape(self, first: Variable, second: Variable) -> bool:
        axes = range(first.ndim)
        return first.ndim == second.ndim and all(self.equal(Axis(first, axis), Axis(second, axis)) for axis in axes)
