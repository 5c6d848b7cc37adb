"""What the campaign has found, each with its right value."""

import mpmath
import numpy as np

import symgraph
import symgraph.tensor as T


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
