"""What the campaign has found, each with its right value."""

import mpmath
import numpy as np
import pytest
from campaign.programs import PRIVATE

import symgraph
import symgraph.tensor as T
from symgraph.analysis.truth import Truth


def test_the_root_of_an_infinitely_negative_weight_stays_nan():
    x, w = T.fvectors("xw")
    f = symgraph.function([x, w], [T.sqrt(w * T.exp(x)), T.sqrt(T.exp(x) * -np.inf)], mode="fast_compile")
    weighted, constant = f([0, 0, 100], [-np.inf, -1, 4])
    np.testing.assert_allclose(weighted, [np.nan, np.nan, 2 * np.exp(50)], rtol=1e-6)
    assert np.isnan(constant).all()


def test_polygamma_far_below_zero_is_right_and_does_not_hang():
    x = T.dvector()
    outputs = [T.polygamma(order, x) for order in range(4)] + [T.grad(T.tri_gamma(x).sum(), x)]
    points = [2.5, -0.25, -31.75, -100.1, -1e15 - 0.25]
    found = symgraph.function([x], outputs, mode="fast_compile")(points)

    def exact(order, point):
        point = mpmath.mpf(point)
        if point > -1000:
            return mpmath.psi(order, point)
        cotangent = mpmath.diff(lambda t: mpmath.cot(mpmath.pi * t), mpmath.frac(point), order)
        return (-1) ** order * mpmath.psi(order, 1 - point) - mpmath.pi * cotangent

    for order, values in zip([0, 1, 2, 3, 2], found, strict=True):
        np.testing.assert_allclose(values, [float(exact(order, point)) for point in points], rtol=1e-12)


def test_a_power_of_one_keeps_its_shape_under_a_log():
    x = T.dvector()
    found = symgraph.function([x], [T.log(1**x), T.log(1**x + 1)], mode="fast_compile")([2, -3, np.inf])
    np.testing.assert_allclose(found, [[0, 0, 0], [np.log(2)] * 3], strict=True)


def test_a_sum_of_exponentials_over_itself_compiles():
    x, y = T.dvectors("xy")
    total = T.exp(x) + T.exp(y)
    found = symgraph.function([x, y], total / total, mode="fast_compile")([0, 3, np.nan], [1, -2, 0])
    np.testing.assert_allclose(found, [1, 1, np.nan])


def test_gammaln_of_a_subnormal_is_finite():
    x, points = T.dvector(), [5e-324, -1e-310, 1e-31, 0.5]
    found = symgraph.function([x], T.gammaln(x), mode="fast_compile")(points)
    np.testing.assert_allclose(found, [float(mpmath.loggamma(point).real) for point in points], rtol=1e-15)


# The next five are seeds 463, 12681, 7910, 17109 and 9975 of release 03661d6, shrunk. A seed's program changes with the
# generator, so each is written out.


def test_a_negative_power_of_a_zero_weight_is_infinite():
    x, w = T.fvectors("xw")
    found = symgraph.function([x, w], (w * T.exp(x)) ** -4, mode="fast_compile")([80, 0], [0, 2])
    np.testing.assert_allclose(found, [np.inf, 1 / 16], rtol=1e-6)


def test_an_ordinary_number_beside_exponentials_keeps_its_digits_under_a_power():
    x, y = T.dvectors("xy")
    found = symgraph.function([x, y], T.concatenate([x, T.expm1(y)]) ** 1.5, mode="fast_compile")([2.0**63], [1])
    np.testing.assert_allclose(found, [2.0**94.5, np.expm1(1) ** 1.5], rtol=1e-15)


def test_a_float32_term_of_a_float64_sum_gets_a_float64_gradient():
    x, y = T.dvector(), T.fvector()
    found = symgraph.function([x, y], T.grad(T.log(T.exp(x) + y).sum(), y), mode="fast_compile")([4], [-0.25])
    np.testing.assert_allclose(found, 1 / (np.exp(4) - 0.25), rtol=1e-15)


