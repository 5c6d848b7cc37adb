"""The gradient of indexing adds values into zeros. These rules spare the zeros."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from symgraph.analysis.shapes import Axis
from symgraph.graph import Apply, Constant, Variable
from symgraph.ops.assembly import concatenate
from symgraph.ops.constants import like
from symgraph.ops.gathering import Put, Take
from symgraph.ops.reduction import Reduce
from symgraph.ops.scalar.arithmetic import add, mul, neg, sub, true_div
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.logic import eq, only_where, switch
from symgraph.ops.slicing import WHOLE, SetSlice
from symgraph.ops.views import Alloc, DimShuffle, Iota, Rebroadcast, alloc, dimshuffle, iota, length_of
from symgraph.rewrites.engine import Context, rule
from symgraph.rewrites.simplify.matching import lengths, made_by, number

_TAGS = ["scatter"]
# Longer chains are not moved, which keeps the work linear. They grow at their end instead.
_LONGEST_CHAIN = 16


def _is_zeros(x: Variable) -> bool:
    while node := made_by(x, Rebroadcast) or made_by(x, Alloc):
        x = node.inputs[0]
    return isinstance(x, Constant) and not x.data.any()


def _increments(x: Variable, context: Context) -> list[Apply]:
    """The nodes, first to last, if `x` is zeros with some increments that nothing else reads."""
    chain: list[Apply] = []
    while x.owner is not None and isinstance(x.owner.op, Put | SetSlice) and x.owner.op.mode == "inc":
        if context.uses[x] > 1 or len(chain) == _LONGEST_CHAIN:
            return []
        chain.append(x.owner)
        x = x.owner.inputs[0]
    return chain[::-1] if _is_zeros(x) else []


def _scaled_increments(x: Variable, context: Context) -> tuple[list[Apply], Callable[[Variable], Variable]]:
    """Increments into zeros, and a function that does to one of them what `x` does to their sum."""
    steps: list[tuple[Apply, int]] = []
    while (node := x.owner) is not None and node.op in (neg, mul, true_div) and context.uses[x] <= 1 and len(steps) < 4:
        position = int(node.op == mul and node.inputs[0].ndim == 0)
        if node.inputs[position].type != x.type or any(v.ndim for v in node.inputs if v is not node.inputs[position]):
            break
        if node.op != neg and node.inputs[0] is node.inputs[1]:
            break
        steps.append((node, position))
        x = node.inputs[position]
    chain = _increments(x, context)

    # A factor that is not finite would turn the zeros to NaN. The zeros of a gradient are exempt: like an unselected
    # branch, an element that was not indexed gets no gradient at all.
    factors = [number(node.inputs[1 - position]) for node, position in steps if node.op != neg]
    if any(factor is not None and not (math.isfinite(factor) and factor) for factor in factors):
        chain = []
    if None in factors and not all(node.origin.gradient for node in chain):
        chain = []

    def scale(value: Variable) -> Variable:
        for node, position in reversed(steps):
            value = node.op(*node.inputs[:position], value, *node.inputs[position + 1 :])
        return value

    return chain, scale


@rule(add, sub, tags=_TAGS)
def increment_in_place(node: Apply, context: Context) -> Variable | None:
    """`a - c * inc(zeros, v, i)` is `inc(a, -c * v, i)`, whose cost is that of the rows touched.

    Values for one element are then added to it one at a time, and not to each other first.
    """
    first, second = node.inputs
    if node.out.ndim == 0 or not first.type == second.type == node.out.type:
        return None
    for base, sparse in ((first, second), (second, first)) if node.op == add else ((first, second),):
        chain, scale = _scaled_increments(sparse, context)
        if chain and lengths(context).same_shape(base, sparse):
            for link in chain:
                value = scale(link.inputs[1])
                inputs = [base, value if node.op == add else neg(value), *link.inputs[2:]]
                # An index error should still name the line of the index.
                base = link.rebuilt(inputs).out
            return base
    return None


@rule(SetSlice, tags=_TAGS)
def slices_to_concatenation(node: Apply, context: Context) -> Variable | None:
    """The gradients of `z[:, :n]` and `z[:, n:]` tile that of `z`, so they are joined and not added into zeros."""
    chain = [*_increments(node.inputs[0], context), node]
    if len(chain) == 1 or not all(_increments_one_span(link) for link in chain):
        return None
    spans = {}
    for link in chain:
        assert isinstance(link.op, SetSlice)
        ((axis, part),) = [
            (i, p) for i, p in enumerate(link.op.key_from(link.inputs[2:])) if link.op.entries[i] != WHOLE
        ]
        start, stop = (None if bound is None else number(bound) for bound in (part.start, part.stop))
        spans[axis, start or 0] = (stop, link.inputs[1])
    parts: list[Variable] = []
    position: int | None = 0
    while position is not None and (axis, position) in spans:
        stop, value = spans[axis, position]
        if stop is not None and stop <= position:
            return None
        position = stop
        parts.append(value)
    return concatenate(parts, axis) if position is None and len(parts) == len(chain) else None


def _increments_one_span(node: Apply) -> bool:
    """Whether the node is the derivative of a slice of one axis with constant bounds, whose value fills the slice."""
    op = node.op
    if not isinstance(op, SetSlice) or op.mode != "inc" or not node.origin.gradient:
        return False
    cuts = [entry for entry in op.entries if entry != WHOLE]
    if len(cuts) != 1 or cuts[0] is None or cuts[0][2] or node.inputs[1].type != node.out.type:
        return False
    return all(number(bound) is not None for bound in node.inputs[2:])


@rule(Put, tags=_TAGS)
def scatter_to_one_hot(node: Apply, context: Context) -> Variable | None:
    """One element for each row, put at `[arange(n), labels]` of zeros, is a switch that fuses with its readers."""
    zeros, value, *indices = node.inputs
    if zeros.ndim != 2 or [index.ndim for index in indices] != [1, 1] or not _is_zeros(zeros):
        return None
    (rows, labels), equal = indices, lengths(context).equal
    if not made_by(rows, Iota) or not equal(Axis(rows, 0), Axis(labels, 0)):
        return None
    columns = iota(length_of(zeros, 1))
    # Indexing wraps a negative label, and raises the error for one that is out of range.
    labels = Take()(columns, labels)
    if value.ndim and (filling := made_by(value, Alloc)) and equal(Axis(value, 0), Axis(rows, 0)):
        value = filling.inputs[0]
    fits = value.ndim == 0 or equal(Axis(value, 0), Axis(rows, 0))
    if not (fits and equal(Axis(rows, 0), Axis(zeros, 0))):
        # There may be more rows than labels.
        n_rows = [length_of(zeros, 0)]
        labels = Put("set")(alloc(like(-1, labels), n_rows), labels, rows)
        value = Put("set")(alloc(like(0, value), n_rows), value, rows) if value.ndim else value
    is_label = eq(dimshuffle(labels, [0, "x"]), dimshuffle(columns, ["x", 0]))
    return only_where(is_label, dimshuffle(value, [0, "x"]) if value.ndim else value)


@rule(Reduce, tags=_TAGS)
def sum_one_hot(node: Apply, context: Context) -> Variable | None:
    """The sum of a row that is zero but for one element is that element."""
    assert isinstance(node.op, Reduce)
    choice = made_by(node.inputs[0], switch)
    if node.op.kind != "sum" or len(node.op.axes) != 1 or choice is None or number(choice.inputs[2]) != 0:
        return None
    (axis,), (condition, value, _) = node.op.axes, choice.inputs
    comparison = made_by(condition, eq)
    if comparison is None or not _is_constant_along(value, axis):
        return None
    for labels, positions in (comparison.inputs, comparison.inputs[::-1]):
        if _counts_along(positions, axis) and _is_constant_along(labels, axis) and labels.dtype.startswith("int"):
            is_present = (labels >= 0) & (labels < length_of(positions, axis))
            total = only_where(is_present, cast(value, choice.out.dtype))
            return _without_axis(total, node.op.kept(range(condition.ndim)))
    return None


def _is_constant_along(x: Variable, axis: int) -> bool:
    return x.ndim == 0 or x.broadcastable[axis]


def _counts_along(x: Variable, axis: int) -> bool:
    view = made_by(x, DimShuffle)
    return view is not None and made_by(view.inputs[0], Iota) is not None and not x.broadcastable[axis]


def _without_axis(x: Variable, kept: Sequence[int]) -> Variable:
    return dimshuffle(x, kept) if x.ndim else x
