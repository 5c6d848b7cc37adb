"""Keeping a gradient exactly zero on a branch that was not selected.

Beside a gradient travels a mask: a bool variable that broadcasts against it, and is false only where the gradient is
zero because of a selection downstream. Wherever that zero could meet an infinite factor, the mask is applied again.
A mask that is never applied is dead code, so a relu after a product and a bias costs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symgraph.gradient.step import call_l_op
from symgraph.graph import Apply, Constant, Variable, substitute
from symgraph.graph.reads import Access, Read
from symgraph.ops.composites import expansion_graph, is_composite
from symgraph.ops.constants import constant
from symgraph.ops.reduction import Cumulative, reduce, sum_to
from symgraph.ops.scalar import arithmetic
from symgraph.ops.scalar.casts import CASTS, cast
from symgraph.ops.scalar.logic import and_, neq, only_where, or_
from symgraph.ops.slicing import flip
from symgraph.ops.views import broadcast_like, dimshuffle, pad_left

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
    scalar = node.primitive.scalar
    if scalar is not None and scalar.selects is not None:
        chosen = scalar.selects(*node.inputs)[position]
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
    if mask is None or len(node.outputs) > 1:
        return [(part, None) for part in parts]
    pairs = list(zip(parts, _input_masks(node, pad_left(mask, node.out.ndim)), strict=True))
    if node.primitive.has_finite_slope:
        return pairs
    return [(part if part is None or own is None else only_where(own, part), own) for part, own in pairs]


def _input_masks(node: Apply, mask: Variable) -> Sequence[Mask]:
    """For each input, the elements that some selected element of the result reads."""
    if is_composite(node):
        return _through_expansion(node, mask)
    accesses = {read.access for read in node.reads}
    # Past a product a mask is seldom false, and it would cost a pass over every layer's activations.
    if Access.UNKNOWN in accesses or Access.FACTOR in accesses:
        return [None] * len(node.inputs)
    if Access.ROUTED in accesses:
        # The gradient adds up elements with weight one, so the same gradient counts the selected ones.
        counts = call_l_op(node, node.outputs, [broadcast_like(cast(mask, "float32"), node.out)])
        return [None if count is None else neq(count, 0) for count in counts]
    return [
        _along_lanes(mask, x, read) if read.is_data else None for x, read in zip(node.inputs, node.reads, strict=True)
    ]


def _along_lanes(mask: Variable, x: Variable, read: Read) -> Variable:
    kept = {own: axis for own, axis in read.parallel().items() if not x.broadcastable[own]}
    for own in read.across if read.access is Access.PREFIX else ():
        axis = kept[own] = read.axes[own] or 0
        mask = neq(flip(Cumulative("sum", axis)(flip(cast(mask, "float32"), axis)), axis), 0)
    mask = _any(mask, [axis for axis in range(mask.ndim) if axis not in kept.values()])
    return dimshuffle(mask, [kept.get(own, "x") for own in range(x.ndim)])


def _through_expansion(node: Apply, mask: Variable) -> Sequence[Mask]:
    """The masks for an op that has a gradient of its own, but leaves the rest to its expansion."""
    expansion = expansion_graph(node)
    inputs, (result,) = expansion.inputs, expansion.outputs
    found: dict[Variable, Mask] = {result: mask}
    for inner in reversed(expansion.nodes):
        own = found.get(inner.out) if len(inner.outputs) == 1 else None
        if found.keys().isdisjoint(inner.outputs):
            continue
        masks = [None] * len(inner.inputs) if own is None else _input_masks(inner, pad_left(own, inner.out.ndim))
        for x, read, more in zip(inner.inputs, inner.reads, masks, strict=True):
            if read.is_data:
                earlier = found.get(x, more)
                found[x] = None if more is None or earlier is None else more if earlier is more else or_(earlier, more)
    actual = dict(zip(inputs, node.inputs, strict=True))
    return [None if (own := found.get(x)) is None else substitute([own], actual)[0] for x in inputs]
