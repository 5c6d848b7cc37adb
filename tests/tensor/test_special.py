"""Special functions against mpmath."""

import itertools

import mpmath
import numpy as np
import pytest
from tensor.checks import assert_same, check_gradient, run

import symgraph.tensor as T

POSITIVE = [1e-6, 0.03, 0.7, 1.2, 3.5, 11.9, 25.0]
REAL = [-20.25, -3.6, -0.4, *POSITIVE]


def erfcinv(y):
    with mpmath.workdps(400):
        return mpmath.erfinv(1 - mpmath.mpf(y))


NATIVE = {
    "gamma": (T.gamma, mpmath.gamma, REAL),
    "gammaln": (T.gammaln, lambda x: mpmath.log(abs(mpmath.gamma(x))), REAL),
    "psi": (T.psi, mpmath.digamma, [*REAL, 1e9]),
    "tri_gamma": (T.tri_gamma, lambda x: mpmath.psi(1, x), [*REAL, 1e9]),
    "erfinv": (T.erfinv, mpmath.erfinv, [-0.999999, -0.86, -0.3, 0, 1e-20, 0.84, 0.99]),
    "erfcinv": (T.erfcinv, erfcinv, [1e-30, 1e-11, 1e-3, 0.2, 1, 1.0001, 1.99]),
    "erfcx": (T.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), [-3, *POSITIVE]),
    "i0e": (T.i0e, lambda x: mpmath.besseli(0, x) / mpmath.exp(abs(x)), [*REAL, 0, 29.9, 30, 1e30]),
    "i1e": (T.i1e, lambda x: mpmath.besseli(1, x) / mpmath.exp(abs(x)), [*REAL, 0, 29.9, -30, 1e30]),
}
HOST = {
    "polygamma": (lambda x: T.polygamma(3, x), lambda x: mpmath.psi(3, x), POSITIVE),
    "gammainc": (lambda x: T.gammainc(2.5, x), lambda x: mpmath.gammainc(2.5, 0, x, regularized=True), POSITIVE),
    "gammau": (lambda x: T.gammau(np.float64(0.5), x), lambda x: mpmath.gammainc(0.5, x), POSITIVE),
    "chi2sf": (lambda x: T.chi2sf(x, 2), lambda x: mpmath.exp(-x / 2), POSITIVE),
    "j0": (T.j0, mpmath.j0, REAL),
    "j1": (T.j1, mpmath.j1, REAL),
    "jv": (lambda x: T.jv(1.5, x), lambda x: mpmath.besselj(1.5, x), POSITIVE),
    "i0": (T.i0, lambda x: mpmath.besseli(0, x), REAL),
    "i1": (T.i1, lambda x: mpmath.besseli(1, x), REAL),
    "iv": (lambda x: T.iv(1.5, x), lambda x: mpmath.besseli(1.5, x), POSITIVE),
}
FUNCTIONS = NATIVE | HOST


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-6), ("float64", 1e-13)])
def test_values_on_each_back_end(backend, dtype, tolerance):
    points = [np.array(at, dtype) for _, _, at in FUNCTIONS.values()]

    def build(*xs):
        return [ours(x) for (ours, _, _), x in zip(FUNCTIONS.values(), xs, strict=True)]

    for name, at, result in zip(FUNCTIONS, points, run(build, *points, mode="fast_run"), strict=True):
        with mpmath.workdps(30):
            expected = [float(FUNCTIONS[name][1](mpmath.mpf(float(x)))) for x in at]
        assert_same(result, expected, tolerance, 0, name)


def test_scaled_bessel_functions_on_each_back_end(backend):
    """On both sides of the change of method at 30, with the ends of the domain."""
    orders, points = [-40.25, -3, -0.5, 0, 2.5, 20.5, 29, 60], [1e-3, 0.7, 11.9, 21.5, 29.9, 31, 400, 1e5, 1e30]
    pairs = [*itertools.product(orders, points), (0.25, 1e-300), (0, 5e-324), (-3, -2), (2, -50), (0.5, -1), (3, 0)]

    def real(function, v, x):
        value = function(v, x) if x >= 0 or (function is mpmath.besseli and v % 1 == 0) else np.nan
        return float(mpmath.re(value) * mpmath.exp(-abs(x) if function is mpmath.besseli else x))

    results = run(lambda v, x: [T.ive(v, x), T.kve(v, x)], *np.transpose(pairs), mode="fast_run")
    for result, function in zip(results, (mpmath.besseli, mpmath.besselk), strict=True):
        with mpmath.workdps(50):
            assert_same(result, [real(function, *pair) for pair in pairs], 2e-13, 0)


