"""Evaluating nodes and graphs with NumPy: the meaning that every back end must match."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symgraph.graph.dtypes import computable
from symgraph.graph.errors import MissingInputError, blame, blame_call, describe
from symgraph.graph.op import Apply
from symgraph.graph.traversal import Graph
from symgraph.graph.types import MAX_ELEMENTS
from symgraph.graph.variable import Constant, Variable

NodeEvaluator = Callable[[Apply, Sequence[np.ndarray]], Sequence[np.ndarray]]


def evaluate_node(node: Apply, values: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The node's results, which may be views of `values`. The caller chooses NumPy's error state."""
    op = node.primitive
    try:
        if op.is_foreign:
            return _perform(node, values)
        op.output_shapes(node, [value.shape for value in values], [int(values[i]) for i in op.size_inputs(node)])
        results = op.evaluate(node, *(values if op.keeps_half else map(computable, values)))
        if not isinstance(results, list):
            results = [results]
        arrays = [np.asarray(result, output.dtype) for result, output in zip(results, node.outputs, strict=True)]
        for array in arrays:
            if array.size > MAX_ELEMENTS:
                raise MemoryError(f"A tensor of shape {array.shape} is too big: the limit is 2**40 elements.")
        return arrays
    except Exception as error:
        blame(error, node, [value.shape for value in values])
        raise


def evaluate_past_failure(
    node: Apply, values: Sequence[np.ndarray], evaluate: NodeEvaluator = evaluate_node
) -> tuple[Sequence[np.ndarray], Exception | None]:
    """The node's results, in which a factorisation that failed is NaN, and the error that it would have raised."""
    try:
        return evaluate(node, values), None
    except np.linalg.LinAlgError as error:
        if (results := node.primitive.evaluate_failing(node, *values)) is None:
            raise
        return results, error


def _perform(node: Apply, values: Sequence[np.ndarray]) -> list[np.ndarray]:
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    # Copies, because users' ops may write to their inputs or keep what they return.
    node.op.perform(node, [value.copy() for value in values], storage)
    results = []
    for (result,), output in zip(storage, node.outputs, strict=True):
        try:
            results.append(output.type.filter(result, allow_downcast=True).copy())
        except TypeError as error:
            raise TypeError(f"Output {output.index} of {node.op}.perform is wrong: {error}") from None
    return results


def evaluate_graph(
    graph: Graph, arguments: Sequence[np.ndarray], evaluate: NodeEvaluator = evaluate_node
) -> list[np.ndarray]:
    """The graph's outputs, which may be views of `arguments`. A value is dropped after its last use."""
    values = dict(zip(graph.inputs, arguments, strict=True))
    kept = set(graph.outputs)
    dropped: dict[Variable, Any] = {}  # their shapes, for errors

    def value_of(variable: Variable) -> np.ndarray:
        if variable in values:
            return values[variable]
        if isinstance(variable, Constant):
            return variable.data
        raise MissingInputError(f"The graph needs {describe(variable)}, which is not one of its inputs.")

    with np.errstate(all="ignore"):
        for node in graph.nodes:
            try:
                values.update(zip(node.outputs, evaluate(node, [value_of(v) for v in node.inputs]), strict=True))
            except ValueError as error:
                blame_call(error, node, graph.nodes, dropped | {v: getattr(a, "shape", ()) for v, a in values.items()})
                raise
            for variable in node.inputs:
                if graph.readers[variable][-1] is node and variable not in kept and variable in values:
                    dropped[variable] = getattr(values.pop(variable), "shape", ())
    return [value_of(variable) for variable in graph.outputs]
