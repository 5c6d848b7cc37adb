"""Axes along which an op works independently, so that part of its result needs only the same part of its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from symgraph.analysis.shapes import Axis, Lengths
from symgraph.control.transient import Marker
from symgraph.graph import Apply, Variable
from symgraph.ops.assembly import Concatenate
from symgraph.ops.constants import scalar_value
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.gathering import Take
from symgraph.ops.normalizers import LogSumExp, Normalizer
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import ArgReduce, Cumulative, Reduce
from symgraph.ops.slicing import INDEX, WHOLE, Slice
from symgraph.ops.views import DimShuffle, Rebroadcast, Reshape, length_of, lengths_of, reshape, with_pattern
from symgraph.ops.windows import Windows
from symgraph.rewrites.simplify.matching import made_by
from symgraph.tensor.lengths import product_of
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
    stretched = [axis for axis, is_unit in enumerate(node.out.broadcastable) if not is_unit]
    axes = {axis: found for axis in stretched if (found := _operand_axes(node, axis)) is not None}
    return Lanes(node.inputs, axes, lambda operands: node.rebuilt(operands).out)


def _operand_axes(node: Apply, axis: int) -> OperandAxes | None:
    op, ndim = node.op, node.out.ndim
    if isinstance(op, Elemwise) or (isinstance(op, MatMul) and axis < ndim - 2):
        return [axis if x.ndim and not x.broadcastable[axis] else None for x in node.inputs]
    if isinstance(op, MatMul):
        return [axis, None] if axis == ndim - 2 else [None, axis]
    if isinstance(op, Concatenate):
        return None if axis == op.axis else [axis] * len(node.inputs)
    first = _first_operand_axis(node, axis)
    if first is None or node.inputs[0].broadcastable[first]:
        return None
    return [first, *[None] * (len(node.inputs) - 1)]


def _first_operand_axis(node: Apply, axis: int) -> int | None:
    op = node.op
    if isinstance(op, Reduce | LogSumExp | ArgReduce):
        removed = (op.axis,) if isinstance(op, ArgReduce) else op.axes
        return [kept for kept in range(node.inputs[0].ndim) if kept not in removed][axis]
    if isinstance(op, Normalizer | Cumulative):
        return None if axis in ((op.axis,) if isinstance(op, Cumulative) else op.axes) else axis
    if isinstance(op, Rebroadcast) or (isinstance(op, Marker) and len(node.inputs) == 1):
        return axis
    if isinstance(op, DimShuffle):
        return int(op.order[axis])
    if isinstance(op, Slice):
        source = [position for position, entry in enumerate(op.entries) if entry is not INDEX][axis]
        return source if op.entries[source] == WHOLE else None
    if isinstance(op, Take):
        rank = node.inputs[1].ndim
        return axis - rank + len(node.inputs) - 1 if axis >= rank else None
    if isinstance(op, Windows):
        return axis if axis < node.inputs[0].ndim - op.rank else None
    return None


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
        x, rest = operands[0], list(operands[1 + count :])
        # With no rows, a reshape could not work out a length of -1 for itself.
        known = [length for length in rest if scalar_value(length) != -1]
        if len(known) < len(rest):
            missing = product_of(lengths_of(x)[count:]) // product_of(known)
            rest = [missing if scalar_value(length) == -1 else length for length in rest]
        return with_pattern(reshape(x, [*(length_of(x, axis) for axis in range(count)), *rest]), node.out.broadcastable)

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
