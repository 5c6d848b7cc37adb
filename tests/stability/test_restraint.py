"""What the rules must not do: hide a NaN, lose digits on ordinary inputs, add work, or slow down on deep graphs."""

from collections import Counter

import numpy as np
import pytest
from stability.formulas import computed_results, symbolic, true_results

import symgraph
import symgraph.tensor as T
from symgraph.graph import Graph
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.reduction import Reduce
from symgraph.rewrites.engine import rewrite
from symgraph.rewrites.pipeline import Settings, prepare
from symgraph.rewrites.stability import STABILITY_RULES
from symgraph.rewrites.stability.queries import Analysis

AS_WRITTEN = symgraph.Mode(optimizer="None")


@pytest.mark.parametrize(
    ("formula", "inputs"),
    [
        ("log(w * exp(x))", {"w": -1, "x": 800}),
        ("log(sum(w * exp(x)))", {"w": [1, -2], "x": [800, 800]}),
        ("log(exp(a) - exp(b))", {"a": 1, "b": 2}),
        ("log(1 - exp(x))", {"x": 1e-10}),
        ("log(prod(x))", {"x": [2, -3]}),
        ("log(x ** 3)", {"x": -2}),
        ("log(x ** y)", {"x": -2, "y": 0.5}),
        ("log(gamma(x))", {"x": -0.5}),
        ("sqrt(x) ** 2", {"x": -1}),
        ("exp(log(x))", {"x": -1}),
        ("expm1(log1p(x))", {"x": -2}),
        ("sqrt(-exp(x))", {"x": -800}),
        ("w * exp(x) / sum(w * exp(x))", {"w": [0, 0], "x": [1, 2]}),
        ("exp(x) / sum(exp(x))", {"x": [-np.inf, -np.inf]}),
        ("exp(x) / exp(x)", {"x": -np.inf}),
        ("log(sum(w * exp(x)))", {"w": [0, 1], "x": [np.nan, 1]}),
        ("log(sum(w * exp(x)))", {"w": [0, 1], "x": [np.inf, 1]}),
        ("mean(x * x) - mean(x) ** 2", {"x": []}),
        ("x / sqrt(sum(x * x))", {"x": [0, 0]}),
    ],
)
def test_a_true_nan_stays(formula, inputs):
    assert np.isnan(computed_results(formula, inputs, "float32", 0)[0]).all()


@pytest.mark.parametrize(
    ("formula", "inputs", "expected"),
    [
        ("log(exp(a) - exp(b))", {"a": -np.inf, "b": -np.inf}, -np.inf),
        ("log(exp(a) + exp(b))", {"a": -np.inf, "b": -np.inf}, -np.inf),
        ("log(exp(a) + exp(b))", {"a": np.inf, "b": np.inf}, np.inf),
        ("log(sum(exp(x)))", {"x": []}, -np.inf),
        ("log(prod(x))", {"x": []}, 0),
        ("log(prod(x))", {"x": [0, -2]}, -np.inf),
        ("log(x ** y)", {"x": -2, "y": 2}, np.log(4)),
        ("log(x ** y)", {"x": 0, "y": 0}, 0),
        ("(x ** y) ** -0.5", {"x": 1, "y": np.inf}, 1),
        ("sqrt(x ** y)", {"x": -0.0, "y": -np.inf}, np.inf),
        ("log(prod(softmax(x) ** y))", {"x": [-np.inf, 0], "y": [0, 1]}, 0),
        ("log(1 - p + eps)", {"p": 1, "eps": 2**-40}, -40 * np.log(2)),
        ("log(1 - sigmoid(x) + 2**-40)", {"x": 200}, -40 * np.log(2)),
        ("log(1 + 2**-20 + exp(x))", {"x": -200}, np.log1p(2**-20)),
        ("(1 + x) - 1", {"x": 1e-10}, 0),
        ("(a * exp(x)) * (b * exp(x))", {"a": 1e30, "b": 1e30, "x": -69}, 1e60 * np.exp(-138)),
        ("sum(x * x) - sum(x) ** 2", {"x": [1, 2]}, -4),
        ("arccosh(cosh(x))", {"x": -2}, 2),
    ],
)
def test_a_right_result_stays(formula, inputs, expected):
    np.testing.assert_allclose(computed_results(formula, inputs, "float32", 0)[0], expected, rtol=1e-5)


def test_gradient_at_a_zero_factor():
    results = computed_results("prod(a) / prod(b)", {"a": [0, 3, 2], "b": [2, 2, 1]}, "float32", 1)
    np.testing.assert_allclose(results[1], np.array([1.5, 0, 0]) / 2)
    results = computed_results("log(sum(w * exp(x)))", {"w": [0, 1], "x": [801, 800]}, "float32", 1)
    np.testing.assert_allclose(results[1], np.array([np.e, 1]) / 2, rtol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        *[
            "log(1 + exp(x))",
            "log(exp(x) + 1e-8)",
            "1 / (1 + exp(-x))",
            "exp(x) / exp(y)",
            "log(cosh(x))",
            "1 + tanh(x)",
        ],
        *["(exp(x) - exp(-x)) / (exp(x) + exp(-x))", "sigmoid(x) / sigmoid(y)", "sigmoid(x) ** 0.3", "2 ** x - 1"],
        *[
            "log(erfc(x))",
            "exp(x) / sum(exp(x))",
            "log(sum(y * y * exp(x)))",
            "sqrt(x * x + y * y)",
            "prod(x) / prod(y)",
        ],
        *["y / exp(x)", "log(0.3 * sigmoid(x) + 0.7 * sigmoid(y))", "gamma(x * x) / gamma(y * y)"],
    ],
)
def test_ordinary_inputs_keep_their_digits(formula):
    """The worst error is no more than two roundings above that of the formula as written."""
    rng = np.random.default_rng(0)
    inputs = {name: rng.uniform(-3, 3, 24).astype("float32") for name in "xy" if name in formula.replace("exp", "")}
    (truth,) = true_results(formula, inputs, 0)
    errors = [
        np.abs(computed_results(formula, inputs, "float32", 0, mode)[0] / truth - 1) for mode in (None, AS_WRITTEN)
    ]
    assert errors[0].max() <= errors[1].max() + 2 * np.finfo("float32").eps


