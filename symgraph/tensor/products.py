"""Products of vectors, matrices and tensors, all computed as (batches of) matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from symgraph.graph import Variable, describe
from symgraph.graph.compound import Compound
from symgraph.ops import products
from symgraph.ops.constants import as_variable
from symgraph.ops.views import MISMATCH, dimshuffle, length_of, lengths_of, normalize_axis, reshape, with_pattern
from symgraph.tensor.elemwise import and_, eq, switch
from symgraph.tensor.lengths import product_of
from symgraph.tensor.shapes import flatten, shape_padleft, shape_padright, squeeze, unbroadcast

__all__ = ["batched_dot", "batched_tensordot", "dot", "matmul", "outer", "tensordot"]


def merged(x: Variable, groups: Sequence[Sequence[Any]]) -> Variable:
    """`x` with one axis for each group of its axes."""
    ordered = dimshuffle(x, [axis for group in groups for axis in group or ["x"]])
    if all(len(group) <= 1 for group in groups):
        return ordered
    return reshape(ordered, [product_of(length_of(x, axis) for axis in group) for group in groups])


def with_checked_rows(right: Variable, first: Sequence[Variable], second: Sequence[Variable]) -> Variable:
    """A right factor whose rows are merged axes, in a call that fails unless both factors had the same lengths there.

    Axes of 2 by 3 would otherwise pass for 3 by 2.
    """
    rows = switch(and_(*map(eq, first, second)), product_of(first), MISMATCH)
    *leading, _, last = lengths_of(right)
    return with_pattern(reshape(right, [*leading, rows, last]), right.broadcastable)


def _contract(a: Variable, b: Variable, a_summed: Sequence[int], b_summed: Sequence[int], batched: bool) -> Variable:
    batch = [0] if batched else []
    a_free = [axis for axis in range(len(batch), a.ndim) if axis not in a_summed]
    b_free = [axis for axis in range(len(batch), b.ndim) if axis not in b_summed]
    lead = [batch] if batched else []
    left, right = merged(a, [*lead, a_free, a_summed]), merged(b, [*lead, b_summed, b_free])
    if len(a_summed) > 1:
        right = with_checked_rows(right, [length_of(a, k) for k in a_summed], [length_of(b, k) for k in b_summed])
    product = products.matmul(left, right)
    if len(a_free) <= 1 and len(b_free) <= 1:
        rows, columns = len(batch), len(batch) + 1
        return dimshuffle(product, [*batch, *[rows] * len(a_free), *[columns] * len(b_free)])
    sources = [(product, axis) for axis in batch] + [(a, axis) for axis in a_free] + [(b, axis) for axis in b_free]
    result = reshape(product, [length_of(x, axis) for x, axis in sources])
    return with_pattern(result, [x.broadcastable[axis] for x, axis in sources])


def dot(a: Any, b: Any) -> Variable:
    """As in NumPy: a sum over the last axis of `a` and the last but one, or only, axis of `b`.

    Parameters
    ----------
    a, b
        The two factors.

    Examples
    --------
    >>> T.dot([[1, 2], [3, 4]], [1, 1]).eval()
    array([3, 7])
    """
    for operand in (a, b):
        if isinstance(operand, Compound):
            return operand.product(a, b)
    a, b = as_variable(a), as_variable(b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return _contract(a, b, [a.ndim - 1], [max(b.ndim - 2, 0)], batched=False)


def matmul(a: Any, b: Any) -> Variable:
    """`a @ b`: products of the last two axes, with leading axes broadcast by their types.

    Parameters
    ----------
    a, b
        The two factors.
    """
    if isinstance(a, Compound) or isinstance(b, Compound):
        return dot(a, b)
    a, b = as_variable(a), as_variable(b)
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError("A scalar has no matrix product. Use * instead.")
    if b.ndim <= 2:
        return dot(a, b)
    return squeeze(products.matmul(shape_padleft(a), b), -2) if a.ndim == 1 else products.matmul(a, b)


def outer(x: Any, y: Any) -> Variable:
    """The product of each element of `x` with each of `y`, as a matrix.

    Parameters
    ----------
    x, y
        The two factors.
    """
    return shape_padright(flatten(x)) * shape_padleft(flatten(y))


def _summed_axes(a: Variable, b: Variable, axes: Any, first: int) -> tuple[list[int], list[int]]:
    if not np.iterable(axes):
        if not 0 <= axes <= min(a.ndim, b.ndim) - first:
            raise ValueError(f"Cannot sum over {axes} axes of tensors with {a.ndim} and {b.ndim} dimensions.")
        return list(range(a.ndim - axes, a.ndim)), list(range(first, first + axes))
    if len(list(axes)) != 2:
        raise ValueError(f"`axes` must be a number, or one list of axes for each tensor, not {axes!r}.")
    chosen = []
    for x, given in zip((a, b), axes, strict=True):
        own = [normalize_axis(axis, x.ndim) for axis in (given if np.iterable(given) else [given])]
        if len(set(own)) != len(own) or any(axis < first for axis in own):
            raise ValueError(f"Cannot sum over axes {given} of {describe(x)}: one is repeated, or is the batch axis.")
        chosen.append(own)
    if len(chosen[0]) != len(chosen[1]):
        raise ValueError(f"Both tensors must be summed over as many axes, but got {axes!r}.")
    return chosen[0], chosen[1]


def tensordot(a: Any, b: Any, axes: Any = 2) -> Variable:
    """As in NumPy: a sum over the last and first `axes` axes, or over a pair of lists of axes.

    Parameters
    ----------
    a, b
        The two factors.
    axes
        How many axes to sum over, or a list of axes for each factor.
    """
    a, b = as_variable(a), as_variable(b)
    return _contract(a, b, *_summed_axes(a, b, axes, 0), batched=False)


def _batches(a: Any, b: Any) -> tuple[Variable, Variable]:
    a, b = as_variable(a), as_variable(b)
    if a.ndim == 0 or b.ndim == 0:
        raise TypeError("A batched product needs tensors whose first axis is the batch, but got a scalar.")
    # A batch of one does not stretch to match another.
    return (a, b) if a.broadcastable[0] and b.broadcastable[0] else (unbroadcast(a, 0), unbroadcast(b, 0))


def batched_tensordot(x: Any, y: Any, axes: Any = 2) -> Variable:
    """`tensordot` of x[i] and y[i] for each i. Listed axes count the batch axis.

    Parameters
    ----------
    x, y
        The two factors.
    axes
        How many axes to sum over, or a list of axes for each factor.
    """
    x, y = _batches(x, y)
    return _contract(x, y, *_summed_axes(x, y, axes, 1), batched=True)


def batched_dot(a: Any, b: Any) -> Variable:
    """`dot` of a[i] and b[i] for each i.

    Parameters
    ----------
    a, b
        The two factors.
    """
    a, b = _batches(a, b)
    if a.ndim == 1 or b.ndim == 1:
        ndim = max(a.ndim, b.ndim)
        return shape_padright(a, ndim - a.ndim) * shape_padright(b, ndim - b.ndim)
    return _contract(a, b, [a.ndim - 1], [max(b.ndim - 2, 1)], batched=True)
