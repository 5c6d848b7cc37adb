"""The gradient of a loop, which is a loop in the other direction, and of a branch, which is a branch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from symgraph.control.bodies import closed, descendants, has_effects, is_dear_function, ragged, varying
from symgraph.control.conditional import make_lazy
from symgraph.gradient.summation import as_scatter, sum_terms
from symgraph.graph import Apply, Graph, Primitive, Variable, is_float, toposort
from symgraph.ops.branch import Branch
from symgraph.ops.constants import constant, like, scalar_value
from symgraph.ops.products import MatMul
from symgraph.ops.scalar.arithmetic import add, sub
from symgraph.ops.scalar.logic import eq, maximum, switch
from symgraph.ops.scan import Scan
from symgraph.ops.slicing import INDEX, WHOLE, SetSlice, set_slice, take_slice
from symgraph.ops.views import (
    DimShuffle,
    Rebroadcast,
    Reshape,
    ShapeReader,
    broadcast_like,
    conform,
    length_of,
    zeros_like,
)

Gradients = Sequence[Variable | None]
Backpropagate = Callable[..., list[Variable | None]]


def _float_dtype(variable: Variable) -> str:
    return variable.dtype if is_float(variable.dtype) else "float64"


def _or_zeros(gradient: Variable | None, variable: Variable) -> Variable:
    """The gradient, in the variable's own type if that is a float's."""
    dtype = _float_dtype(variable)
    return zeros_like(variable, dtype) if gradient is None else conform(gradient, variable.type.clone(dtype=dtype))


def branch_gradient(node: Apply, grads: Gradients, wanted: Sequence[bool], backpropagate: Backpropagate) -> Gradients:
    op = node.op
    assert isinstance(op, Branch)
    given = {position: gradient for position, gradient in enumerate(grads) if gradient is not None}
    positions = [position for position, is_wanted in enumerate(wanted[1:]) if is_wanted]
    sides = []
    for graph in op.graphs:
        seeds = [gradient.type() for gradient in given.values()]
        wrt = [graph.inputs[position] for position in positions]
        parts = backpropagate(zip([graph.outputs[position] for position in given], seeds, strict=True), wrt)
        sides.append(Graph([*graph.inputs, *seeds], map(_or_zeros, parts, wrt)))
    results = dict(zip(positions, Branch(*sides).make_node(*node.inputs, *given.values()).outputs, strict=True))
    return [None, *(results.get(position) for position in range(len(node.inputs) - 1))]


def scan_gradient(node: Apply, grads: Gradients, wanted: Sequence[bool], backpropagate: Backpropagate) -> Gradients:
    """The backward loop's states are the gradients of the states, then running totals for the invariants."""
    assert isinstance(node.op, Scan)
    op = node.op.with_graphs([make_lazy(node.op.body)])
    rows, states, invariants = op.split_inputs(op.body.inputs)
    new_states, new_rows = op.split_outputs(op.body.outputs)
    outer = dict(zip(op.body.inputs, node.inputs[1:], strict=True))
    asked = {variable for variable, is_wanted in zip(op.body.inputs, wanted[1:], strict=True) if is_wanted}
    final_grads, stack_grads = _split_gradients(op, grads)

    carried = _carried(op, asked, final_grads, stack_grads)
    state_seeds = {position: states[position].type() for position in carried}
    row_seeds = {position: new_rows[position].type() for position, g in enumerate(stack_grads) if g is not None}
    seeds = [(new_states[p], seed) for p, seed in state_seeds.items()]
    seeds += [(new_rows[p], seed) for p, seed in row_seeds.items()]
    wrt = [*(states[position] for position in carried), *(v for v in (*rows, *invariants) if v in asked)]
    parts = dict(zip(wrt, backpropagate(seeds, wrt), strict=True))

    stacked = [row for row in rows if parts.get(row) is not None]
    totals = {v: v.type.clone(dtype=_float_dtype(v))() for v in invariants if parts.get(v) is not None}
    outputs = [
        *(_or_zeros(parts[states[position]], states[position]) for position in carried),
        *(sum_terms([total, _or_zeros(parts[v], v)]) for v, total in totals.items()),
        *(_or_zeros(parts[row], row) for row in stacked),
    ]
    if not outputs:
        return [None] * len(node.inputs)

    saved = _worth_saving(op, outputs)
    steps, saved_stacks = _run_saving(node, op, saved)
    sequences = [*(outer[row] for row in rows), *saved_stacks]
    sequences += [_or_zeros(stack_grads[position], node.outputs[op.n_states + position]) for position in row_seeds]
    start = None
    if op.truncate_gradient >= 0:
        start = maximum(steps - op.truncate_gradient, 0)
        sequences = [take_slice(sequence, [slice(start, None)]) for sequence in sequences]

    body = closed([*rows, *saved, *row_seeds.values(), *state_seeds.values(), *totals.values(), *invariants], outputs)
    name = None if op.name is None else f"grad of {op.name}"
    backward = Scan(body, len(sequences), len(carried) + len(totals), reverse=not op.reverse, name=name)
    results = iter(
        backward.make_node(
            steps if start is None else steps - start,
            *sequences,
            *(_or_zeros(final_grads[position], outer[states[position]]) for position in carried),
            *(_or_zeros(None, outer[variable]) for variable in totals),
            *(outer[variable] for variable in invariants),
        ).outputs
    )

    found = {states[position]: next(results) for position in carried}
    if start is not None:
        found = {state: switch(eq(start, 0), g, like(0, g)) for state, g in found.items()}
    found.update({variable: next(results) for variable in totals})
    found.update({row: _padded(next(results), outer[row], start, steps) for row in stacked})
    return [None, *(found.get(variable) if variable in asked else None for variable in op.body.inputs)]


