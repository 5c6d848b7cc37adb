"""Cutting a region out of a graph to be the body of a loop or a branch, and questions about such a body."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from symgraph.graph import Apply, Constant, Graph, Primitive, Variable, substitute, toposort
from symgraph.ops.scan import Scan

_EXPENSIVE = 20  # the cost of an exp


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


def cut_out(changing: Sequence[Variable], results: Sequence[Variable]) -> tuple[Graph, list[Variable]]:
    """The closed graph of what depends on `changing`, and the outer variables that it takes as further inputs."""
    nodes = toposort(results)
    inside = descendants(nodes, changing)
    invariants = free_variables([node for node in nodes if node.out in inside], results, inside)
    return closed([*changing, *invariants], results), invariants


def is_expensive_function(node: Apply) -> bool:
    """Whether the node is elementwise, and costs more than storing its result and reading that back."""
    return (scalar := node.primitive.scalar) is not None and scalar.cost >= _EXPENSIVE


def has_effects(node: Apply) -> bool:
    """Whether running the node, or anything inside it, does more than compute its outputs."""
    op = node.primitive
    return any(has_effects(inner) for graph in op.graphs for inner in graph.nodes) if op.graphs else op.has_effects


def varying(op: Scan) -> set[Variable]:
    """The variables of the body that may differ from step to step."""
    rows, states, _ = op.split_inputs(op.body.inputs)
    effects = [output for node in op.body.nodes if has_effects(node) for output in node.outputs]
    return descendants(op.body.nodes, [*rows, *states, *effects])


def ragged(op: Scan) -> set[Variable]:
    """The variables of the body whose shape may differ from step to step, such as `x[:t]`. They cannot be stacked."""
    return _ragged(op, ())


def _ragged(op: Scan, invariants: Iterable[Variable]) -> set[Variable]:
    """`invariants` are those that an outer loop changes."""
    rows, states, _ = op.split_inputs(op.body.inputs)
    changing = {*rows, *states, *invariants}
    found: set[Variable] = set()
    for node in op.body.nodes:
        reads_ragged = not found.isdisjoint(node.inputs)
        if node.primitive.reads_only_shape:
            if reads_ragged:
                changing.update(node.outputs)
        elif has_effects(node) or not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
            if reads_ragged or not changing.isdisjoint(_deciding_shape(node, changing)):
                found.update(node.outputs)
    return found


def _deciding_shape(node: Apply, changing: Container[Variable]) -> Sequence[Variable]:
    """The inputs whose values may decide the outputs' shapes."""
    op = node.primitive
    if isinstance(op, Scan) and not op.until:
        fed = zip(op.body.inputs, node.inputs[1:], strict=True)
        return node.inputs if _ragged(op, [inner for inner, outer in fed if outer in changing]) else node.inputs[:1]
    if type(op).output_shapes is not Primitive.output_shapes:
        return [node.inputs[position] for position in op.size_inputs(node)]
    return node.inputs
