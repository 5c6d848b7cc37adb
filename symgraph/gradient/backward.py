"""Reverse-mode differentiation of a graph that holds no deferred gradient."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from typing import NamedTuple

from symgraph.gradient import masks
from symgraph.gradient.errors import DisconnectedType, NullType, NullTypeGradError
from symgraph.gradient.markers import is_barrier
from symgraph.gradient.nested import branch_gradient, scan_gradient
from symgraph.gradient.step import call_l_op
from symgraph.gradient.summation import sum_terms
from symgraph.graph import Apply, Origin, Variable, current_origin, inheriting, is_float, locate, toposort
from symgraph.ops.branch import Branch
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.reduction import sum_to
from symgraph.ops.scalar.logic import or_
from symgraph.ops.scan import Scan


class _Term(NamedTuple):
    gradient: Variable
    mask: masks.Mask
    origin: Origin


def backpropagate(
    seeds: Iterable[tuple[Variable, Variable]],
    wrt: Sequence[Variable],
    constants: Container[Variable] = (),
    fixed: Container[Variable] = (),
) -> list[Variable | None]:
    """The gradient for each of `wrt`, or None for zero, given pairs of a variable and its gradient.

    The gradient goes no further back than `constants`. Variables in `fixed` get their seed and nothing else.
    """
    terms: dict[Variable, list[_Term]] = defaultdict(list)
    for variable, seed in seeds:
        terms[variable].append(_Term(seed, None, current_origin()))
    nodes = toposort(list(terms), stop=constants)
    active = _active(nodes, wrt, constants)
    # A derivative that reads its op's result reads it under the identity that the user named.
    shown = {node.inputs[0]: node.out for node in nodes if is_barrier(node)}
    for node in reversed(nodes):
        wanted = [variable in active and variable not in fixed for variable in node.inputs]
        totals = [_total(terms, v) if is_float(v.dtype) and v not in constants else None for v in node.outputs]
        if not any(wanted) or not any(totals):
            continue
        origin = node.origin.differentiated()
        with inheriting(origin):
            parts = _through(node, [shown.get(output, output) for output in node.outputs], totals, wanted)
        for variable, (part, mask) in zip(node.inputs, parts, strict=True):
            if part is not None:
                terms[variable].append(_Term(part, mask, origin))
    return [None if (total := _total(terms, variable)) is None else total.gradient for variable in wrt]


def _active(nodes: Sequence[Apply], wrt: Collection[Variable], constants: Container[Variable]) -> set[Variable]:
    """The variables whose gradients can matter to those of `wrt`."""
    active = set(wrt)
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            active.update(output for output in node.outputs if is_float(output.dtype) and output not in constants)
    return active


def _total(terms: dict[Variable, list[_Term]], variable: Variable) -> _Term | None:
    own = terms.get(variable)
    if not own:
        return None
    if len(own) > 1:
        origin = own[-1].origin if variable.owner is None else variable.owner.origin.differentiated()
        known = dict.fromkeys(term.mask for term in own)
        with inheriting(origin):
            own[:] = [_Term(sum_terms([term.gradient for term in own]), None if None in known else or_(*known), origin)]
    return own[0]


def _through(
    node: Apply, outputs: Sequence[Variable], totals: Sequence[_Term | None], wanted: Sequence[bool]
) -> list[tuple[Variable | None, masks.Mask]]:
    """The gradient and mask for each input that is wanted."""
    op = node.op
    grads = [None if total is None else total.gradient for total in totals]
    mask = None if totals[0] is None else totals[0].mask
    if isinstance(op, Elemwise):
        assert grads[0] is not None
        results: list[tuple[Variable | None, masks.Mask]] = []
        for position, part in enumerate(op.elementwise_gradients(node.inputs, outputs[0], grads[0])):
            if part is None or not wanted[position]:
                results.append((None, None))
            else:
                part, operand_mask = masks.through_elemwise(node, position, part, mask)
                results.append((sum_to(part, node.inputs[position]), operand_mask))
        return results
    if isinstance(op, Scan | Branch):
        differentiate = scan_gradient if isinstance(op, Scan) else branch_gradient
        return [(part, None) for part in differentiate(node, grads, wanted, backpropagate)]
    links = op.connection_pattern(node)
    wanted = [
        is_wanted and any(linked and gradient is not None for linked, gradient in zip(row, grads, strict=True))
        for is_wanted, row in zip(wanted, links, strict=True)
    ]
    if not any(wanted):
        return [(None, None)] * len(wanted)
    parts = [_value(part, node) if w else None for part, w in zip(call_l_op(node, outputs, grads), wanted, strict=True)]
    return masks.through_tensor_op(node, parts, mask)


def _value(part: Variable | None, node: Apply) -> Variable | None:
    if part is None or isinstance(part.type, DisconnectedType):
        return None
    if isinstance(part.type, NullType):
        raise NullTypeGradError(part.type.why_null + locate(node.origin))
    return part
