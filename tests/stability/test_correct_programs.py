"""Programs that are right as written, and that a careless rule would break or blur."""

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T

inf, nan = np.inf, np.nan
PROGRAMS = {}
sigmoid, softmax = T.nnet.sigmoid, T.nnet.softmax


def program(**inputs):
    def register(build):
        PROGRAMS[build.__name__] = (build, {name: np.asarray(value, "float64") for name, value in inputs.items()})
        return build

    return register


def with_slopes(value, *wrt):
    return [value, *T.grad(value.sum(), list(wrt))]


@program(x=[[1, 2, 0.5], [0, -1, 3]], w=[2, -0.1, 1])
def negative_mixture_weights(x, w):
    return with_slopes(T.log(T.dot(T.exp(x), w)) + T.log((w * T.exp(x)).sum(axis=1)), x, w)


@program(x=[1, 2, 3], w=[0.5, 0, 0.5])
def slope_of_a_zero_weight(x, w):
    return with_slopes(T.log(T.sum(w * T.exp(x))), x, w)


@program(x=[1, 2], a=[-2, -3], b=[-1, -5])
def two_negative_factors(x, a, b):
    return with_slopes(T.log(a * sigmoid(x) * b) + T.log(a * T.exp(x) / b) + T.log((a * T.exp(x)) ** 2), x, a)


@program(x=[[1, -inf, 2], [-inf, -inf, 0]])
def infinite_masks(x):
    e = T.exp(x)
    return with_slopes(T.log(e.sum(axis=1)) + (e / e.sum(axis=1, keepdims=True))[:, 2], x)


@program(a=[-inf, 0, 0], b=[0, -inf, -inf], c=[1, -inf, 0])
def share_among_masked_terms(a, b, c):
    return with_slopes(T.exp(a) / (T.exp(a) + T.exp(b) + T.exp(c)), a, b, c)


@program(x=[[-inf, -inf], [inf, 0], [nan, 1]])
def rows_with_no_finite_peak(x):
    return [T.log(T.exp(x).sum(axis=1)), T.log(T.exp(x[:, 0]) + T.exp(x[:, 1])), T.log(T.exp(x).cumsum(axis=1))]


@program(x=[1, 2], w=[-1, -2])
def log_of_a_negative_stays_nan(x, w):
    return [T.log(w * T.exp(x)), T.log(sigmoid(x) - 1), T.log(1 - T.exp(x)), T.log(T.sum(w * softmax(x[None])))]


@program(x=[-1, -2, 3])
def roots_of_negatives_stay_nan(x):
    return [T.exp(T.log(x)), T.sqrt(x) ** 2, T.log(T.exp(T.log(x))), T.exp(2 * T.log(x)), x * T.log(x)]


@program(x=[nan, 1], mask=[0, 1])
def masked_nan_stays_nan(x, mask):
    return [T.log(T.sum(mask * T.exp(x))), mask * T.exp(x) / T.sum(mask * T.exp(x)), T.exp(x) / T.exp(x)]


@program(x=[1, 1e-16, 1e-16, 1e-16, 1e-16])
def kahan_sum(x):
    def step(term, total, lost):
        corrected = term - lost
        new_total = total + corrected
        return new_total, (new_total - total) - corrected

    (totals, lost), _ = symgraph.scan(step, sequences=x, outputs_info=[T.zeros_like(x[0])] * 2)
    return [totals[-1] - 1, lost]


@program(x=[1e-10, 1e-3, 3e-16])
def goldberg_log1p(x):
    return [x * T.log(1 + x) / ((1 + x) - 1)]


@program(x=[1e-10, 1e-3, 3e-16])
def log1p_corrected_by_its_slope(x):
    small = T.expm1(x) / 3
    u = 1 + small
    return [T.log(u) - ((u - 1) - small) / u]


@program(x=[1e-10, 1e-3, 3e-16])
def kahan_expm1(x):
    u = T.exp(x)
    return [(u - 1) * x / T.log(u), (u - 1) / T.log(u)]


@program(x=np.zeros((2, 0)))
def empty_axes(x):
    e = T.exp(x)
    return [
        T.log(e.sum(axis=1)),
        e / e.sum(axis=1, keepdims=True),
        T.sqrt((x**2).sum(axis=1)),
        T.log(sigmoid(x).prod(axis=1)),
        T.log(1 + e.sum(axis=1)),
    ]


@program(x=[[1, 2, 0.5]], t=[[0, 1, 0]])
def slope_by_the_probabilities(x, t):
    p = softmax(x)
    return with_slopes(-t * T.log(p), p, x)


@program(x=[1, -2])
def slope_by_the_exponentials(x):
    e = T.exp(x)
    total = e.sum()
    return with_slopes(T.log(e / total)[0], e, total, x)


@program(x=[1, -2, 0.3])
def constant_denominator(x):
    e = T.exp(x)
    return with_slopes(T.log(e / symgraph.gradient.disconnected_grad(e.sum())), x)


@program(x=[-50, 50, 0])
def deliberate_floors(x):
    p = sigmoid(x)
    return with_slopes(T.log(p + 1e-7) + T.log(T.clip(p, 1e-7, 1 - 1e-7)) + T.log(T.maximum(p, 1e-3)), x)


@program(x=[[1, 2], [3, 4]], mask=[[0, 0], [1, 0]])
def row_masked_throughout(x, mask):
    e = T.exp(x) * mask
    return with_slopes(e / (e.sum(axis=1, keepdims=True) + 1e-8) * x, x)


@program(x=[0.5, -1, 2])
def second_derivatives(x):
    return [T.hessian(T.log(T.exp(x).sum()) + T.log(1 - sigmoid(x)).sum() + T.sqrt((x * x).sum()), x)]


@program(x=[0, 1, -1], y=[0, 2, -1])
def ties_and_zeros(x, y):
    return with_slopes(
        T.log(T.exp(x) + T.exp(y)) + (T.exp(x) - T.exp(y)) / (T.exp(x) + T.exp(y)) + (sigmoid(x) - sigmoid(y)) ** 2,
        x,
        y,
    )


@program(x=[-0.5, -1.5, 2.5], k=[0, 2, 1])
def gamma_of_negatives_and_zero_powers(x, k):
    return [T.log(T.gamma(x)), T.log(T.gamma(x) ** 2), T.log((k * T.exp(x)) ** k), T.log((x * sigmoid(x)) ** k)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_rewrites_keep_the_result(name):
    build, inputs = PROGRAMS[name]
    variables = [T.TensorType("float64", [False] * value.ndim)(label) for label, value in inputs.items()]
    outputs = build(*variables)
    as_written = symgraph.function(variables, outputs, mode=symgraph.Mode("py", optimizer=None))(*inputs.values())
    for result, expected in zip(symgraph.function(variables, outputs)(*inputs.values()), as_written, strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-13, atol=1e-18)
