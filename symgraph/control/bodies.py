"""Cutting a region out of a graph to be the body of a loop or a branch, and questions about such a body."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from symgraph.graph import Apply, Constant, Graph, Nested, Primitive, Variable, substitute
from symgraph.ops.scan import Scan
from symgraph.ops.views import ShapeReader


def descendants(nodes: Iterable[Apply], sources: Iterable[Variable]) -> set[Variable]:
    """`sources` and what depends on them. `nodes` are in topological order."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def free_variables(nodes: Iterable[Apply], outputs: Sequence[Variable], inside: Container[Variable]) -> list[Variable]:
    """What `nodes` and `outputs` read from outside, other than constants, in a fixed order."""
    read = dict.fromkeys([*(variable for node in nodes for variable in node.inputs), *outputs])
    return [variable for variable in read if variable not in inside and not isinstance(variable, Constant)]


def closed(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Graph:
    """A copy of the graph from `inputs` to `outputs`, on new inputs that have no owner."""
    fresh = [variable.type(variable.name) for variable in inputs]
    return Graph(fresh, substitute(outputs, dict(zip(inputs, fresh, strict=True))))


def has_effects(node: Apply) -> bool:
    """Whether running the node, or anything inside it, does more than compute its outputs."""
    if isinstance(node.op, Nested):
        return any(has_effects(inner) for graph in node.op.graphs for inner in graph.nodes)
    return bool(getattr(node.op, "has_effects", False))


def varying(op: Scan) -> set[Variable]:
    """The variables of the body that may differ from step to step."""
    rows, states, _ = op.split_inputs(op.body.inputs)
    effects = [output for node in op.body.nodes if has_effects(node) for output in node.outputs]
    return descendants(op.body.nodes, [*rows, *states, *effects])


def ragged(op: Scan) -> set[Variable]:
    """The variables of the body whose shape may differ from step to step, such as `x[:t]`. They cannot be stacked."""
    rows, states, _ = op.split_inputs(op.body.inputs)
    changing = {*rows, *states}
    found: set[Variable] = set()
    for node in op.body.nodes:
        reads_ragged = not found.isdisjoint(node.inputs)
        if isinstance(node.op, ShapeReader):
            if reads_ragged:
                changing.update(node.outputs)
        elif has_effects(node) or not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
            if reads_ragged or not changing.isdisjoint(_deciding_shape(node)):
                found.update(node.outputs)
    return found


def _deciding_shape(node: Apply) -> Sequence[Variable]:
    """The inputs whose values may decide the outputs' shapes."""
    op = node.op
    if isinstance(op, Primitive) and type(op).output_shapes is not Primitive.output_shapes:
        return [node.inputs[position] for position in op.size_inputs(node)]
    return node.inputs
