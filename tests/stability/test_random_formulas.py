"""On ordinary inputs, the rules change nothing but rounding: not a value, a gradient, a shape or a NaN."""

import random
import re

import numpy as np
import pytest
from stability.formulas import SYMBOLIC, symbolic

import symgraph
import symgraph.tensor as T
from symgraph.graph import Graph, evaluate_graph
from symgraph.rewrites.engine import rewrite
from symgraph.rewrites.stability import STABILITY_RULES

FUNCTIONS = "exp exp exp sigmoid sigmoid log log softplus tanh cosh sinh erf erfc expm1 log1p sqrt sqr cos abs".split()
PATTERNS = [
    *(f"{name}(@)" for name in FUNCTIONS),
    *["(@ + @)", "(@ - @)", "(@ * @)", "(@ * @)", "(@ / @)", "(@ / @)", "(1 - @)", "(1 - @)", "(@ + 1)", "(@ - 1)"],
    *["(-@)", "(2 * @)", "(@ / -3)", "(0.5 + @)", "(1 / @)", "(@ ** 2)", "(@ ** 3)", "(@ ** -0.5)", "(@ ** @)"],
    *["(2 ** @)", "maximum(@, @)", "switch(x > 0, @, @)", "switch(y > 0, @, 0)", "(@ + 0 * x).T", "softmax(@ + y)"],
    *[f"{name}(@ * exp(x), axis=1, keepdims=True)" for name in ("sum", "mean", "prod", "max")],
    *["sum(exp(x) * @)", "dot(@ * sigmoid(x), exp(y) * @)", "dot(exp(x) * @, v)", "cumsum(exp(y) * @, axis=0)"],
    *[
        "cumprod(sigmoid(y) * @, axis=1)",
        "(@ * exp(y))[[2, 0, 0]]",
        "(sigmoid(x) * @)[::-1]",
        "sum(sqr(@ + x), axis=0)",
    ],
]


def random_formula(rng, depth):
    if depth == 0:
        return rng.choice("xxyyvs")
    first, *rest = rng.choice(PATTERNS).split("@")
    return first + "".join(random_formula(rng, rng.choice([depth - 1, depth - 1, depth // 2])) + text for text in rest)


def outputs_of(formula, inputs, dtype, optimizer):
    variables, value = symbolic(formula, inputs, dtype)
    with symgraph.config.change_flags(floatX=dtype, cc=""):
        gradients = T.grad(T.sin(value).sum(), variables, disconnected_inputs="ignore")
        mode = symgraph.Mode(optimizer=optimizer)
        function = symgraph.function(variables, [value, *gradients], mode=mode, on_unused_input="ignore")
    return function(*(np.asarray(given, dtype) for given in inputs.values()))


def check_random_formula(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    formula = rng.choice(["log(@)", "log(@)", "@", "(1 - @)", "sqrt(@)"]).replace("@", random_formula(rng, 3))
    shapes = {"x": (3, 3), "y": (3, 3), "v": (3,), "s": ()}
    inputs = {name: numbers.uniform(-1.5, 1.5, shape) for name, shape in shapes.items()}
    written = outputs_of(formula, inputs, "float64", "None")
    nudged = outputs_of(formula, {name: x * (1 + 1e-13) for name, x in inputs.items()}, "float64", "None")
    rewritten = outputs_of(formula, inputs, "float64", "fast_run")
    for position, (before, near, after) in enumerate(zip(written, nudged, rewritten, strict=True)):
        assert (after.shape, after.dtype) == (before.shape, before.dtype), formula
        # Where the formula as written is itself lost to rounding, it says nothing about the rules.
        with np.errstate(invalid="ignore"):
            is_sound = np.abs(before - near) <= 1e-9 * np.abs(before)
        if position == 0 or np.isfinite(written[0]).all():
            np.testing.assert_allclose(after[is_sound], before[is_sound], 1e-6, 1e-9, err_msg=f"{position} {formula}")
    assert not np.isfinite(rewritten[0][np.isnan(written[0])]).any(), formula


@pytest.mark.parametrize("first_seed", range(0, 150, 50))
def test_rules_keep_the_meaning(first_seed):
    for seed in range(first_seed, first_seed + 50):
        check_random_formula(seed)


def check_mixed_types(seed):
    """Also: a second pass finds nothing more to do."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    formula = rng.choice(["log(@)", "@", "(1 - @)"]).replace("@", random_formula(rng, 3))
    types = {"x": T.fmatrix, "y": T.dmatrix, "v": T.bvector, "s": rng.choice([T.frow, T.dcol, T.fscalar])}
    variables = {name: make(name) for name, make in types.items()}
    one = rng.choice([1, np.ones((1, 1), "float32"), T.ones_like(variables["x"])])
    graph = Graph(
        variables.values(),
        [eval(re.sub(r"(?<![=\w.-])1\b(?!\.)", "one", formula), {**SYMBOLIC, **variables, "one": one})],
    )
    rewritten, log = rewrite(graph, STABILITY_RULES), []
    rewrite(rewritten, STABILITY_RULES, log)
    assert not log, f"{log[0].rule} {formula}"
    arguments = [
        numbers.uniform(0.3, 2.2, [1 if unit else 3 for unit in v.broadcastable]).astype(v.dtype) for v in graph.inputs
    ]
    (before,), (after,) = evaluate_graph(graph, arguments), evaluate_graph(rewritten, arguments)
    assert (after.shape, after.dtype) == (before.shape, before.dtype), formula
    is_ordinary = np.abs(before) < 5
    np.testing.assert_allclose(after[is_ordinary], before[is_ordinary], 1e-2, 1e-2, err_msg=formula)


def test_mixed_dtypes_and_broadcasting():
    for seed in range(300):
        check_mixed_types(seed)
