"""On ordinary inputs, the rules change nothing but rounding: not a value, a gradient, a shape or a NaN."""

import random

import numpy as np
import pytest
from stability.formulas import symbolic

import symgraph
import symgraph.tensor as T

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


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_rules_keep_the_meaning(first_seed):
    for seed in range(first_seed, first_seed + 50):
        check_random_formula(seed)