def work(inputs, outputs, excluding=()):
    """The expensive scalar functions and the reductions that run over whole matrices."""
    graph = prepare(Graph(inputs, outputs), Settings(excluding=excluding)).final
    over_matrices = [node for node in graph.nodes if any(x.broadcastable == (False, False) for x in node.inputs)]
    return Counter(
        str(node.op)
        for node in over_matrices
        if isinstance(node.op, Reduce) or (isinstance(node.op, Elemwise) and node.op.scalar.cost > 4)
    )


@pytest.mark.parametrize("softmax", [T.nnet.softmax, lambda x: T.exp(x) / T.exp(x).sum(axis=1, keepdims=True)])
def test_cross_entropy_costs_one_exp_and_two_reductions(softmax):
    x, labels = T.fmatrix("x"), T.ivector("labels")
    cost = -T.log(softmax(x)[T.arange(labels.shape[0]), labels]).mean()
    assert work([x, labels], [cost, T.grad(cost, x)]) == {"exp": 1, "max{1}": 1, "sum{1}": 1}


@pytest.mark.parametrize(
    "formula",
    [
        "dot(exp(x), y) / sum(exp(x), 1, keepdims=True)",
        "dot(y[0], exp(x)) / sum(exp(x), 0)",
        "sum(y * exp(x), 1) / sum(exp(x), 1)",
        "(lambda e: e / sum(e, 1, keepdims=True))(exp(x) * y)",
        "(lambda e: dot(e, y) / sum(e, 1)[:, None])(exp(x) * (y > 0))",
    ],
)
def test_a_weighted_average_takes_its_exponentials_once(formula):
    inputs, result = symbolic(formula, {"x": [[0]], "y": [[0]]}, "float32")
    found = work(inputs, [result, T.grad(result.sum(), inputs[0])])
    exponentials = sum(found[name] for name in ("exp", "weighted_share", "times_exp", "product_times_exp"))
    assert exponentials == found["max{0}"] + found["max{1}"] == 1


@pytest.mark.parametrize(
    "formula",
    [
        "(x - mean(x, 1, keepdims=True)) / sqrt(mean(sqr(x - mean(x, 1, keepdims=True)), 1, keepdims=True) + 1e-5)",
        "x / (1 - 0.9 ** t) / (sqrt((0.999 * y + 0.001 * x ** 2) / (1 - 0.999 ** t)) + 1e-8)",
        "sigmoid(x) * tanh(sigmoid(y) * x + sigmoid(-x) * tanh(y))",
        "exp(-sqrt(sum((x - y) ** 2, axis=1)))",
        "y * log(softmax(x) + 1e-8) + (1 - y) * log(1 - softmax(x) + 1e-8)",
        "log(sum(exp(x - max(x, axis=1, keepdims=True)), axis=1))",
        "sqrt(mean((exp(x) - y) ** 2))",
        "dot(softmax(x), y) * exp(y)",
    ],
)
def test_everyday_formulas_gain_no_work(formula):
    inputs, result = symbolic(formula, {"x": [[0]], "y": [[0]], "t": 0}, "float32")
    outputs = [result, T.grad(result.sum(), inputs[0])]
    assert work(inputs, outputs) <= work(inputs, outputs, excluding=("stabilize",))


@pytest.mark.parametrize(
    "step",
    [
        lambda total, x: total * T.nnet.sigmoid(x) + T.exp(x),
        lambda total, x: (0.3 * total + 0.5 * total).T,
        lambda total, x: T.switch(x > 0, 0.3 * total, 0.7 * total),
        lambda total, x: total + x * x,
    ],
)
def test_deep_graphs_take_a_bounded_number_of_queries_per_node(step, monkeypatch):
    analysis = Analysis()
    monkeypatch.setattr(Analysis, "of", lambda context: analysis)
    x = T.fmatrix("x")
    total = T.exp(x)
    for _ in range(400):
        total = step(total, x)
    graph = Graph([x], [T.log(total), T.sqrt(total), 1 - total])
    assert len(rewrite(graph, STABILITY_RULES).nodes) < 30 * len(graph.nodes)
    assert len(analysis._answers) < 100 * len(graph.nodes)


def test_a_variable_that_grad_names_is_not_looked_behind():
    x = T.dvector("x")
    p = T.nnet.sigmoid(x)
    cost = T.log(p).sum()
    of_p, of_x = symgraph.function([x], [T.grad(cost, p), T.grad(cost, x)], mode="fast_compile")([0, -800])
    assert of_p[0] == 2
    np.testing.assert_allclose(of_x, [0.5, 1])