def _split_gradients(op: Scan, grads: Gradients) -> tuple[list[Variable | None], list[Variable | None]]:
    """The gradients of the final states and of the stacks. That of `stack[-1]` is moved to the final state."""
    final_grads, stack_grads = map(list, op.split_outputs(grads))
    new_states, new_rows = op.split_outputs(op.body.outputs)
    for position, (row, gradient) in enumerate(zip(new_rows, stack_grads, strict=True)):
        scatter = None if gradient is None else as_scatter(gradient)
        if scatter is None or op.reverse or row not in new_states or not isinstance(scatter.op, SetSlice):
            continue
        _, value, *numbers = scatter.inputs
        if scatter.op.entries == (INDEX, *[WHOLE] * row.ndim) and scalar_value(numbers[0]) == -1:
            if value.broadcastable == row.broadcastable:
                state = new_states.index(row)
                earlier = final_grads[state]
                final_grads[state], stack_grads[position] = value if earlier is None else earlier + value, None
    return final_grads, stack_grads


def _carried(op: Scan, asked: set[Variable], final_grads: Gradients, stack_grads: Gradients) -> list[int]:
    """The positions of the states that lie between something that is asked for and something that has a gradient."""
    _, states, _ = op.split_inputs(op.body.inputs)
    new_states, new_rows = op.split_outputs(op.body.outputs)
    floats = [position for position, state in enumerate(states) if is_float(state.dtype)]

    sources = set(asked)
    while True:
        affected = descendants(op.body.nodes, sources)
        more = {states[position] for position in floats if new_states[position] in affected} - sources
        if not more:
            break
        sources |= more

    ends = [v for v, g in zip([*new_states, *new_rows], [*final_grads, *stack_grads], strict=True) if g is not None]
    needed = {position for position in floats if final_grads[position] is not None}
    while True:
        read = {*ends, *(variable for inner in toposort(ends) for variable in inner.inputs)}
        further = [position for position in floats if states[position] in read and position not in needed]
        if not further:
            return [position for position in floats if position in needed and states[position] in sources]
        needed.update(further)
        ends += [new_states[position] for position in further]


def _worth_saving(op: Scan, backward_outputs: Sequence[Variable]) -> list[Variable]:
    """What the forward loop stores at each step: the states, and the dear results that the backward step reads."""
    dear: set[Variable] = set()
    linear: set[Variable] = set()
    changing = varying(op) - ragged(op)
    for node in op.body.nodes:
        # A product is stored after whatever is added to it, since two products are often summed.
        continues = isinstance(node.op, DimShuffle | Rebroadcast | Reshape) or node.op in (add, sub)
        if isinstance(node.op, MatMul) or (continues and not linear.isdisjoint(node.inputs)):
            linear.add(node.out)
        if node.out in linear or _is_dear(node):
            dear.update(output for output in node.outputs if output in changing)

    _, states, _ = op.split_inputs(op.body.inputs)
    nodes = toposort(backward_outputs, stop=dear)
    read = dict.fromkeys([*(variable for node in nodes for variable in node.inputs), *backward_outputs])
    by_value = {*backward_outputs, *(v for node in nodes if not isinstance(node.op, ShapeReader) for v in node.inputs)}
    # Unread states are dropped later, with the loop's other unused outputs.
    return [*states, *(variable for variable in read if variable in dear and variable in by_value)]


def _is_dear(node: Apply) -> bool:
    if not isinstance(node.op, Primitive) or has_effects(node):
        return True
    return is_dear_function(node) or type(node.op).expand is not Primitive.expand


def _run_saving(node: Apply, op: Scan, saved: Sequence[Variable]) -> tuple[Variable, Sequence[Variable]]:
    """The number of steps that the forward loop takes, and the stacks of `saved`."""
    new_states, _ = op.split_outputs(op.body.outputs)
    ending = [constant(False), op.body.outputs[-1]] if op.until else []
    saving = replace(op, body=Graph(op.body.inputs, [*new_states, *saved, *ending]))
    _, stacks = saving.split_outputs(saving.make_node(*node.inputs).outputs)
    return (length_of(stacks[-1], 0), stacks[:-1]) if op.until else (node.inputs[0], stacks)


def _padded(stack: Variable, sequence: Variable, start: Variable | None, steps: Variable) -> Variable:
    """A sequence's gradient, with zeros for the rows that the backward loop did not visit."""
    if start is None and steps.owner is not None and steps.owner.inputs == [sequence]:
        if steps.owner.op == getattr(length_of(sequence, 0).owner, "op", None):
            return conform(stack, sequence.type.clone(dtype=stack.dtype))
    return set_slice(broadcast_like(like(0, stack), sequence), [slice(start, steps)], stack, "inc")