def test_the_scalars_that_rules_take_for_their_own_work_are_not_offered_to_users():
    """`root_scale(x) ** 2` is read as part of a scaled norm, which is right only because nothing else can write it."""
    assert "root_scale" in map(str, PRIVATE)
    assert not PRIVATE & {
        value for module in (symgraph, T, T.nnet) for value in vars(module).values() if callable(value)
    }


def test_a_second_derivative_may_overflow_only_beside_the_written_one():
    """At 2 ** 63 the chain rule has a partial product of 3.2e38 as written, and of 4.2e38 through a sigmoid's slope."""
    x, w = T.fvectors("xw")
    slope = T.grad((T.expm1(1 / (1 + T.exp(2 / x))) * w).sum(), x)
    f = symgraph.function([x, w], T.grad((slope**2).sum(), x), mode="fast_compile")
    with mpmath.workdps(30):
        exact = mpmath.diff(lambda t: mpmath.diff(lambda u: mpmath.expm1(1 / (1 + mpmath.exp(2 / u))), t) ** 2, -1)
    np.testing.assert_allclose(f([-1], [2.0**62]), float(exact) * 2.0**124, rtol=1e-5)

    def excuses_nan(weight):
        truth = Truth(f._prepared.written, [np.float32([-1]), np.float32([weight])])
        return truth.judge([np.float32([np.nan])], f.graph) is None

    assert excuses_nan(2.0**63) and not excuses_nan(2.0**60)


def test_a_stable_form_keeps_the_zero_gradient_of_what_an_index_drops():
    x = T.dmatrix()
    formulas = [T.log(T.nnet.sigmoid(x)), T.log(T.nnet.softmax(x))]
    slopes = [T.grad(formula[0, :1].sum(), x) for formula in formulas]
    found = symgraph.function([x], slopes, mode="fast_compile")([[0, 0], [np.nan, 1]])
    np.testing.assert_allclose(found, [[[0.5, 0], [0, 0]], [[0.5, -0.5], [0, 0]]])


def test_a_log_determinant_that_is_switched_away_has_a_zero_gradient():
    x, keep = T.dtensor3(), T.bvector()
    sizes = [T.log(T.nlinalg.det(x)), T.nlinalg.slogdet(x)[1]]
    slopes = [T.grad(T.switch(keep, size, 0).sum(), x) for size in sizes]
    found = symgraph.function([x, keep], slopes, mode="fast_compile")([2 * np.eye(2), np.full((2, 2), np.nan)], [1, 0])
    np.testing.assert_allclose(found, [[np.eye(2) / 2, np.zeros((2, 2))]] * 2)


def test_a_masked_pole_stays_nan_and_a_masked_overflow_does_not():
    x = T.fvector()
    products = [T.gamma(x) * (x > 1e3), T.exp(T.gamma(x)) * (x > 1e3), T.exp(T.exp(x)) * (x > 1e3)]
    found = symgraph.function([x], products, mode="fast_compile")([0, 100, np.nan])
    np.testing.assert_array_equal(found, [[np.nan, 0, np.nan], [np.nan, 0, np.nan], [0, 0, np.nan]])


def test_a_float32_power_keeps_its_digits_in_a_float64_difference():
    x = T.fvector()
    found = symgraph.function([x], 1 - 0.5**x * T.ones_like(x, "float64"), mode="fast_compile")([35, 2.0**-30])
    np.testing.assert_allclose(found[0], 1 - 2.0**-35, rtol=1e-15)
    np.testing.assert_allclose(found[1], -np.expm1(-np.log(2) * 2.0**-30), rtol=1e-6)


def test_a_ratio_of_bessel_functions_keeps_a_small_gradient_near_zero():
    x = T.dvector()
    slope = T.grad((1e-200 * (T.i1(x) / T.i0(x))).sum(), x)
    np.testing.assert_allclose(symgraph.function([x], slope, mode="fast_compile")([1e-200, 0]), 5e-201, rtol=1e-15)


