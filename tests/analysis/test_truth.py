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


def test_an_infinite_argument_may_give_the_limit_and_no_other_number():
    def share(x):
        return T.exp(x) / (1 + T.exp(x))

    data = np.float32([np.inf, 1])
    assert verdict(share, T.nnet.sigmoid, data) is None
    assert verdict(share, lambda x: T.switch(T.isinf(x), 0, share(x)), data) == "error"
    assert verdict(lambda x: x[:1] - x[1:], lambda x: T.zeros_like(x[:1]), np.float32([np.inf, np.inf])) == "error"


def test_a_pole_may_give_the_limit_and_no_other_number():
    def share(x):
        return T.exp(1 / x) / (1 + T.exp(1 / x))

    data = np.float32([0, 1])
    assert verdict(share, lambda x: T.nnet.sigmoid(1 / x), data) is None
    assert verdict(share, lambda x: T.switch(T.eq(x, 0), 0, share(x)), data) == "error"
    assert verdict(lambda x: x / x, T.ones_like, data) == "error"


def test_a_formula_may_fail_beyond_the_reach_of_its_rule_but_not_with_a_number():
    def formula(x):
        return T.log((T.exp(x) * np.float32([0, 1])).sum(keepdims=True))

    def one_shift(x):
        return formula(x - x.max()) + x.max()

    assert verdict(formula, one_shift, np.float32([500, -600])) is None
    assert verdict(formula, one_shift, np.float32([80, -80])) == "error"
    assert verdict(formula, lambda x: T.maximum(one_shift(x), -1e3), np.float32([500, -600])) == "meaning"


def test_a_position_is_not_judged_if_the_truth_overflowed_before_the_search():
    def pick(x):
        return T.eq(T.arange(x.size), T.argmax(T.log(T.exp(x)))) * x

    def mended(x):
        return T.eq(T.arange(x.size), T.argmax(x)) * x

    data = np.linspace(1, 2, 500, dtype="float32")
    assert verdict(pick, mended, 1000 * data) is None
    assert verdict(pick, lambda x: mended(x[::-1]) * 2, 30 * data) == "error"


@needs_long_double
def test_a_truth_that_cancels_in_float64_binds_no_integer():
    def rise(x):
        return T.sqr(T.cast(T.gammaln(x + 0.5) - T.gammaln(x), "int32"))

    def mended(x):
        return T.sqr(T.cast(T.log(x) / 2, "int32"))

    assert verdict(rise, mended, np.array([2.0**63])) is None
    assert verdict(rise, lambda x: mended(x) + 1, np.array([1e6])) == "error"


def test_a_difference_that_rounds_to_zero_in_the_truth_may_have_either_sign():
    def guarded_log(difference):
        return lambda x: T.log(T.switch(T.eq(difference(x), 0), 1, difference(x)))

    formula, mended = guarded_log(lambda x: 1 - 0.5**x), guarded_log(lambda x: -T.expm1(x * np.log(0.5)))
    assert verdict(formula, mended, np.float32(np.linspace(-1e-30, -2e-30, 20))) is None
    assert verdict(formula, guarded_log(lambda x: 0.5**x - 1), np.float32([0.5])) == "error"


def test_what_rounding_can_put_in_either_order_may_be_equal_at_every_element():
    formula, mended = (lambda x: T.eq(x, T.exp(x) - 1)), (lambda x: T.eq(x, T.expm1(x)))
    assert verdict(formula, mended, np.linspace(1e-10, 2e-10, 5000, dtype="float32")) is None
    assert verdict(formula, lambda x: T.eq(x, x), np.float32([0.5])) == "error"


@needs_long_double
def test_a_root_may_bring_back_what_underflows_in_a_function_without_long_double():
    def mended(x):
        return T.sqrt(T.erfcx(x)) * T.exp(-x * x / 2)

    assert verdict(lambda x: T.sqrt(T.erfc(x)), mended, np.array([28.0, 32.0])) is None
    assert verdict(lambda x: T.sqrt(T.erfc(x)), lambda x: mended(x) + 1e-140, np.array([32.0])) == "error"


@needs_long_double
def test_a_determinant_may_overflow_in_the_truth_and_only_then_goes_unjudged():
    def formula(x):
        return T.log(abs(T.nlinalg.det(T.diag(x))))[None]

    def mended(x):
        return T.log(x).sum(keepdims=True)

    assert verdict(formula, mended, np.array([1e300, 1e300])) is None
    assert verdict(formula, lambda x: mended(x) + 1, np.array([1e100, 1e100])) == "error"


def test_a_test_for_failure_is_not_held_to_a_truth_that_fails():
    def unless_failed(logarithm):
        return lambda x: T.switch(T.isnan(logarithm(x)[0]) | T.isinf(logarithm(x)[0]), 0, x)

    formula = unless_failed(lambda x: T.log(1 - T.exp(T.nnet.log_softmax(x))))
    mended = unless_failed(lambda x: T.nnet.log_softmax(x)[:, ::-1])
    assert verdict(formula, mended, np.array([1.0, 4e9])) is None
    assert verdict(formula, lambda x: x + 1, np.array([1.0, 2.0])) == "error"


def test_the_slope_of_a_root_has_the_exponent_as_typed():
    symgraph.config.floatX = "float32"
    x = T.fscalar()
    (slope,) = Truth(written([x], [T.grad(x ** (1 / 3), x)]), [np.float32(2.0**120)]).values
    np.testing.assert_allclose(slope, 2.0**-80 / 3, rtol=1e-14)
