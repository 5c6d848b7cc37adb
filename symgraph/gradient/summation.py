"""Adding up the gradients that a variable gets from its readers."""

from __future__ import annotations

from collections.abc import Sequence

from symgraph.graph import Apply, Variable, upcast
from symgraph.ops.assembly import concatenate
from symgraph.ops.constants import scalar_value
from symgraph.ops.gathering import Put
from symgraph.ops.scalar.arithmetic import add
from symgraph.ops.slicing import WHOLE, SetSlice
from symgraph.ops.views import Alloc, Rebroadcast, with_pattern


def is_zeros(variable: Variable) -> bool:
    while variable.owner is not None and isinstance(variable.owner.op, Alloc | Rebroadcast):
        variable = variable.owner.inputs[0]
    return scalar_value(variable) == 0


def as_scatter(term: Variable) -> Apply | None:
    """The node, if `term` is something added to a part of an array of zeros: the gradient of indexing."""
    node = term.owner
    if node is not None and isinstance(node.op, SetSlice | Put) and node.op.mode == "inc" and is_zeros(node.inputs[0]):
        return node
    return None


def sum_terms(terms: Sequence[Variable]) -> Variable:
    """The sum of variables of one shape. Gradients of indexing go into one array, rather than one each."""
    dtype = upcast(*(term.dtype for term in terms))
    dense, scatters = [], []
    for term in terms:
        node = as_scatter(term)
        if node is not None and term.dtype == dtype:
            scatters.append(node)
        else:
            dense.append(term)
    if len(scatters) > 1 and (joined := _joined(scatters)) is not None:
        return add(*dense, with_pattern(joined, terms[0].broadcastable))
    if not scatters or (dense and upcast(*(term.dtype for term in dense)) != dtype):
        return add(*terms)
    total = add(*dense) if dense else scatters.pop(0).out
    for node in scatters:
        total = node.rebuilt([total, *node.inputs[1:]]).out
    return total


def _joined(scatters: Sequence[Apply]) -> Variable | None:
    """The pieces side by side, if their slices tile one axis whatever its length, as [:n], [n:2n], [2n:] do."""
    pieces = []
    for node in scatters:
        op, (_, value, *numbers) = node.op, node.inputs
        bounds = [scalar_value(number) for number in numbers]
        if not isinstance(op, SetSlice) or value.ndim != node.out.ndim or any(value.broadcastable):
            return None
        axes = [axis for axis, entry in enumerate(op.entries) if entry != WHOLE]
        if len(axes) != 1 or any(bound is None or bound < 0 for bound in bounds):
            return None
        part = op.key_from(bounds)[axes[0]]
        if part.step is not None or (part.stop is not None and part.stop < (part.start or 0)):
            return None
        pieces.append((axes[0], part.start or 0, part.stop, value))
    pieces.sort(key=lambda piece: piece[1])
    axes, starts, stops, values = map(list, zip(*pieces, strict=True))
    if len(set(axes)) > 1 or [0, *stops] != [*starts, None]:
        return None
    return concatenate(values, axes[0])