def test_a_truth_that_saturates_does_not_condemn_a_right_result():
    x = T.fvector()
    f = symgraph.function([x], T.tanh(T.dot(T.log(1 - T.nnet.sigmoid(x) ** 0.5), T.cos(x))), mode="fast_compile")
    data = np.linspace(50, 90, 40, dtype="float32")
    exact = np.tanh(np.dot(-data - np.log(2), np.cos(data.astype("float64"))))
    np.testing.assert_allclose(f(data), exact, rtol=1e-4)
    assert Truth(f._prepared.written, [data]).judge([f(data)], f.graph) is None


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_factors_that_cancel_leave_the_log_of_their_product_its_digits(dtype):
    x = T.vector(dtype=dtype)
    data = np.array([-32.79783213, -40.80051078, 73.35873885, 4.43015056, -3.1], dtype)
    products = T.cumprod(T.exp(x))
    f = symgraph.function([x], [T.log1p(products), T.log(products), T.log(T.exp(x).prod())], mode="fast_compile")
    with mpmath.workdps(50):
        sums = np.cumsum([mpmath.mpf(float(term)) for term in data])
        exact = [[float(mpmath.log1p(mpmath.exp(total))) for total in sums], sums.astype(float), float(sums[-1])]
    for found, expected in zip(f(data), exact, strict=True):
        np.testing.assert_allclose(found, expected, rtol=3 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(f(np.array([1, -np.inf, 2], dtype))[1], [1, -np.inf, -np.inf])


def test_a_float32_operand_of_a_float64_power_keeps_a_float64_gradient():
    short, long = T.fvector(), T.dvector()
    slopes = [T.grad(T.log1p(power).sum(), short) for power in (short**long, long**short)]
    f = symgraph.function([short, long], slopes, mode="fast_compile")
    a, b = mpmath.mpf(1.375), mpmath.mpf(2.3)
    exact = [b * a ** (b - 1) / (1 + a**b), mpmath.log(b) * b**a / (1 + b**a)]
    np.testing.assert_allclose(np.ravel(f([1.375], [2.3])), np.array(exact, float), rtol=1e-14)


def test_a_weighted_sum_of_exponentials_over_itself_is_exactly_one():
    x, w = T.dmatrix(), T.dvector()
    total = T.dot(T.cosh(x), w)
    f = symgraph.function([x, w], total / total, mode="fast_compile")
    assert (f(np.linspace(-900, 30, 300).reshape(100, 3), [0.3, -1.7, 2.9]) == 1).all()


def accepts(formula, data, result):
    """Whether the judge takes `result` for the formula's value, in the shape and dtype given."""
    x = T.TensorType(str(data.dtype), [False] * data.ndim)()
    f = symgraph.function([x], formula(x), mode="fast_compile")
    return Truth(f._prepared.written, [data]).judge([result], f.graph) is None


def test_an_equality_may_hold_only_where_rounding_can_turn_the_order_of_its_operands():
    def formula(x):
        return T.eq(x, T.exp(x) - 1)

    assert accepts(formula, np.float32([5.699877e-10]), np.array([True]))
    assert not accepts(formula, np.float32([0.1]), np.array([True]))


def test_an_infinite_sum_may_be_nan_only_if_its_other_terms_can_overflow_the_other_way():
    def formula(x):
        return T.dot(x, np.float32([1, 2, -1]))

    nan = np.array(np.nan, "float32")
    assert accepts(formula, np.float32([-np.inf, 1.5e38, -1.5e38]), nan)
    assert not accepts(formula, np.float32([-np.inf, -1.5e38, 1.5e38]), nan)


def test_a_length_may_differ_only_if_it_hangs_on_an_overflow_of_the_truth():
    def formula(x):
        return x[T.exp(x) / T.exp(x) > 0]

    assert accepts(formula, np.float32([1, 1e4]), np.float32([1, 1e4]))
    assert not accepts(formula, np.float32([1, 2]), np.float32([1]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_float64_gradient_for_a_half_input_has_all_its_digits(dtype):
    x, n = T.vector(dtype=dtype), T.lvector()
    f = symgraph.function([x, n], symgraph.grad(T.exp(x / n).sum(), x), mode="fast_compile")
    np.testing.assert_allclose(f(np.ones(1, dtype), [3]), [np.exp(1 / 3) / 3], rtol=1e-15)
