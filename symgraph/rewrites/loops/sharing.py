"""Passes that need the whole graph: running equal loops once, and dropping what nothing reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

from symgraph.control.equivalence import Numbering
from symgraph.graph import Apply, Graph, Variable, assuming, inheriting, map_graphs, rebuild
from symgraph.ops.branch import Branch
from symgraph.ops.scan import Scan
from symgraph.rewrites.loops.editing import ScanParts


def merge_loops(graph: Graph, numbering: Numbering | None = None) -> Graph:
    """Loops that go through the same states become one, such as a forward loop and its copy that saves residuals."""
    numbering = numbering or Numbering()
    nested = [node for node in graph.nodes if type(node.op) in _PRUNERS]
    if not nested:
        return graph
    read = [variable for node in nested for variable in node.inputs]
    numbers = dict(zip(read, numbering.of(read, {variable: variable for variable in graph.inputs}), strict=True))
    groups: dict[Hashable, list[Apply]] = defaultdict(list)
    for node in nested:
        groups[tuple(numbers[variable] for variable in node.inputs), _course(node, numbering)].append(node)
    led_by = {group[0]: group for group in groups.values() if len(group) > 1}

    new: dict[Variable, Variable] = {}

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable] | None:
        if node not in led_by:
            return None
        for old, output in _merged(led_by[node], inputs, numbering):
            output.name = output.name or old.name
            new.setdefault(old, output)
        return ()

    return rebuild(graph, visit, partial(merge_loops, numbering=numbering), new)


def _course(node: Apply, numbering: Numbering) -> Hashable:
    """What must be equal, beside their inputs, for two nodes to be merged. Loops may differ in their stacks."""
    op = node.primitive
    if not isinstance(op, Scan):
        return tuple(map(numbering.of_graph, op.graphs))
    driving = [*op.body.outputs[: op.n_states], *op.body.outputs[len(op.body.outputs) - op.until :]]
    return op.n_sequences, op.n_states, op.reverse, numbering.of_graph(Graph(op.body.inputs, driving))


def _merged(
    group: Sequence[Apply[Any]], inputs: Sequence[Variable], numbering: Numbering
) -> list[tuple[Variable, Variable]]:
    """Each output of the nodes, with the output of one node on `inputs` that stands for it."""
    first = group[0]
    op, positions = first.op, [list(range(len(first.outputs))) for _ in group]
    if isinstance(op, Scan):
        outputs = list(op.body.outputs[: op.n_states])
        known: dict[int, Variable] = {}
        for node, own in zip(group, positions, strict=True):
            _, rows = node.op.split_outputs(_joined(node.op.body, op.body.inputs, known, numbering))
            own[op.n_states :] = range(len(outputs), len(outputs) + len(rows))
            outputs += rows
        op = op.with_graphs([Graph(op.body.inputs, [*outputs, *([op.body.outputs[-1]] if op.until else [])])])
    assumed = reduce(and_, (node.assumed for node in group))
    with inheriting(first.origin.joined(node.origin for node in group)), assuming(assumed):
        merged = map_graphs(op, partial(merge_loops, numbering=numbering)).make_node(*inputs).outputs
    return [(node.outputs[k], merged[p]) for node, own in zip(group, positions, strict=True) for k, p in enumerate(own)]


def _joined(
    body: Graph, inputs: Sequence[Variable], known: dict[int, Variable], numbering: Numbering
) -> list[Variable]:
    """The body's outputs on `inputs`, reusing what `known` has of earlier bodies, so that no effect happens twice."""
    made = [output for node in body.nodes for output in node.outputs]
    numbers = numbering.of_graph(Graph(body.inputs, made))
    new = dict(zip(body.inputs, inputs, strict=True))
    new.update((variable, known[number]) for variable, number in zip(made, numbers, strict=True) if number in known)
    outputs = rebuild(body, new=new).outputs
    known.update((number, new.get(variable, variable)) for variable, number in zip(made, numbers, strict=True))
    return list(outputs)


def prune_loops(graph: Graph) -> Graph:
    """Drop the stacks, states and inputs of loops, and the results and arguments of branches, that are not needed."""
    if not any(node.primitive.graphs for node in graph.nodes):
        return graph
    needed = set(graph.outputs)
    pruned: dict[Variable, Variable] = {}
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        if type(node.op) in _PRUNERS:
            with inheriting(node.origin), assuming(node.assumed):
                kept = _PRUNERS[type(node.op)](node, needed)
            pruned.update(kept)
            node = next(iter(kept.values())).owner or node
        needed.update(node.inputs)

    new: dict[Variable, Variable] = {}

    def visit(node: Apply, _: list[Variable]) -> Sequence[Variable] | None:
        kept = {output: pruned[output] for output in node.outputs if output in pruned}
        if not kept:
            return () if needed.isdisjoint(node.outputs) else None
        smaller = next(iter(kept.values())).owner
        assert smaller is not None
        outputs = smaller.rebuilt([new.get(variable, variable) for variable in smaller.inputs]).outputs
        for old, output in kept.items():
            outputs[output.index].name = old.name
            new.setdefault(old, outputs[output.index])
        return ()

    return rebuild(graph, visit, new=new)


def _pruned_loop(node: Apply[Scan], needed: set[Variable]) -> dict[Variable, Variable]:
    """The outputs of a smaller loop on the same outer variables, for those of `node` that are needed."""
    loop = ScanParts(node)
    finals, stacks = loop.op.split_outputs(node.outputs)
    states = {final: state for final, state in zip(finals, loop.states, strict=True) if final in needed}
    rows = {stack: row for stack, row in zip(stacks, loop.rows, strict=True) if stack in needed}
    live = set(states.values())
    while True:
        read = loop.read_by([*rows.values(), *loop.condition, *(loop.states[state].new for state in live)])
        if live.issuperset(read.intersection(loop.states)):
            break
        live.update(read.intersection(loop.states))
    loop.states = {state: course for state, course in loop.states.items() if state in live}
    loop.rows = list(rows.values())
    built = loop.build()
    kept = {**{v: built.finals[state] for v, state in states.items()}, **{v: built.stacks[r] for v, r in rows.items()}}

    smaller = next(iter(kept.values())).owner
    assert smaller is not None
    outputs = smaller.rebuilt(smaller.inputs, map_graphs(smaller.op, prune_loops)).outputs
    return {old: outputs[output.index] for old, output in kept.items()}


def _pruned_branch(node: Apply[Branch], needed: set[Variable]) -> dict[Variable, Variable]:
    outputs = [output for output in node.outputs if output in needed]
    sides = [prune_loops(Graph(g.inputs, [g.outputs[output.index] for output in outputs])) for g in node.op.graphs]
    used = [
        position
        for position in range(len(node.inputs) - 1)
        if any(side.inputs[position] in side.readers or side.inputs[position] in side.outputs for side in sides)
    ]
    op = Branch(*(Graph([side.inputs[position] for position in used], side.outputs) for side in sides))
    smaller = op.make_node(node.inputs[0], *(node.inputs[1 + position] for position in used))
    return dict(zip(outputs, smaller.outputs, strict=True))


# An op that is not listed is left whole, which is always right.
_PRUNERS: dict[type, Callable[..., dict[Variable, Variable]]] = {Scan: _pruned_loop, Branch: _pruned_branch}
