"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symgraph.graph import Apply, Length, Primitive, Shape, Variable, describe, reads, upcast
from symgraph.graph.reads import Access, Read
from symgraph.ops.elemwise import common_length
from symgraph.ops.reduction import sum_to
from symgraph.ops.scalar.casts import cast
from symgraph.ops.views import dimshuffle, length_of, lengths_of, pad_left, reshape


@dataclass(frozen=True)
class MatMul(Primitive):
    """(..., m, k) times (..., k, n), for inputs of one dtype and rank. Leading axes broadcast by their types."""

    combiner = "sum"

    def make_node(self, a: Variable, b: Variable) -> Apply:
        dtype, ndim = upcast(a.dtype, b.dtype), max(a.ndim, b.ndim)
        a, b = pad_left(cast(a, dtype), ndim), pad_left(cast(b, dtype), ndim)
        batch = [first and second for first, second in zip(a.broadcastable[:-2], b.broadcastable[:-2], strict=True)]
        return self._node([a, b], dtype, [*batch, a.broadcastable[-2], b.broadcastable[-1]])

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        a, b = shapes
        if a[-1] != b[-2]:
            raise ValueError(
                f"The inner lengths of a product must be equal, but {describe(node.inputs[0])} has {a[-1]} columns "
                f"and {describe(node.inputs[1])} has {b[-2]} rows."
            )
        batch = [common_length(node.inputs, shapes, axis) for axis in range(len(a) - 2)]
        return [(*batch, a[-2], b[-1])]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        a, b = values
        # BLAS may skip a zero factor, and with it a NaN, in its routines for vectors.
        if 1 in (a.shape[-2], a.shape[-1], b.shape[-1]) and not (np.isfinite(a).all() and np.isfinite(b).all()):
            return np.einsum("...mk,...kn->...mn", a, b)
        return np.matmul(a, b)

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        (a, b), (gradient,) = inputs, grads
        return [sum_to(matmul(gradient, transposed(b)), a), sum_to(matmul(transposed(a), gradient), b)]

    def reads(self, node: Apply) -> Sequence[Read]:
        (a, b), row = (reads.elementwise(x).axes[:-2] for x in node.inputs), node.out.ndim - 2
        return [Read(Access.FACTOR, (*a, row, None)), Read(Access.FACTOR, (*b, None, row + 1))]

    def batch(self, node: Apply, inputs: Sequence[Variable], size: Variable) -> Sequence[Variable] | None:
        a, b = inputs
        # One matrix for all examples makes one large product. A depth of 1 is an outer product, which fuses.
        if min(a.ndim, b.ndim) > 2 or node.inputs[0].broadcastable[-1]:
            return [self(a, b)]
        return [_times_shared(a, b) if b.ndim == 2 else transposed(_times_shared(transposed(b), transposed(a)))]

    def __str__(self) -> str:
        return "dot"


matmul = MatMul()


def transposed(x: Variable) -> Variable:
    """`x` with its last two axes swapped."""
    return dimshuffle(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def merge_rows(stack: Variable) -> Variable:
    """A stack of matrices as one tall matrix."""
    count, rows, columns = lengths_of(stack)
    return reshape(stack, [count * rows, columns])


def _times_shared(stack: Variable, matrix: Variable) -> Variable:
    return reshape(matmul(merge_rows(stack), matrix), [*lengths_of(stack)[:2], length_of(matrix, 1)])
