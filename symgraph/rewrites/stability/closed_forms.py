"""Rules for gradients that have just been built. They turn that of a cross-entropy into `softmax - one_hot`."""

from __future__ import annotations

from symgraph.graph import Apply, Variable
from symgraph.ops.constants import like, scalar_value
from symgraph.ops.gathering import Put
from symgraph.ops.reduction import Reduce
from symgraph.ops.scalar.arithmetic import sub
from symgraph.ops.views import alloc, lengths_of
from symgraph.rewrites.engine import Context, rule
from symgraph.rewrites.stability.spelling import MOVES


def _scatter_into_zeros(variable: Variable) -> Apply | None:
    node = variable.owner
    if node is None or node.op != Put("inc") or not node.origin.gradient:
        return None
    start = node.inputs[0]
    while start.owner is not None and isinstance(start.owner.op, MOVES):
        start = start.owner.inputs[0]
    return node if scalar_value(start) == 0 else None


@rule(Reduce, tags=["gradient"])
def sum_of_scatter(node: Apply, context: Context) -> Variable | None:
    """Row sums of the gradient of `x[rows, columns]` are scattered directly, with no pass over the whole of x."""
    scatter = _scatter_into_zeros(node.inputs[0])
    if scatter is None or node.op.kind != "sum":  # type: ignore[attr-defined]
        return None
    zeros, values, *indices = scatter.inputs
    kept = node.op.kept(indices)  # type: ignore[attr-defined]
    # The indices that stay have to select as many elements as all of them did.
    if len(indices) != zeros.ndim or not kept or any(index.broadcastable != values.broadcastable for index in indices):
        return None
    lengths = lengths_of(values)
    fewer = alloc(like(0, zeros), node.op.kept(lengths_of(zeros)))  # type: ignore[attr-defined]
    return Put("inc")(fewer, values, *(alloc(index, lengths) for index in kept))


@rule(sub, tags=["gradient"])
def scatter_into_difference(node: Apply, context: Context) -> Variable | None:
    """`scatter(zeros, g) - p` scatters into `-p`, so that the zeros are never stored."""
    scatter, other = _scatter_into_zeros(node.inputs[0]), node.inputs[1]
    if scatter is None or not scatter.out.type == other.type == node.out.type:
        return None
    return scatter.op(-other, *scatter.inputs[1:])
