"""A simplified graph must give what the graph as written gives, errors included, and do less."""

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.graph import Graph, evaluate_graph
from symgraph.rewrites.pipeline import Settings, prepare

SPECIAL = [0, -0.0, 1, -1, 2.5, -3.5, 1e-30, 1e30, np.inf, -np.inf, np.nan]


def prepared(inputs, outputs, excluding=()):
    outputs = outputs if isinstance(outputs, list) else [outputs]
    return prepare(Graph(inputs, outputs), Settings(excluding=("stabilize", *excluding)))


def ops(inputs, outputs):
    return [str(node.op) for node in prepared(inputs, outputs).final.nodes]


def assert_same(inputs, outputs, *arguments, rtol=0.0, atol=0.0, excluding=()):
    stages = prepared(inputs, outputs, excluding)
    arrays = [np.asarray(value, variable.dtype) for value, variable in zip(arguments, inputs, strict=True)]
    assert [v.type for v in stages.final.outputs] == [v.type for v in stages.written.outputs]
    for got, wanted in zip(evaluate_graph(stages.final, arrays), evaluate_graph(stages.written, arrays), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol, strict=True)


# Each maps two matrices of one shape to a third.
STEPS = [
    lambda a, b: a * 1 + 0,
    lambda a, b: -(-a) / -1,  # noqa: B002
    lambda a, b: a + -b,
    lambda a, b: -a - -b,
    lambda a, b: (-a) * (-b),
    lambda a, b: -a * 3,
    lambda a, b: a * 0 + (b - b),
    lambda a, b: a / 8 + b,
    lambda a, b: T.tanh(a) * b,
    lambda a, b: abs(-a) ** 2,
    lambda a, b: a.T.T,
    lambda a, b: a.dimshuffle("x", 1, 0).dimshuffle(2, 1),
    lambda a, b: a[:][0:, ::1][::-1],
    lambda a, b: a.flatten().reshape(b.shape),
    lambda a, b: a.reshape((a.shape[0], -1)),
    lambda a, b: T.ones_like(a) * b,
    lambda a, b: T.exp(T.zeros_like(a) + b[0, 0] / 9),
    lambda a, b: T.alloc(a[0], b.shape[0], b.shape[1]) * b[-1],
    lambda a, b: T.alloc(a[:, 0][:, None], *b.shape) - b,
    lambda a, b: T.ones_like(a).T.T / a.shape[1].astype(a.dtype),
    lambda a, b: a * T.prod(b[1:, :-1].shape).astype(a.dtype),
    lambda a, b: a * T.concatenate([a, b[-2:]])[1:7].shape[0].astype(a.dtype),
    lambda a, b: T.switch(~(a > b), a, T.switch(a > b, b, 0)),
    lambda a, b: T.switch(1, a[0], b),
    lambda a, b: a.astype("float64").astype(a.dtype),
    lambda a, b: a.astype("float32").astype(a.dtype),
    lambda a, b: a.mean(0, keepdims=True).sum(0) + b,
    lambda a, b: T.dot(T.dot(a, b.T), a) / 16,
    lambda a, b: a - 2 * T.inc_subtensor(T.zeros_like(a)[[0, -1]], b[0]),
    lambda a, b: T.inc_subtensor(T.zeros_like(a)[1:], b[:-1]) + a,
    lambda a, b: T.concatenate([a[:, :1] * 2, T.tanh(a[:, 1:3]), -a[:, 3:]], 1),
    lambda a, b: b * a[T.arange(b.shape[0]), b.argmax(1)][:, None],
    lambda a, b: T.set_subtensor(T.zeros_like(a)[T.arange(b.shape[0]), b.argmin(1)], b[:, 0]).sum(1)[:, None] + a,
]


def random_graph(rng, dtype):
    inputs = [T.matrix(dtype=dtype) for _ in range(2)]
    variables = list(inputs)
    for _ in range(5):
        first, second = variables[-1], variables[rng.integers(len(variables))]
        variables.append(STEPS[rng.integers(len(STEPS))](*[first, second][:: rng.choice([1, -1])]))
    return inputs, variables[-1]


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_keep_their_values_to_the_bit(seed):
    rng = np.random.default_rng(seed)
    for dtype in ["float32", "float64"] * 8:
        inputs, result = random_graph(rng, dtype)
        shape = rng.integers(2, 6, 2)
        values = [np.where(rng.random(shape) < 0.2, rng.choice(SPECIAL, shape), rng.normal(size=shape)) for _ in inputs]
        assert_same(inputs, [result, result.shape], *values, excluding=["power_to_products"])


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_keep_their_gradients(seed):
    rng = np.random.default_rng(100 + seed)
    for _ in range(8):
        inputs, result = random_graph(rng, "float64")
        gradients = symgraph.grad(T.sin(result).mean(), inputs, disconnected_inputs="ignore")
        shape = rng.integers(2, 6, 2)
        assert_same(inputs, gradients, *rng.uniform(-1, 1, (2, *shape)), rtol=1e-9, atol=1e-12)


def test_alloc_still_stretches_an_axis_that_happens_to_have_length_one():
    a, b = T.dmatrix(), T.dmatrix()
    assert_same([a, b], [T.alloc(a, *b.shape) * b, T.exp(T.alloc(a, *b.shape)).T], [[1], [2]], np.ones((2, 3)))


