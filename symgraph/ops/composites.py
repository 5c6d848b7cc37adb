"""Ops that are defined by their expansion alone."""

from __future__ import annotations

from symgraph.graph import Apply, Constant, Graph, Op, Primitive, Variable, inheriting, locate
from symgraph.ops.views import conform


def is_composite(node: Apply) -> bool:
    """Whether everything about the op is to be found out from its expansion."""
    kind = type(node.primitive)
    return (kind.expands_early or kind.reads is Primitive.reads) and kind.expand is not Primitive.expand


def has_gradient(op: Op) -> bool:
    return type(op).L_op is not Op.L_op or hasattr(op, "grad")


def is_only_expansion(node: Apply) -> bool:
    """Whether the op is composite and has no gradient of its own, so that its expansion can replace it anywhere."""
    return is_composite(node) and not has_gradient(node.op)


def expansion_graph(node: Apply) -> Graph:
    """The expansion of a node, on stand-ins for those of its inputs that are not constants."""
    inputs = [x if isinstance(x, Constant) else x.type(x.name) for x in node.inputs]
    return Graph(inputs, expansion_of(node.rebuilt(inputs)))


def expansion_of(node: Apply) -> list[Variable]:
    """The expansion of such a node, with its origin and the types of its outputs."""
    with inheriting(node.origin):
        results = node.primitive.expand(node)
        ranks = [result.ndim for result in results] if isinstance(results, list | tuple) else None
        if results is None or ranks != [output.ndim for output in node.outputs]:
            raise TypeError(
                f"The expand of {node.op} must return a list with a variable for each of its outputs, "
                f"{[output.type for output in node.outputs]}, but returned {results!r}.{locate(node.origin)}"
            )
        return [conform(result, output.type) for result, output in zip(results, node.outputs, strict=True)]