def around(*centres):
    return [centre * (1 + offset) for centre in centres for offset in (0, 3e-16, -1e-12, 2e-7, -1e-4, 3e-3, -0.03, 0.1)]


def polygamma(n):
    return lambda x: T.polygamma(n, x), lambda x: mpmath.psi(n, x)


# Zeros, the neighbourhoods of poles, and the ends of the range of either dtype.
PSI_POINTS = [-24.75, *around(1.4616321449683622, -1.5734984731623904, -24.7545, -1.00001, -3.0000001), 1e-38, 1e30]
HARD = {
    "psi": (*NATIVE["psi"][:2], PSI_POINTS),
    "gammaln": (*NATIVE["gammaln"][:2], [*around(1, 2, -2.4570247382208006, -3.9552942848585979), 1.5e-45, -1e-40]),
    "erfc": (T.erfc, mpmath.erfc, [-3, 0.6, 9.3, 10.01, 25.76502, 26.9012102]),
    "erfcx": (*NATIVE["erfcx"][:2], [-25.0000326, -9.3, 5.9, 6.1, 3e4]),
    "erfcinv": (*NATIVE["erfcinv"][:2], [5e-324, 1.5e-323, 1.5e-45, 4.2e-45, 1e-40, 1.9999999]),
    "slope of erfcx": (
        lambda x: T.grad(T.erfcx(x).sum(), x),
        lambda x: 2 * x * mpmath.erfc(x) * mpmath.exp(x * x) - 2 / mpmath.sqrt(mpmath.pi),
        [-2, 12.5, 300, 1e7],
    ),
    "polygamma 0": (*polygamma(0), PSI_POINTS),
    "polygamma 2": (*polygamma(2), [-22.5, -100.5, -2.9999, -0.3]),
    "j0": (*HOST["j0"][:2], [*around(2.404825557695773, -5.520078110286311), 1e9, 5e28, -2.6e247]),
    "j1": (*HOST["j1"][:2], [*around(3.8317059702075125, 29.046828534916855), -6e19, 1e-40]),
    "jv": (*HOST["jv"][:2], [1e-20, 30.5, 3e31]),
    "i0": (*HOST["i0"][:2], [91, -712, 1e300]),
    "i1": (*HOST["i1"][:2], [91, -712, -1e300]),
    "iv": (lambda x: T.iv(1, x), HOST["i1"][1], [2.3e-308, -712, 1e300]),
}


@pytest.mark.parametrize(("dtype", "ulps"), [("float32", 8), ("float64", 64)])
def test_hard_points_on_each_back_end(backend, dtype, ulps):
    with np.errstate(over="ignore"):
        points = [np.array(at).astype(dtype) for _, _, at in HARD.values()]
    points = [at[np.isfinite(at) & ((at > 0) | (at != np.rint(at)) | (at < -100))] for at in points]

    def build(*xs):
        return [ours(x) for (ours, _, _), x in zip(HARD.values(), xs, strict=True)]

    for name, at, result in zip(HARD, points, run(build, *points, mode="fast_run"), strict=True):
        with mpmath.workdps(60), np.errstate(over="ignore"):
            expected = np.array([float(HARD[name][1](mpmath.mpf(float(x)))) for x in at]).astype(dtype)
        limits = np.finfo(dtype)
        assert_same(result, expected, ulps * limits.eps, 2 * limits.smallest_subnormal, name)


def test_poles_and_domains_on_each_back_end(backend):
    def build(x):
        return [ours(x) for ours, _, _ in NATIVE.values()]

    edges = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2, -2, 2.5])
    assert_same(run(build, edges, mode="fast_run"), run(build, edges), 1e-13, 1e-15)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivative(name):
    ours, at = FUNCTIONS[name][0], np.array([0.3, 0.55, 0.8])
    check_gradient(lambda x: [ours(x), T.grad(ours(x).sum(), x)], at)


def test_a_missing_derivative_is_an_error_and_not_zero():
    with pytest.raises(NotImplementedError, match="first argument"):
        run(lambda k: T.grad(T.gammainc(k, 2).sum(), k), np.ones(2))


def test_a_scaled_bessel_function_of_the_largest_float(backend):
    largest = np.finfo("float64").max
    expected = float(1 / mpmath.sqrt(2 * mpmath.pi * mpmath.mpf(largest)))
    np.testing.assert_allclose(
        run(T.i1e, np.array([largest, -largest]), mode="fast_run"), [expected, -expected], rtol=1e-14
    )
