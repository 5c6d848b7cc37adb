"""Doing a node's work for all steps at once, on operands that have a leading axis of steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from symgraph.analysis.shapes import is_non_negative
from symgraph.graph import Apply, Constant, Variable, inheriting
from symgraph.ops.assembly import Concatenate
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.gathering import Take
from symgraph.ops.normalizers import Normalizer
from symgraph.ops.products import MatMul, matmul, transposed
from symgraph.ops.reduction import ArgReduce, Cumulative, Reduce
from symgraph.ops.slicing import WHOLE, Slice
from symgraph.ops.views import (
    Alloc,
    DimShuffle,
    Rebroadcast,
    Reshape,
    alloc,
    dimshuffle,
    iota,
    length_of,
    lengths_of,
    pad_left,
    reshape,
    with_pattern,
)


def is_shared_product(node: Apply, fixed: Mapping[Variable, Variable]) -> bool:
    """Whether the node multiplies by one matrix at every step, so that all steps make one larger product."""
    if not isinstance(node.op, MatMul) or node.out.ndim != 2 or node.inputs[0].broadcastable[1]:
        return False
    return sum(operand in fixed or isinstance(operand, Constant) for operand in node.inputs) == 1


def repeated(value: Variable, steps: Variable) -> Variable:
    """The same value for each step."""
    stack = alloc(pad_left(value, value.ndim + 1), [steps, *lengths_of(value)])
    return with_pattern(stack, (False, *value.broadcastable))


def merge_steps(stack: Variable) -> Variable:
    """A stack of matrices as one tall matrix."""
    steps, rows, columns = lengths_of(stack)
    return reshape(stack, [steps * rows, columns])


def batched(node: Apply, stacks: Mapping[Variable, Variable], fixed: Mapping[Variable, Variable]) -> Variable | None:
    """The stack of the node's results, or None if that has no simple form.

    `stacks` has the stack of each input that changes, and `fixed` the outer value of each that does not.
    """
    if not all(v in stacks or v in fixed or isinstance(v, Constant) for v in node.inputs):
        return None
    changes = [variable in stacks for variable in node.inputs]
    operands = [stacks[v] if v in stacks else fixed.get(v, v) for v in node.inputs]
    with inheriting(node.origin):
        if is_shared_product(node, fixed):
            result: Variable | None = _product(*operands)
        else:
            result = _batched(node, operands, changes)
        if result is None:
            return None
        result = with_pattern(result, (False, *node.out.broadcastable))
    if result.name is None and result not in operands:
        result.name = node.out.name
    return result


def _product(a: Variable, b: Variable) -> Variable:
    if b.ndim == 3:
        return transposed(_product(transposed(b), transposed(a)))
    return reshape(matmul(merge_steps(a), b), [*lengths_of(a)[:2], length_of(b, 1)])


def _batched(node: Apply, operands: Sequence[Variable], changes: Sequence[bool]) -> Variable | None:
    op, ndim = node.op, node.out.ndim + 1
    steps = length_of(operands[changes.index(True)], 0)
    if isinstance(op, Elemwise):
        lined_up = [steps_first(v, ndim) if c else v for v, c in zip(operands, changes, strict=True)]
        # The result's dtype may depend on floatX, which may have changed since the node was made.
        made = op.make_node(*lined_up)
        return Apply(op, made.inputs, [made.out.type.clone(dtype=node.out.dtype)()]).out
    if isinstance(op, Concatenate):
        parts = [v if c else repeated(v, steps) for v, c in zip(operands, changes, strict=True)]
        return Concatenate(op.axis + 1)(*parts)
    if (gathered := _gathered(node, operands, changes)) is not None:
        return gathered
    if any(changes[1:]):
        return None
    x, *others = operands
    if isinstance(op, DimShuffle):
        return dimshuffle(x, [0, *(axis if isinstance(axis, str) else axis + 1 for axis in op.order)])
    if isinstance(op, Rebroadcast):
        return x
    if isinstance(op, Reduce | Normalizer):
        return replace(op, axes=tuple(axis + 1 for axis in op.axes))(x)
    if isinstance(op, ArgReduce | Cumulative):
        return replace(op, axis=op.axis + 1)(x)
    if isinstance(op, Slice):
        return Slice((WHOLE, *op.entries))(x, *others)
    if isinstance(op, Alloc):
        return alloc(steps_first(x, ndim), [steps, *others])
    # With no steps, a length of -1 could not be worked out.
    if isinstance(op, Reshape) and all(map(is_non_negative, others)):
        return reshape(x, [steps, *others])
    return None


def _gathered(node: Apply, operands: Sequence[Variable], changes: Sequence[bool]) -> Variable | None:
    """Indexing of the leading axes, where an index or the tensor changes from step to step, as one gather."""
    op, (x, *indices) = node.op, operands
    if isinstance(op, Slice):
        if not any(changes[1:]) or not op.indexes_rows:
            return None
    elif not isinstance(op, Take):
        return None
    ndim = node.inputs[1].ndim + 1
    if changes[0]:
        indices.insert(0, steps_first(iota(length_of(x, 0)), ndim))
    return Take()(x, *(pad_left(index, ndim) for index in indices))


def steps_first(stack: Variable, ndim: int) -> Variable:
    """A stack of scalars with axes added to broadcast against a stack of rank `ndim`. Others have that rank."""
    return dimshuffle(stack, [*range(stack.ndim), *["x"] * (ndim - stack.ndim)])
