"""Keeping a gradient exactly zero on a branch that was not selected.

Beside a gradient travels a mask: a bool variable that broadcasts against it, and is false only where the gradient is
zero because of a selection downstream. Wherever that zero could meet an infinite factor, the mask is applied again.
A mask that is never applied is dead code, so a relu after a product and a bias costs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symgraph.control.transient import Marker
from symgraph.gradient.step import call_l_op
from symgraph.graph import Apply, Constant, Variable
from symgraph.ops.assembly import Concatenate
from symgraph.ops.constants import constant
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.gathering import Put
from symgraph.ops.normalizers import Normalizer
from symgraph.ops.reduction import Cumulative, Recurrence, Reduce, reduce, restore_axes, sum_to
from symgraph.ops.scalar import arithmetic
from symgraph.ops.scalar.casts import CASTS, cast
from symgraph.ops.scalar.logic import and_, neq, only_where
from symgraph.ops.slicing import SetSlice
from symgraph.ops.views import DimShuffle, Movement, broadcast_like, dimshuffle, pad_left
from symgraph.ops.windows import OverlapAdd

Mask = Variable | None  # None where nothing is known


class Masked(NamedTuple):
    gradient: Variable
    mask: Mask = None


def full_mask(part: Masked | None, model: Variable) -> Variable:
    """The mask in the shape and pattern of `model`, as a loop or a branch has to pass it. No gradient selects none."""
    mask = None if part is None else part.mask
    return broadcast_like(constant(part is not None, dtype="bool") if mask is None else mask, model)


_LINEAR = frozenset([arithmetic.identity, arithmetic.add, arithmetic.sub, arithmetic.neg, *CASTS.values()])


def through_elemwise(node: Apply, position: int, part: Variable, mask: Mask) -> Masked:
    """An operand's gradient and mask, given `part`, its gradient in the output's shape, and the output's mask."""
    op = node.op
    assert isinstance(op, Elemwise)
    if op.scalar.selects is not None:
        chosen = op.scalar.selects(*node.inputs)[position]
        if chosen is not None:
            mask = chosen if mask is None else and_(mask, chosen)
    elif mask is not None and not _has_finite_slope(node, position):
        part = only_where(mask, part)
    operand = node.inputs[position]
    return Masked(sum_to(part, operand), None if mask is None else _any_to(mask, operand))


def _has_finite_slope(node: Apply, position: int) -> bool:
    if node.op == arithmetic.mul or (node.op == arithmetic.true_div and position == 0):
        other = node.inputs[1 - position]
        return isinstance(other, Constant) and bool(np.isfinite(other.data).all() and other.data.all())
    return node.op in _LINEAR


def _any_to(mask: Variable, operand: Variable) -> Variable:
    """Whether any of the elements that `operand` is broadcast to is selected."""
    if mask.ndim == 0:
        return mask
    axes = [axis for axis in range(mask.ndim) if operand.ndim == 0 or operand.broadcastable[axis]]
    return _any(mask, axes) if operand.ndim else dimshuffle(_any(mask, axes), [])


def _any(mask: Variable, axes: Sequence[int]) -> Variable:
    axes = [axis for axis in axes if not mask.broadcastable[axis]]
    # A sum, because the maximum over an empty axis is an error.
    return neq(reduce("sum", cast(mask, "float32"), axes, keepdims=True), 0) if axes else mask


def through_tensor_op(node: Apply, parts: Sequence[Variable | None], mask: Mask) -> list[tuple[Variable | None, Mask]]:
    """The inputs' gradients and masks, for an op that is not elementwise."""
    op = node.op
    if mask is None or len(node.outputs) > 1:
        return [(part, None) for part in parts]
    mask = pad_left(mask, node.out.ndim)
    if isinstance(op, Marker):
        return [(part, mask if len(node.inputs) == 1 else None) for part in parts]
    if isinstance(op, DimShuffle):
        order = [op.order.index(axis) if axis in op.order else "x" for axis in range(node.inputs[0].ndim)]
        return [(parts[0], dimshuffle(mask, order))]
    if isinstance(op, Reduce) and op.kind != "prod":
        return [(parts[0], restore_axes(mask, op.axes))]
    if isinstance(op, Reduce | Normalizer | Recurrence) or (isinstance(op, Cumulative) and op.kind == "prod"):
        # Each result depends on a whole lane of the input, so only lanes with no selected result are masked.
        axes = (op.axis,) if isinstance(op, Cumulative | Recurrence) else op.axes
        lanes = restore_axes(mask, axes) if mask.ndim < node.inputs[0].ndim else _any(mask, axes)
        return [(None if part is None else only_where(lanes, part), lanes) for part in parts]
    if isinstance(op, Movement | SetSlice | Put | Concatenate | OverlapAdd | Cumulative):
        # These add up elements of the gradient with weight one, so the same op counts the selected ones.
        counts = call_l_op(node, node.outputs, [broadcast_like(cast(mask, "float32"), node.out)])
        return [(part, None if count is None else neq(count, 0)) for part, count in zip(parts, counts, strict=True)]
    return [(part, None) for part in parts]
