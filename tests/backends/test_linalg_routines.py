"""Compiled linear algebra against NumPy: the plain loops, the blocks for LAPACK, and what happens when they fail."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
from tensor.checks import assert_same, inputs_for, normal, run

import symgraph
import symgraph.tensor as T
from symgraph.backends.c import routines
from symgraph.ops.linalg import Cofactors, MatrixOp
from symgraph.tensor import nlinalg, slinalg

# The plain loops, both sides of their limit, one block of LAPACK's, and several blocks with ragged edges.
SIZES = (3, 0, 1, 2, 32, 33, 100, 129, 301)


def definite(*shape):
    """Well conditioned and positive definite whichever triangle is read, but not symmetric."""
    n = shape[-1]
    return 0.9 * np.eye(n) + normal(*shape, n) / (4 * np.sqrt(n + 1))


def shuffled(*shape):
    """Well conditioned, but only with pivoting."""
    return definite(*shape)[..., np.random.default_rng(0).permutation(shape[-1]), :]


def compiled(build, *arrays, **options):
    inputs = inputs_for(*arrays)
    return symgraph.function(inputs, build(*inputs), **{"mode": "fast_run", **options})


def natively(function, *arrays):
    """The results of a call in which NumPy factorises nothing."""
    with mock.patch.object(MatrixOp, "evaluate", side_effect=AssertionError("a step ran on NumPy")):
        return function(*arrays)


def swapped(x):
    return x.swapaxes(-1, -2)


def test_values_at_every_size():
    def build(p, a, b):
        lower, upper = slinalg.solve_lower_triangular, slinalg.solve_upper_triangular
        return [
            slinalg.cholesky(p), slinalg.Cholesky(lower=False)(p),
            lower(p, b), upper(p, b), lower(p.T, b), upper(p.T, b.sum(1)),
            slinalg.solve(a, b), slinalg.solve(a.T, b), nlinalg.matrix_inverse(a),
            nlinalg.det(a), *nlinalg.slogdet(a),
        ]  # fmt: skip

    function = compiled(build, definite(3), definite(3), normal(3, 2))
    for n, columns in zip(SIZES, (2, 4, 3, 1, 40, 0, 1, 150, 7), strict=True):
        p, a, b = definite(n), shuffled(n), normal(n, columns)
        lower, upper, solve = np.tril(p), np.triu(p), np.linalg.solve
        expected = [np.linalg.cholesky(p), np.linalg.cholesky(p.T).T]
        expected += [solve(lower, b), solve(upper, b), solve(upper.T, b), solve(lower.T, b.sum(1))]
        expected += [solve(a, b), solve(a.T, b), np.linalg.inv(a)]
        results = natively(function, p, a, b)
        assert_same(results[:9], expected)
        assert_same(results[9:], [np.linalg.det(a), *np.linalg.slogdet(a)], atol=0)


def gradients(p, a, b):
    factor, upper = slinalg.cholesky(p), slinalg.Cholesky(lower=False)(p)
    cost = T.sin(slinalg.solve_lower_triangular(factor, b)).sum()
    cost += T.sin(upper).sum() + T.sin(slinalg.solve(a, b)).sum()
    cost += nlinalg.det(a).sum() + T.log(nlinalg.det(p)).sum() + nlinalg.slogdet(swapped(a))[1].sum()
    return [cost, *T.grad(cost, [p, a, b])]


def test_gradients_of_stacks_match_the_reference():
    function = compiled(gradients, definite(2, 3), definite(2, 3), normal(3, 2))
    for count, n in ((3000, 3), (2, 33), (3, 150), (1, 270)):
        arrays = definite(count, n), shuffled(count, n), normal(n, 2)
        assert_same(natively(function, *arrays), run(gradients, *arrays), rtol=1e-8, atol=1e-10)


def test_a_matrix_is_factorised_once_for_its_value_and_its_gradient():
    def build(a, b):
        cost = T.dot(b, slinalg.solve(a, b)) + nlinalg.slogdet(a)[1]
        return [cost, *T.grad(cost, [a, b])]

    a, b = shuffled(5), normal(5)
    function = compiled(build, a, b)
    inverse = np.linalg.inv(a)
    assert_same(
        natively(function, a, b)[1:], [inverse.T - np.outer(b @ inverse, inverse @ b), b @ inverse + inverse @ b]
    )
    calls = [line for line in function.source().splitlines() if "(i64[]){" in line]
    assert sum("(i64[]){5}," in line for line in calls) == 1 < len(calls)


def test_float32_is_factorised_in_float64_like_numpy():
    a = scipy.linalg.hilbert(5).astype("float32")
    results = run(lambda a: [slinalg.cholesky(a), nlinalg.matrix_inverse(a), nlinalg.det(a)], a, mode="fast_run")
    assert_same(results, [np.linalg.cholesky(a), np.linalg.inv(a), np.linalg.det(a)], rtol=2e-7, atol=0)


def test_determinants_at_the_limits():
    function = compiled(lambda a: [nlinalg.det(a), *nlinalg.slogdet(a), T.log(abs(nlinalg.det(a)))], np.eye(4))
    size = 600 * np.log(10)
    assert_same(natively(function, np.diag([1e300, 1e300, -1e-300, 1e-300])), [-1, -1, 0, 0])
    assert_same(natively(function, np.diag([1e300, 1e300, 1, 1])), [np.inf, 1, size, size])
    assert_same(natively(function, np.diag([1e-300, 1e-300, 1, -1])), [0, -1, -size, -size])
    assert_same(natively(function, np.ones((4, 4))), [0, 0, -np.inf, -np.inf])


def test_the_gradient_of_det_needs_no_inverse_that_exists():
    function = compiled(lambda a: T.grad(nlinalg.det(a), a), np.eye(3))
    nearly = np.arange(1.0, 10).reshape(3, 3) / 10
    for a in (nearly, nearly[[0, 1, 1]], np.zeros((3, 3)), np.diag([1e-200, 1e-200, 1])):
        assert_same(natively(function, a), np.cross(a[[1, 2, 0]], a[[2, 0, 1]]), atol=1e-15 * np.abs(a[1]).max())


def test_the_cofactors_of_large_singular_matrices_and_their_transposes():
    function = compiled(lambda a: [nlinalg.det(a), Cofactors()(a), Cofactors()(a.T)], np.eye(6))
    for n in (6, 40):
        a = shuffled(n)
        a[:, 2] = 0
        expected = Cofactors().compute(a)
        assert np.abs(expected).max() > 1e-3
        assert_same(natively(function, a), [0, expected, expected.T])


def test_a_kalman_filter_is_one_native_loop():
    def build(noise, rows):
        def step(row, mean, spread):
            factor = slinalg.cholesky(spread + noise)
            gain = slinalg.solve(spread + noise, spread).T
            error = slinalg.solve_lower_triangular(factor, row - mean)
            cost = (error**2).sum() + 2 * T.log(T.diagonal(factor)).sum()
            return mean + gain.dot(row - mean), spread - gain.dot(spread) + noise / 10, cost

        cost = symgraph.scan(step, rows, [T.zeros_like(rows[0]), noise, None])[0][2].sum()
        return [cost, *T.grad(cost, [noise, rows])]

    arrays = definite(3), normal(20, 3)
    function = compiled(build, *arrays)
    assert_same(natively(function, *arrays), run(build, *arrays))


FALLIBLE = {
    "cholesky": slinalg.cholesky,
    "inverse": nlinalg.matrix_inverse,
    "triangle": lambda a: slinalg.solve_lower_triangular(a, T.ones_like(a)),
}


@pytest.mark.parametrize("name", FALLIBLE)
def test_a_failure_raises_and_a_nan_spreads_only_in_its_matrix(name):
    count = symgraph.shared(0)
    function = compiled(FALLIBLE[name], definite(2, 3), updates=[(count, count + 1)])
    for calls, n in enumerate((3, 140)):
        stack = definite(2, n)
        stack[1, -1] = 0
        with pytest.raises(np.linalg.LinAlgError, match="test_linalg_routines.py"):
            function(stack)
        assert count.get_value() == calls
        stack[1, 0, -1] = np.inf  # in the triangle that is not read
        result = natively(function, stack)
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


def test_a_failure_gives_nan_on_request():
    def build(a):
        factor = slinalg.Cholesky(on_error="nan")(a)
        return [factor, T.grad(factor.sum(), a), nlinalg.det(factor), *nlinalg.slogdet(factor)]

    function = compiled(build, definite(2, 3))
    for n in (3, 140):
        stack = definite(2, n)
        stack[0, -1, -1] = -1
        assert all(np.isnan(result[0]).all() and np.isfinite(result[1]).all() for result in natively(function, stack))


SCRIPT = """
import hashlib, sys
import numpy as np, symgraph, symgraph.tensor as T
a = T.dmatrix()
cost = T.slinalg.cholesky(a).sum() + T.nlinalg.matrix_inverse(a).sum()
f = symgraph.function([a], T.grad(cost, a), mode="fast_run")
f(np.eye(8))
assert "scipy" not in sys.modules
print(hashlib.sha256(f(np.eye(400) + np.random.default_rng(0).random((400, 400)) / 400)).hexdigest())
"""


def test_small_matrices_need_no_scipy_and_large_ones_repeat_on_any_number_of_threads():
    def digest(threads):
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": threads, "SYMGRAPH_FLAGS": f"threads={threads}"}
        return subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)

    assert digest("1") == digest("3")


def test_scipy_gets_its_threads_back_after_calls_from_several_threads():
    addresses = routines._thread_controls(scipy.linalg.cython_blas)
    if None in addresses:
        pytest.skip("SciPy's BLAS is not OpenBLAS")
    get_threads, set_threads = (
        ctypes.CFUNCTYPE(ctypes.c_int)(addresses[0]),
        ctypes.CFUNCTYPE(None, ctypes.c_int)(addresses[1]),
    )
    a, before = definite(200), get_threads()
    function = compiled(slinalg.cholesky, a)
    expected = function(a)
    set_threads(2)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert all(np.array_equal(result, expected) for result in pool.map(function, [a] * 30))
        with pytest.raises(np.linalg.LinAlgError):
            function(-a)
        assert get_threads() == 2
    finally:
        set_threads(before)


@pytest.mark.parametrize(
    "mode", ["fast_run", symgraph.NanGuardMode(), symgraph.NanGuardMode(strict=True)], ids=["plain", "guard", "strict"]
)
def test_state_that_a_routine_reads_is_overwritten_only_afterwards(mode):
    a, b = definite(4), normal(3, 4, 2)
    first, second = symgraph.shared(a), symgraph.shared(b)
    updates = [(first, slinalg.cholesky(first)), (second, slinalg.solve_lower_triangular(first, second))]
    step = symgraph.function([], slinalg.solve(first, second), updates=updates, mode=mode)
    for _ in range(3):
        assert_same(step(), np.linalg.solve(a, b))
        a, b = np.linalg.cholesky(a), np.linalg.solve(np.tril(a), b)
        assert_same([first.get_value(), second.get_value()], [a, b])
