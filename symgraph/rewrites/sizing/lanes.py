"""Axes along which an op works independently, so that part of its result needs only the same part of its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from symgraph.analysis.shapes import Axis, Lengths
from symgraph.graph import Apply, Variable
from symgraph.ops.products import MatMul
from symgraph.ops.views import (
    Reshape,
    lengths_of,
    reshape,
    with_pattern,
    without_wildcard,
)
from symgraph.rewrites.simplify.matching import made_by
from symgraph.tensor.products import dot

# For each operand, its axis that runs along with one of the result's, or None if it has no such axis.
OperandAxes = Sequence[int | None]


class Lanes(NamedTuple):
    operands: Sequence[Variable]
    axes: dict[int, OperandAxes]  # by the result's axis; those that are missing need the operands whole
    build: Callable[[Sequence[Variable]], Variable]  # the result, on operands that are shorter along those axes


def lanes_of(node: Apply, lengths: Lengths) -> Lanes:
    """The independent axes of a node with one output."""
    if isinstance(node.op, Reshape):
        return _contraction_lanes(node, lengths) or _reshape_lanes(node, lengths)
    op, reads = node.primitive, node.reads
    axes: dict[int, OperandAxes] = {}
    for axis in range(0 if op.has_effects else node.out.ndim):
        own = [read.axes.index(axis) if axis in read.axes else None for read in reads]
        linked = [(x, read, k) for x, read, k in zip(node.inputs, reads, own, strict=True) if k is not None]
        if linked and not node.out.broadcastable[axis]:
            if all(k not in read.across and not x.broadcastable[k] for x, read, k in linked):
                axes[axis] = own
    return Lanes(node.inputs, axes, lambda operands: node.rebuilt(operands).out)


def _common_prefix(x: Variable, y: Variable, lengths: Lengths) -> int:
    """How many leading axes are known to have the same lengths."""
    count = min(x.ndim, y.ndim)
    return next((axis for axis in range(count) if not lengths.equal(Axis(x, axis), Axis(y, axis))), count)


def _leading(x: Variable, result: Variable, count: int) -> list[int]:
    return [axis for axis in range(count) if not (x.broadcastable[axis] or result.broadcastable[axis])]


def _reshape_lanes(node: Apply, lengths: Lengths) -> Lanes:
    """A reshape that keeps the leading axes works on each of their rows alone."""
    count = _common_prefix(node.inputs[0], node.out, lengths)
    others = [None] * (len(node.inputs) - 1)

    def build(operands: Sequence[Variable]) -> Variable:
        x = operands[0]
        rest = without_wildcard(operands[1 + count :], lengths_of(x)[count:])
        return with_pattern(reshape(x, [*lengths_of(x)[:count], *rest]), node.out.broadcastable)

    return Lanes(node.inputs, {axis: [axis, *others] for axis in _leading(node.inputs[0], node.out, count)}, build)


def _contraction_lanes(node: Apply, lengths: Lengths) -> Lanes | None:
    """`dot(tensor, matrix)` merges the tensor's leading axes, multiplies, and splits them again."""
    product = made_by(node.inputs[0], MatMul)
    merging = None if product is None or product.out.ndim != 2 else made_by(product.inputs[0], Reshape)
    if product is None or merging is None:
        return None
    a, b, last = merging.inputs[0], product.inputs[1], node.out.ndim - 1
    if a.ndim != node.out.ndim or last < 1 or _common_prefix(a, node.out, lengths) < last:
        return None
    if not (lengths.equal(Axis(a, last), Axis(merging.out, 1)) and lengths.equal(Axis(b, 1), Axis(node.out, last))):
        return None
    axes: dict[int, OperandAxes] = {axis: [axis, None] for axis in _leading(a, node.out, last)}
    if not (b.broadcastable[1] or node.out.broadcastable[last]):
        axes[last] = [None, 1]
    return Lanes([a, b], axes, lambda operands: with_pattern(dot(*operands), node.out.broadcastable))
