"""Rules that let the others see across the edge of a loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from symgraph.graph import Apply, Constant, Graph, Variable, inheriting, is_float, substitute, toposort
from symgraph.ops.normalizers import Softmax
from symgraph.ops.scalar.arithmetic import true_div
from symgraph.ops.scalar.stable import logistic, settled
from symgraph.ops.scalar.transcendental import exp, log, sigmoid, softplus
from symgraph.ops.scan import Scan
from symgraph.ops.slicing import WHOLE, Slice
from symgraph.ops.views import DimShuffle, Rebroadcast, conform
from symgraph.rewrites.loops.editing import ScanParts, State
from symgraph.rewrites.stability.factoring import factored
from symgraph.rewrites.stability.inquiry import Inquiry, stability_rule
from symgraph.rewrites.stability.tails import Purity, tails


def _last_steps(inquiry: Inquiry, row: Variable) -> list[Apply]:
    """The nodes, outermost first, from a row back to the exponential function that it is, or none."""
    steps = []
    while (node := inquiry.node(row)) is not None and is_float(node.inputs[0].dtype if node.inputs else "bool"):
        steps.append(node)
        if isinstance(node.op, Softmax) or node.op in (sigmoid, logistic, exp, softplus):
            return steps
        if not isinstance(node.op, DimShuffle | Rebroadcast | Slice):
            break
        if not all(isinstance(index, Constant) for index in node.inputs[1:]):
            break
        row = node.inputs[0]
    return []


def _on_stack(step: Apply, stack: Variable) -> Variable:
    """What the step does to one row, done to them all."""
    op = step.op
    if isinstance(op, Softmax):
        op = Softmax(tuple(axis + 1 for axis in op.axes))
    elif isinstance(op, DimShuffle):
        op = DimShuffle((0, *(axis + 1 if isinstance(axis, int) else axis for axis in op.order)))
    elif isinstance(op, Rebroadcast):
        op = Rebroadcast((False, *op.pattern))
    elif isinstance(op, Slice):
        op = Slice((WHOLE, *op.entries))
    with inheriting(step.origin):
        return op(stack, *step.inputs[1:])


@stability_rule(Scan, tag="logarithm", witness="log(map(sigmoid, x))", at={"x": [-800, 1]})
def exponential_out_of_scan(node: Apply, inquiry: Inquiry) -> Sequence[Variable] | None:
    """A softmax that ends a step of `scan` is applied after the loop, where a `log` can meet it. So is a sigmoid,
    softplus or exp that the loop has no other use for."""
    op = node.op
    assert isinstance(op, Scan)
    outputs, moved = list(op.body.outputs), {}
    for position in range(op.n_states, len(node.outputs)):
        steps = _last_steps(inquiry, outputs[position])
        uses = sum(len(op.body.readers.get(step.out, ())) + op.body.outputs.count(step.out) for step in steps)
        if steps and (uses == len(steps) or isinstance(steps[-1].op, Softmax)):
            outputs[position], moved[position] = steps[-1].inputs[0], steps
    if not moved:
        return None
    with inheriting(node.origin):
        results = replace(op, body=Graph(op.body.inputs, outputs))(*node.inputs, return_list=True)
    for position, steps in moved.items():
        for step in reversed(steps):
            results[position] = _on_stack(step, results[position])
    return results


def _needs_exponents(outputs: Sequence[Variable]) -> bool:
    """Whether something that can leave the range has its log taken, or divides something else that can."""
    inquiry = Inquiry()
    candidates = (node for node in toposort(outputs) if node.op in (log, true_div))
    return any(all(inquiry.ask(tails, x) for x in node.inputs) for node in candidates)


@stability_rule(Scan, tag="quotient", witness="map(lambda p: p / sum(p), exp(x))", at={"x": [[-800, -801], [1, 2]]})
def exponential_into_scan(node: Apply[Scan], inquiry: Inquiry) -> Sequence[Variable] | None:
    """A sequence of exponentials that a step of `scan` normalises or takes a log of, as a filter does with its
    likelihoods, enters the loop as mantissas and exponents."""
    loop = ScanParts(node)
    if not any(inner.op in (log, true_div) for inner in loop.op.body.nodes) or _needs_exponents(loop.op.body.outputs):
        return None
    rebuilt = {}
    for row, sequence in list(loop.sequences.items()):
        found = inquiry.ask(tails, sequence)
        if found.purity < Purity.EXPONENTIAL or found.incidental or not found:
            continue
        number = inquiry.ask(factored, sequence)
        parts = number.parts if number.residue is None else [*number.parts, number.residue]
        stacks = {part: settled(number.spread(part)) for part in parts}
        rows = {part: stack.type.clone(broadcastable=stack.broadcastable[1:])() for part, stack in stacks.items()}
        value = conform(replace(number, log=None).map(rows.__getitem__).value(), row.type)
        if _needs_exponents(substitute(loop.op.body.outputs, {row: value})):
            rebuilt[row] = value
            loop.sequences.update({rows[part]: stacks[part] for part in stacks})
    if not rebuilt:
        return None
    count = len(loop.states)
    outputs = substitute(loop.op.body.outputs, rebuilt)
    loop.states = {
        inner: State(state.initial, new) for (inner, state), new in zip(loop.states.items(), outputs, strict=False)
    }
    loop.rows, loop.condition = outputs[count : len(node.outputs)], outputs[len(node.outputs) :]
    built = loop.build()
    return [*built.finals.values(), *(built.stacks[row] for row in loop.rows)]
