"""Special functions against mpmath."""

import mpmath
import numpy as np
import pytest
from tensor.checks import assert_same, check_gradient, run

import symgraph.tensor as T

POSITIVE = [1e-6, 0.03, 0.7, 1.2, 3.5, 11.9, 25.0]
REAL = [-20.25, -3.6, -0.4, *POSITIVE]


def erfcinv(y):
    with mpmath.workdps(80):
        return mpmath.erfinv(1 - mpmath.mpf(y))


NATIVE = {
    "gamma": (T.gamma, mpmath.gamma, REAL),
    "gammaln": (T.gammaln, lambda x: mpmath.log(abs(mpmath.gamma(x))), REAL),
    "psi": (T.psi, mpmath.digamma, [*REAL, 1e9]),
    "tri_gamma": (T.tri_gamma, lambda x: mpmath.psi(1, x), [*REAL, 1e9]),
    "erfinv": (T.erfinv, mpmath.erfinv, [-0.999999, -0.86, -0.3, 0, 1e-20, 0.84, 0.99]),
    "erfcinv": (T.erfcinv, erfcinv, [1e-30, 1e-11, 1e-3, 0.2, 1, 1.0001, 1.99]),
    "erfcx": (T.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), [-3, *POSITIVE]),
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