def test_nan_is_never_hidden():
    x = T.fvector()
    results = evaluate_graph(prepared([x], [x * 0, x / x, x - x]).final, [np.float32([np.nan, np.inf])])
    assert np.isnan(results).all()


def test_neutral_work_vanishes():
    x = T.fmatrix()
    assert ops([x], (-(-x) * T.ones_like(x) + T.zeros_like(x)).T.T[:].reshape(x.shape) ** 1) == []  # noqa: B002
    column = T.fcol()
    assert ops([column], column.dimshuffle(0, "x")) == []


@pytest.mark.parametrize("power", [-4, -3, -2, -1.5, -1, -0.5, 0.5, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8])
def test_small_powers_are_products_within_4_ulp(power):
    x = T.fvector()
    assert "pow" not in ops([x], x**power)
    values = np.concatenate([SPECIAL[:-2], [np.nan], np.geomspace(1e-44, 3e38, 4000)])
    assert_same([x], x**power, values, rtol=4 * 2.0**-23, atol=1e-44)


def test_integer_powers_keep_their_meaning():
    n = T.bvector()
    assert_same([n], [n**-1, n**3, n**0.5, n / 4, n * -1, n * -1.0], [-128, -1, 1, 2, 100], rtol=1e-6)


def test_only_an_exact_reciprocal_replaces_a_division():
    x = T.fvector()
    assert [ops([x], x / np.float32(divisor)) for divisor in (4, 3, 2.0**-140)] == [["mul"], ["true_div"], ["true_div"]]


def test_constants_fold_but_not_into_big_ones():
    x = T.dvector()
    assert ops([x], x + T.exp(T.constant(2.0)) * 3) == ["add"]
    assert ops([], T.exp(T.ones((1000, 1000)))) == ["alloc"]


def test_an_error_among_constants_waits_for_the_call():
    final = prepared([], T.constant(1) // T.constant(0)).final
    with pytest.raises(ZeroDivisionError):
        evaluate_graph(final, [])


def test_a_shape_needs_no_values():
    x, w = T.fmatrix(), T.fmatrix()
    y = x
    for _ in range(100):
        y = T.tanh(T.dot(y, w))
    assert ops([x, w], y.sum(1).shape[0]) == ["shape[0]"]


def test_a_shape_error_survives_the_removal_of_a_broadcast():
    x, y = T.fvector(), T.fvector()
    for result in (T.ones_like(x) * y, T.zeros_like(x) + y, T.switch(1, y, x), y + T.inc_subtensor((x * 0)[0], 1)):
        with pytest.raises(ValueError, match="Shapes differ"):
            evaluate_graph(prepared([x, y], result).final, [np.ones(2, "float32"), np.ones(3, "float32")])


def test_the_gradient_of_a_mean_divides_once():
    x = T.fmatrix()
    final = prepared([x], symgraph.grad(T.exp(x).mean(), x)).final
    assert [node.out.ndim for node in final.nodes if str(node.op) == "true_div"] == [0]


def test_sparse_descent_touches_only_its_rows():
    table, rows, rate = T.fmatrix(), T.ivector(), T.fscalar()
    cost = T.sqr(table[rows]).sum() + table[rows + 1].sum()
    new_table = table - rate * symgraph.grad(cost, table)
    node = prepared([table, rows, rate], new_table).final.outputs[0].owner
    assert str(node.op) == "inc_take" and node.inputs[0] is table
    assert_same([table, rows, rate], new_table, np.arange(10).reshape(5, 2), [0, 3, 0], 0.25)


def test_a_factor_that_is_not_finite_still_reaches_the_zeros():
    x, factor = T.fvector(), T.fscalar()
    sparse = T.inc_subtensor(T.zeros_like(x)[[0]], 1)
    for scaled in (factor * sparse, np.float32(np.inf) * sparse, sparse / np.float32(0)):
        assert_same([x, factor], x + scaled, [1, 2], np.inf)


def test_gradients_of_slices_that_tile_are_joined():
    z = T.dmatrix()
    gradient = symgraph.grad((T.tanh(z[:, :2]) * z[:, 2:4]).sum() + T.exp(z[:, 4:]).sum(), z)
    assert "concatenate{1}" in ops([z], gradient)
    assert "inc_slice" not in " ".join(ops([z], gradient))
    for width in (4, 7):
        assert_same([z], gradient, np.linspace(0, 1, 2 * width).reshape(2, width))


def test_picking_labels_has_a_one_hot_gradient():
    scores, labels = T.dmatrix(), T.ivector("labels")
    gradient = symgraph.grad(scores[T.arange(labels.shape[0]), labels].mean(), scores)
    assert "inc_take" not in ops([scores, labels], gradient)
    for chosen in ([2, -1, 0], [1], []):
        assert_same([scores, labels], [gradient, gradient.sum(1)], np.ones((3, 4)), chosen)
    for chosen in ([0, 4, 0], [0, -5, 0], [0, 0, 0, 0]):
        with pytest.raises(IndexError):
            evaluate_graph(prepared([scores, labels], gradient).final, [np.ones((3, 4)), np.int32(chosen)])


def test_the_gradient_of_a_transposed_weight_is_written_in_place():
    x, w = T.dmatrix(), T.dmatrix()
    gradient = symgraph.grad(T.tanh(T.dot(x, w.T)).sum(), w)
    assert ops([x, w], gradient)[-1] == "dot"
    assert_same([x, w], gradient, np.ones((2, 3)), np.linspace(0, 1, 12).reshape(4, 3), rtol=1e-14)
