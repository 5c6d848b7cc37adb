"""The length of an axis in terms of a node's inputs."""

from __future__ import annotations

from collections.abc import Hashable

from symgraph.graph import Constant, Variable
from symgraph.graph.reads import Axis
from symgraph.ops.constants import scalar_value
from symgraph.ops.scalar.casts import cast
from symgraph.ops.views import length_of

__all__ = ["Axis", "Lengths", "as_scalar", "equal_lengths"]

_MAX_DEPTH = 16


def equal_lengths(variable: Variable, axis: int) -> list[Axis | Variable]:
    """Axes of the owner's inputs, and integer scalars, that equal this length unless the owner raises an error."""
    node = variable.owner
    if variable.broadcastable[axis] or isinstance(variable, Constant):
        return [length_of(variable, axis)]
    if node is None:
        return []
    pairs = zip(node.inputs, node.reads, strict=True)
    linked: list[Axis | Variable] = [Axis(x, read.axes.index(axis)) for x, read in pairs if axis in read.axes]
    declared = None if linked else node.primitive.length(variable, axis)
    return linked if declared is None else [declared]


def as_scalar(length: Axis | Variable) -> Variable:
    return length_of(*length) if isinstance(length, Axis) else cast(length, "int64")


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
        axes = [] if node is None or depth == 0 else list(node.primitive.broadcast_lengths(node, length.axis))
        return axes if len({self.key(axis, depth - 1) for axis in axes}) == 1 else []

    def key(self, length: Axis | Variable, depth: int = _MAX_DEPTH) -> Hashable:
        """Something that is equal for two lengths only if they are. For a constant it is the number."""
        length = self.source(length, depth) if isinstance(length, Axis) else length
        if isinstance(length, Constant):
            return scalar_value(length)
        if isinstance(length, Axis) or length.owner is None or depth == 0:
            return length
        if length not in self._keys:
            op, inputs = length.owner.primitive, length.owner.inputs
            key: Hashable = length
            if measured := op.measured_axis(length.owner):
                key = self.key(measured, depth - 1)
            elif op.scalar:
                operands = tuple((x.dtype, self.key(x, depth - 1)) for x in inputs)
                key = self._expressions.setdefault((op, operands), object())
            self._keys[length] = key
        return self._keys[length]

    def equal(self, first: Axis | Variable, second: Axis | Variable) -> bool:
        return self.key(first) == self.key(second)

    def same_shape(self, first: Variable, second: Variable) -> bool:
        axes = range(first.ndim)
        return first.ndim == second.ndim and all(self.equal(Axis(first, axis), Axis(second, axis)) for axis in axes)
