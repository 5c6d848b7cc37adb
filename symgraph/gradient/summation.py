"""Adding up the gradients that a variable gets from its readers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from symgraph.gradient.masks import Masked, either
from symgraph.graph import Apply, Constant, Variable, upcast
from symgraph.graph.dtypes import FLOAT64
from symgraph.ops.gathering import Put
from symgraph.ops.scalar.arithmetic import add
from symgraph.ops.slicing import SetSlice
from symgraph.ops.views import Alloc, Rebroadcast, conform, zeros_like


def is_zeros(variable: Variable) -> bool:
    while variable.owner is not None and isinstance(variable.owner.op, Alloc | Rebroadcast):
        variable = variable.owner.inputs[0]
    return isinstance(variable, Constant) and not variable.data.any()


def as_increment(x: Variable) -> Apply[SetSlice | Put] | None:
    """The node, if `x` is an array with something added to a part of it."""
    node: Any = x.owner
    return node if node is not None and isinstance(node.op, SetSlice | Put) and node.op.mode == "inc" else None


def as_scatter(term: Variable) -> Apply | None:
    """The node, if `term` is an increment of an array of zeros: the gradient of indexing."""
    return node if (node := as_increment(term)) and is_zeros(node.inputs[0]) else None


def in_own_type(part: Masked | None, variable: Variable) -> Variable:
    """The gradient in the variable's own type, or in float64 for an integer. Zeros if there is none."""
    dtype = variable.dtype if variable.dtype.is_float else FLOAT64
    return zeros_like(variable, dtype) if part is None else conform(part.gradient, variable.type.clone(dtype=dtype))


def sum_masked(parts: Sequence[Masked]) -> Masked:
    return Masked(sum_terms([part.gradient for part in parts]), either(parts), all(part.drops_data for part in parts))


def sum_terms(terms: Sequence[Variable]) -> Variable:
    """The sum of variables of one shape. Gradients of indexing go into one array, rather than one each.

    An index array may name a row any number of times. Its shares are summed before they meet a dense term, beside which
    each of them might round away.
    """
    dtype = upcast(*(term.dtype for term in terms))
    dense, scatters = [], []
    for term in terms:
        node = as_scatter(term)
        if node is not None and term.dtype == dtype:
            scatters.append(node)
        else:
            dense.append(term)
    if not scatters or (dense and upcast(*(term.dtype for term in dense)) != dtype):
        return add(*terms)
    if not dense:
        return _scattered(scatters[0].out, scatters[1:])
    slices: list[Apply] = []
    gathers: list[Apply] = []
    for node in scatters:
        (gathers if isinstance(node.op, Put) else slices).append(node)
    total = _scattered(add(*dense), slices)
    return add(total, _scattered(gathers[0].out, gathers[1:])) if gathers else total


def _scattered(total: Variable, scatters: Sequence[Apply]) -> Variable:
    for node in scatters:
        total = node.rebuilt([total, *node.inputs[1:]]).out
    return total
