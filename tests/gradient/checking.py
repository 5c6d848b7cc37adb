"""Running graphs on NumPy, and comparing derivatives with finite differences."""

import numpy as np

import symgraph.tensor as T
from symgraph.gradient import grad
from symgraph.graph import Graph, evaluate_graph
from symgraph.rewrites.pipeline import Settings, prepare


def variable_for(value):
    value = np.asarray(value)
    return T.TensorType(value.dtype, [length == 1 for length in value.shape])()


def prepared(inputs, outputs):
    return prepare(Graph(inputs, outputs), Settings())


def run(inputs, outputs, *values):
    """The outputs' values, which must be the same as written and fully rewritten."""
    stages, arrays = prepared(inputs, outputs), [np.asarray(x, v.dtype) for x, v in zip(values, inputs, strict=True)]
    written, final = evaluate_graph(stages.written, arrays), evaluate_graph(stages.final, arrays)
    for output, before, after in zip(outputs, written, final, strict=True):
        assert before.dtype == after.dtype == output.dtype
        assert before.shape == after.shape
        tolerance = 1e-5 if output.dtype == "float32" else 1e-10
        np.testing.assert_allclose(after, before, rtol=tolerance, atol=tolerance)
    return final


def check_derivatives(function, *values, order=2):
    """Each derivative up to `order`, along random directions, against central differences of the one before."""
    rng = np.random.default_rng(0)
    values = [np.asarray(value, float) for value in values]
    inputs = [variable_for(value) for value in values]
    results = function(*inputs)
    results = results if isinstance(results, list) else [results]
    for _ in range(order):
        shapes = [result.shape for result in run(inputs, results, *values)]
        cost = sum(T.sum(T.sin(result + rng.normal(size=shape))) for result, shape in zip(results, shapes, strict=True))
        results = grad(cost, inputs, disconnected_inputs="ignore")
        written = prepared(inputs, [cost]).written
        for position, gradient in enumerate(run(inputs, results, *values)):
            assert gradient.shape == values[position].shape
            direction = 1e-6 * rng.uniform(0.5, 1.5, gradient.shape) * rng.choice([-1, 1], gradient.shape)
            above, below = (
                evaluate_graph(written, [*values[:position], np.asarray(moved), *values[position + 1 :]])[0]
                for moved in (values[position] + direction, values[position] - direction)
            )
            np.testing.assert_allclose(np.sum(gradient * direction), (above - below) / 2, rtol=1e-5, atol=1e-12)


def all_nodes(graph):
    for node in graph.nodes:
        yield node
        for inner in getattr(node.op, "graphs", ()):
            yield from all_nodes(inner)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)
