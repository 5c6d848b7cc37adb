"""Passes that need the whole graph: running equal loops once, and dropping what nothing reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial, reduce
from operator import and_

from symgraph.control.bodies import rebuild, with_outputs_from
from symgraph.control.equivalence import Numbering
from symgraph.graph import Apply, Graph, Variable, assuming, inheriting
from symgraph.ops.branch import Branch
from symgraph.ops.scan import Scan
from symgraph.rewrites.loops.editing import Loop


def merge_loops(graph: Graph, numbering: Numbering | None = None) -> Graph:
    """Loops that go through the same states become one, such as a forward loop and its copy that saves residuals."""
    numbering = numbering or Numbering()
    merge_inside = partial(merge_loops, numbering=numbering)
    nested = [node for node in graph.nodes if isinstance(node.op, Scan | Branch)]
    if not nested:
        return graph
    read = [variable for node in nested for variable in node.inputs]
    numbers = dict(zip(read, numbering.of(read, {variable: variable for variable in graph.inputs}), strict=True))
    groups: dict[Hashable, list[Apply]] = defaultdict(list)
    for node in nested:
        groups[tuple(numbers[variable] for variable in node.inputs), _course(node, numbering)].append(node)
    led_by = {group[0]: group for group in groups.values() if len(group) > 1}

    new = {variable: variable for variable in graph.inputs}
    for node in graph.nodes:
        if node in led_by:
            _merge(led_by[node], new, numbering)
        elif node.out not in new:
            rebuild(node, new, merge_inside)
    return with_outputs_from(graph, new)


def _course(node: Apply, numbering: Numbering) -> Hashable:
    """What must be equal, beside their inputs, for two nodes to be merged."""
    op = node.op
    if isinstance(op, Branch):
        return tuple(map(numbering.of_graph, op.graphs))
    assert isinstance(op, Scan)
    driving = [*op.body.outputs[: op.n_states], *op.body.outputs[len(op.body.outputs) - op.until :]]
    return op.n_sequences, op.n_states, op.reverse, numbering.of_graph(Graph(op.body.inputs, driving))


def _merge(group: Sequence[Apply], new: dict[Variable, Variable], numbering: Numbering) -> None:
    first = group[0]
    op, positions = first.op, [list(range(len(first.outputs))) for _ in group]
    assert isinstance(op, Scan | Branch)
    if isinstance(op, Scan):
        outputs = list(op.body.outputs[: op.n_states])
        known: dict[int, Variable] = {}
        for node, own in zip(group, positions, strict=True):
            assert isinstance(node.op, Scan)
            _, rows = node.op.split_outputs(_joined(node.op.body, op.body.inputs, known, numbering))
            own[op.n_states :] = range(len(outputs), len(outputs) + len(rows))
            outputs += rows
        op = op.with_graphs([Graph(op.body.inputs, [*outputs, *([op.body.outputs[-1]] if op.until else [])])])
    assumed = reduce(and_, (node.assumed for node in group))
    with inheriting(first.origin.joined(node.origin for node in group)), assuming(assumed):
        op = op.with_graphs([merge_loops(inner, numbering) for inner in op.graphs])
        merged = op.make_node(*(new.get(variable, variable) for variable in first.inputs))
    for node, own in zip(group, positions, strict=True):
        for output, position in zip(node.outputs, own, strict=True):
            merged.outputs[position].name = merged.outputs[position].name or output.name
            new.setdefault(output, merged.outputs[position])


def _joined(
    body: Graph, inputs: Sequence[Variable], known: dict[int, Variable], numbering: Numbering
) -> list[Variable]:
    """The body's outputs on `inputs`, reusing what `known` has of earlier bodies, so that no effect happens twice."""
    made = [output for node in body.nodes for output in node.outputs]
    numbers = numbering.of_graph(Graph(body.inputs, made))
    new = dict(zip(body.inputs, inputs, strict=True))
    new.update((variable, known[number]) for variable, number in zip(made, numbers, strict=True) if number in known)
    for node in body.nodes:
        if node.out not in new:
            rebuild(node, new)
    known.update((number, new.get(variable, variable)) for variable, number in zip(made, numbers, strict=True))
    return [new.get(variable, variable) for variable in body.outputs]


def prune_loops(graph: Graph) -> Graph:
    """Drop the stacks, states and inputs of loops, and the results and arguments of branches, that are not needed."""
    if not any(isinstance(node.op, Scan | Branch) for node in graph.nodes):
        return graph
    needed = set(graph.outputs)
    pruned: dict[Variable, Variable] = {}
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        if isinstance(node.op, Scan | Branch):
            with inheriting(node.origin), assuming(node.assumed):
                kept = (_pruned_loop if isinstance(node.op, Scan) else _pruned_branch)(node, needed)
            pruned.update(kept)
            node = next(iter(kept.values())).owner or node
        needed.update(node.inputs)

    new = {variable: variable for variable in graph.inputs}
    for node in graph.nodes:
        if kept := {output: pruned[output] for output in node.outputs if output in pruned}:
            smaller = next(iter(kept.values())).owner
            assert smaller is not None
            outputs = smaller.rebuilt([new.get(variable, variable) for variable in smaller.inputs]).outputs
            for old, output in kept.items():
                outputs[output.index].name = old.name
                new.setdefault(old, outputs[output.index])
        elif not needed.isdisjoint(node.outputs):
            rebuild(node, new)
    return with_outputs_from(graph, new)


def _pruned_loop(node: Apply, needed: set[Variable]) -> dict[Variable, Variable]:
    """The outputs of a smaller loop on the same outer variables, for those of `node` that are needed."""
    loop = Loop(node)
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
    assert smaller is not None and isinstance(smaller.op, Scan)
    outputs = smaller.rebuilt(smaller.inputs, smaller.op.with_graphs([prune_loops(smaller.op.body)])).outputs
    return {old: outputs[output.index] for old, output in kept.items()}


def _pruned_branch(node: Apply, needed: set[Variable]) -> dict[Variable, Variable]:
    assert isinstance(node.op, Branch)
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
