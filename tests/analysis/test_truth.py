"""The program as written in higher precision, against mpmath, and the judge that is built on it."""

import mpmath
import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.analysis.arithmetics import HAS_LONG_DOUBLE
from symgraph.analysis.truth import Truth
from symgraph.control import OpFromGraph, ifelse
from symgraph.graph import Graph
from symgraph.rewrites.pipeline import Settings, prepare
from symgraph.tensor.shared_randomstreams import RandomStreams

needs_long_double = pytest.mark.skipif(not HAS_LONG_DOUBLE, reason="long double is float64 here")
DTYPES = ["float32", pytest.param("float64", marks=needs_long_double)]


def written(inputs, outputs):
    return prepare(Graph(inputs, outputs), Settings()).written


def digits_gained(value, exact, dtype):
    """How much smaller than an epsilon of `dtype` the relative error is."""
    high = float(value)
    error = abs(mpmath.mpf(high) + float(value - high) - exact) / abs(exact)
    return float(np.finfo(dtype).eps / max(error, 1e-40))


@pytest.mark.parametrize("dtype", DTYPES)
@mpmath.workdps(50)
def test_values_and_gradients_gain_digits_through_loops_branches_and_composites(dtype):
    x, t = T.vector(dtype=dtype), T.scalar(dtype=dtype)
    squash = OpFromGraph([t], [T.log(1 + T.exp(t))])
    states, _ = symgraph.scan(lambda row, h: ifelse(row > 0, squash(h * row), h + row / 4), x, x[0])
    cost = states[-1] + T.nnet.softmax(x)[0, 1] + T.logsumexp(x) + x.prod() + T.dot(x, x)

    def exact(*row):
        h, total = row[0], sum(map(mpmath.exp, row))
        for item in row:
            h = mpmath.log(1 + mpmath.exp(h * item)) if item > 0 else h + item / 4
        return h + mpmath.exp(row[1]) / total + mpmath.log(total) + mpmath.fprod(row) + mpmath.fdot(row, row)

    data = np.array([0.7, -0.3, -1.9, 1.1], dtype)
    truth, point = Truth(written([x], [cost, T.grad(cost, x)]), [data]), list(map(mpmath.mpf, data.tolist()))
    assert digits_gained(truth.values[0][()], exact(*point), dtype) > 200
    assert digits_gained(truth.values[1][0], mpmath.diff(exact, point, (1, 0, 0, 0)), dtype) > 200
    assert truth.written[0].dtype == dtype and not truth.not_widened


@needs_long_double
def test_ops_without_long_double_are_named():
    x, y = T.dmatrix(), T.fmatrix()
    outputs = [T.erf(x) + T.exp(x), T.nlinalg.det(x), T.gammaln(y)]
    truth = Truth(written([x, y], outputs), [np.eye(2), np.ones((2, 2), "float32")])
    assert truth.not_widened == {"erf", "det"}


def test_casts_between_floats_do_not_round_but_casts_to_integers_do():
    symgraph.config.floatX = "float32"
    x = T.fscalar()
    outputs = [T.cast(T.cast(x, "float64") / 3, "float32"), T.cast(x * 2.75, "int32"), x * 0.1]
    assert [float(value) for value in Truth(written([x], outputs), [np.float32(1)]).values] == [1 / 3, 2, 0.1]


def test_random_draws_are_those_of_the_program():
    f = symgraph.function([], RandomStreams(3).uniform((5,), dtype="float32"), mode="fast_compile")
    truth = Truth(f.graph, [shared.get_value() for shared in f.graph.inputs])
    np.testing.assert_array_equal(truth.values[0], f())


def verdict(formula, replacement, data):
    """The kind of departure, if a rule were to replace the formula."""
    x = T.vector(dtype=data.dtype.name)
    rewritten = written([x], [replacement(x)])
    departure = Truth(written([x], [formula(x)]), [data]).judge(Truth(rewritten, [data]).written, rewritten)
    return departure and departure.kind


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_few_units_in_the_last_place_pass_and_forty_do_not(dtype):
    data, eps = np.linspace(-5, 5, 50, dtype=dtype), np.finfo(dtype).eps
    assert verdict(T.exp, lambda x: T.exp(x) * (1 + 3 * eps), data) is None
    assert verdict(T.exp, lambda x: T.exp(x) * (1 + 40 * eps), data) == "error"


def test_a_formula_that_overflows_may_be_mended_but_not_changed():
    data = np.float32([100, 300])
    assert verdict(lambda x: T.log(1 + T.exp(x)), T.nnet.softplus, data) is None
    assert verdict(lambda x: T.log(1 + T.exp(x)), lambda x: x + 0.01, data) == "meaning"


def test_a_nan_of_the_mathematics_may_not_be_hidden():
    assert verdict(lambda x: T.exp(T.log(x)), lambda x: x + 0, np.float32([2, -1])) == "error"


def test_a_compensated_sum_may_not_be_cancelled():
    def two_sum(x):
        total = x[:1] + x[1:]
        return x[1:] - (total - x[:1]) + (total - x[:1])

    assert verdict(two_sum, lambda x: x[:1] + x[1:] - x[:1], np.float32([1e4, 0.123])) == "error"


def test_another_shape_is_a_departure():
    assert verdict(T.exp, lambda x: T.exp(x)[1:], np.float32([1, 2, 3])) == "shape"


def test_a_rule_may_change_the_sign_of_a_zero():
    assert verdict(lambda x: 1 / (x + 0), lambda x: 1 / x, np.float32([-0.0, 2])) is None
    assert verdict(lambda x: 1 / x, lambda x: -1 / x, np.float32([0])) == "error"


def test_a_cast_to_float64_does_not_raise_the_standard():
    def wide(x):
        return T.log(T.cast(T.nnet.sigmoid(x), "float64"))

    assert verdict(wide, lambda x: T.cast(-T.nnet.softplus(-x), "float64"), np.float32([-2e-10])) is None
