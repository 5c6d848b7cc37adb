"""Computing a graph for many examples at once, from each op's own rule for it.

A variable is *batched* if it has one more axis than the one it stands for, in front. With `x` batched,
`tanh(dot(x, w)).sum()` becomes one product of all rows with `w`, a `tanh` of the matrix, and a sum along its axis 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from symgraph.graph import Apply, Constant, Graph, Primitive, Variable, inheriting, rebuild
from symgraph.ops.branch import Branch
from symgraph.ops.composites import expansion_graph, is_composite, is_only_expansion
from symgraph.ops.scalar.logic import switch
from symgraph.ops.scan import Scan
from symgraph.ops.views import as_batch, dimshuffle, pad_right, with_pattern


def batch_node(node: Apply, inputs: Sequence[Variable], size: Variable) -> list[Variable] | None:
    """The node's results on inputs of which some are batched, or None if its op has no rule for them."""
    primitive = node.primitive
    with inheriting(node.origin):
        results = primitive.batch(node, inputs, size)
        if results is None and (op := primitive.with_leading_axis()) is not None:
            triples = list(zip(inputs, node.inputs, node.reads, strict=True))
            if all(read.is_data or x.ndim == old.ndim for x, old, read in triples):
                results = op.make_node(*(as_batch(x, old, size) if r.is_data else x for x, old, r in triples)).outputs
        if results is None and is_only_expansion(node):
            results = batch_graph(expansion_graph(node), inputs, size)
        if results is None:
            return None
        typed = []
        for result, old in zip(results, node.outputs, strict=True):
            typed.append(with_pattern(result, (False,) * (result.ndim - old.ndim) + old.broadcastable))
            if typed[-1].name is None and typed[-1] not in inputs and typed[-1].owner is not None:
                typed[-1].name = old.name
    return typed


def batch_graph(graph: Graph, inputs: Sequence[Variable], size: Variable) -> list[Variable] | None:
    """The graph's outputs on inputs of which some are batched. None if a shape may differ between the examples.

    An op with no rule, such as a user's, is run for one example at a time.
    """
    ragged: list[Apply] = []

    def visit(node: Apply, given: list[Variable]) -> Sequence[Variable] | None:
        if ragged or not any(x.ndim > old.ndim for x, old in zip(given, node.inputs, strict=True)):
            return () if ragged else None
        if (results := batch_node(node, given, size)) is not None:
            return results
        if _may_be_ragged(node, given):
            ragged.append(node)
            return ()
        stand_ins = [v if isinstance(v, Constant) else v.type(v.name) for v in node.inputs]
        pairs = [(inner, x) for inner, x in zip(stand_ins, given, strict=True) if not isinstance(inner, Constant)]
        with inheriting(node.origin):
            alone = Graph([inner for inner, _ in pairs], node.rebuilt(stand_ins).outputs)
            return one_at_a_time(alone, [x for _, x in pairs], size)

    batched = rebuild(graph, visit, new=dict(zip(graph.inputs, inputs, strict=True)))
    return None if ragged else list(batched.outputs)


def one_at_a_time(graph: Graph, inputs: Sequence[Variable], size: Variable) -> list[Variable]:
    """The same as `batch_graph`, by a loop over the examples. All results are batched."""
    order = sorted(range(len(inputs)), key=lambda k: inputs[k].ndim == graph.inputs[k].ndim)
    count = sum(x.ndim > old.ndim for x, old in zip(inputs, graph.inputs, strict=True))
    loop = Scan(Graph([graph.inputs[k] for k in order], graph.outputs), count, 0, name="vmap")
    return loop.make_node(size, *(inputs[k] for k in order)).outputs


def _may_be_ragged(node: Apply, inputs: Sequence[Variable]) -> bool:
    op = node.primitive
    if any(inputs[position].ndim for position in op.size_inputs(node)):
        return True
    if op.graphs:
        return isinstance(op, Scan) and op.until
    return not (op.is_foreign or is_composite(node)) and type(op).output_shapes is Primitive.output_shapes


def batch_body(graph: Graph, is_batched: Sequence[bool], size: Variable, forced: Sequence[bool] = ()) -> Graph | None:
    """A closed copy of a nested graph, for batched inputs. It takes the number of examples as one more input.

    The first outputs are batched where `forced` says, even if the examples share them.
    """
    inputs = [_batch_type(v) if wanted else v.type(v.name) for v, wanted in zip(graph.inputs, is_batched, strict=True)]
    count = size.type()
    outputs = batch_graph(graph, inputs, count)
    if outputs is None:
        return None
    for position, wanted in enumerate(forced):
        if wanted:
            outputs[position] = as_batch(outputs[position], graph.outputs[position], count)
    return Graph([*inputs, count], outputs)


def _batch_type(variable: Variable) -> Variable:
    return variable.type.clone(broadcastable=(False, *variable.broadcastable))(variable.name)


def _which_are_batched(new: Sequence[Variable], old: Sequence[Variable]) -> list[bool]:
    return [x.ndim > original.ndim for x, original in zip(new, old, strict=False)]


def _swapped(x: Variable) -> Variable:
    return dimshuffle(x, [1, 0, *range(2, x.ndim)])


def batch_scan(op: Scan, node: Apply, inputs: Sequence[Variable], size: Variable) -> Sequence[Variable] | None:
    """One loop whose step is batched, if all examples take the same number of steps."""
    if inputs[0].ndim:
        return None
    rows, states, fixed = map(list, op.split_inputs(_which_are_batched(inputs[1:], node.inputs[1:])))
    # A state is batched if it starts so, or if some step makes it so.
    while (body := batch_body(op.body, [*rows, *states, *fixed], size, states)) is not None:
        results = _which_are_batched(body.outputs, op.body.outputs)
        if results[: op.n_states] == states:
            break
        states = results[: op.n_states]
    if body is None or (op.until and results[-1]):
        return None
    (sequences, initials, invariants), old = op.split_inputs(inputs[1:]), op.split_inputs(node.inputs[1:])[1]
    outputs = replace(op, body=body).make_node(
        inputs[0],
        *(_swapped(x) if is_batched else x for x, is_batched in zip(sequences, rows, strict=True)),
        *(as_batch(x, own, size) if wanted else x for x, own, wanted in zip(initials, old, states, strict=True)),
        *invariants,
        size,
    ).outputs  # fmt: skip
    return [_swapped(x) if k >= op.n_states and results[k] else x for k, x in enumerate(outputs)]


def batch_branch(op: Branch, node: Apply, inputs: Sequence[Variable], size: Variable) -> Sequence[Variable] | None:
    """One branch whose sides are batched if all examples take the same side, and otherwise a switch between both."""
    condition, *arguments = inputs
    is_batched = _which_are_batched(arguments, node.inputs[1:])
    first, second = (batch_body(graph, is_batched, size, [True] * len(graph.outputs)) for graph in op.graphs)
    if first is None or second is None:
        return None
    if condition.ndim == 0:
        return Branch(first, second).make_node(*inputs, size).outputs
    # A side that has to loop over the examples is better run only for those that take it.
    if any(inner.primitive.graphs for side in (first, second) for inner in side.nodes):
        return None
    return chosen(condition, *(side.applied_to([*arguments, size]) for side in (first, second)))


def chosen(conditions: Variable, if_true: Sequence[Variable], if_false: Sequence[Variable]) -> list[Variable]:
    """For each example, its rows of the first batches if its condition holds, and otherwise of the second."""
    return [switch(pad_right(conditions, a.ndim), a, b) for a, b in zip(if_true, if_false, strict=True)]
