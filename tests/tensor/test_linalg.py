"""Linear algebra against NumPy and SciPy, and its gradients against finite differences."""

import numpy as np
import pytest
import scipy.linalg
from tensor.checks import assert_same, check_gradient, normal, run

import symgraph.tensor as T
from symgraph.tensor import nlinalg, slinalg

A, B, TALL, STACK = normal(4, 4), normal(4, 2), normal(5, 3), normal(2, 3, 3)
# Positive definite whichever triangle is read, and not symmetric.
P = A @ A.T + 4 * np.eye(4) + normal(4, 4, seed=1) / 10
ORDERS = [None, 1, -1, 2, -2, np.inf, -np.inf]

CASES = {
    "inverse": (nlinalg.matrix_inverse, np.linalg.inv, STACK),
    "pinv of tall": (nlinalg.pinv, np.linalg.pinv, TALL),
    "pinv of wide": (nlinalg.pinv, np.linalg.pinv, TALL.T),
    "det": (nlinalg.det, np.linalg.det, STACK),
    "det of singular": (nlinalg.det, np.linalg.det, A[[0, 1, 2, 2]]),
    "slogdet": (nlinalg.slogdet, np.linalg.slogdet, A),
    "cholesky": (slinalg.cholesky, np.linalg.cholesky, P),
    "upper cholesky": (slinalg.Cholesky(lower=False), scipy.linalg.cholesky, P),
    "solve": (slinalg.solve, np.linalg.solve, A, B),
    "solve for a vector": (slinalg.solve, np.linalg.solve, A, B[:, 0]),
    "solve a stack": (slinalg.solve, np.linalg.solve, STACK, TALL.T),
    "solve lower": (slinalg.solve_lower_triangular, lambda a, b: np.linalg.solve(np.tril(a), b), P, B),
    "solve upper": (slinalg.solve_upper_triangular, lambda a, b: np.linalg.solve(np.triu(a), b), P, B[:, 0]),
    "eigh": (nlinalg.eigh, np.linalg.eigh, STACK),
    "upper eigh": (lambda a: nlinalg.eigh(a, "U"), lambda a: np.linalg.eigh(a, "U"), A),
    "eig": (nlinalg.eig, np.linalg.eig, P),
    "eigvalsh": (slinalg.eigvalsh, scipy.linalg.eigvalsh, A, P),
    "svd": (nlinalg.svd, np.linalg.svd, A),
    "svd of tall": (lambda a: nlinalg.svd(a, False), lambda a: np.linalg.svd(a, False), TALL),
    "svd of wide": (lambda a: nlinalg.svd(a, False), lambda a: np.linalg.svd(a, False), TALL.T),
    "qr of tall": (nlinalg.qr, np.linalg.qr, TALL),
    "qr of wide": (nlinalg.qr, np.linalg.qr, TALL.T),
    "expm": (slinalg.expm, scipy.linalg.expm, A),
    "kron": (slinalg.kron, np.kron, STACK, B),
    "power": (
        lambda a: [nlinalg.matrix_power(a, n) for n in (0, 1, 6, -3)],
        lambda a: [np.linalg.matrix_power(a, n) for n in (0, 1, 6, -3)],
        A,
    ),
    "norm": (
        lambda a: [nlinalg.norm(x, n) for x in (a, a[0]) for n in ORDERS] + [nlinalg.norm(a, "nuc")],
        lambda a: [np.linalg.norm(x, n) for x in (a, a[0]) for n in ORDERS] + [np.linalg.norm(a, "nuc")],
        TALL,
    ),
    "lstsq": (nlinalg.lstsq, np.linalg.lstsq, TALL, normal(5, 2)),
    "tensorinv": (nlinalg.tensorinv, np.linalg.tensorinv, A.reshape(2, 2, 4)),
    "tensorsolve": (nlinalg.tensorsolve, np.linalg.tensorsolve, A.reshape(4, 2, 2), B[:, 0]),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name):
    ours, theirs, *arrays = CASES[name]
    assert_same(run(ours, *arrays), theirs(*arrays))
    check_gradient(ours, *arrays)


@pytest.mark.parametrize(
    "name", ["det", "det of singular", "cholesky", "eigh", "svd", "svd of tall", "qr of tall", "solve lower", "expm"]
)
def test_second_derivative(name):
    ours, _, *arrays = CASES[name]

    def gradient(*xs):
        outputs = ours(*xs)
        return T.grad(sum(T.sin(z).sum() for z in (outputs if isinstance(outputs, list) else [outputs])), xs)

    check_gradient(gradient, *arrays)


def test_third_derivative_of_det():
    check_gradient(lambda a: T.grad(T.sin(T.grad(nlinalg.det(a), a)).sum(), a), A)


def test_equal_eigenvalues_have_a_gradient():
    gradients = run(lambda a: [T.grad(nlinalg.eigh(a)[0].sum(), a), T.grad(nlinalg.norm(a, "nuc"), a)], np.eye(3))
    assert_same(gradients, [np.eye(3)] * 2)


@pytest.mark.parametrize("op", [nlinalg.matrix_inverse, nlinalg.det, nlinalg.eigh, nlinalg.svd, slinalg.cholesky])
def test_a_nan_spoils_only_its_own_matrix(op):
    results = run(lambda a: op(a), np.stack([P, np.where(np.eye(4), np.nan, P)]))
    for result in results if isinstance(results, list) else [results]:
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


def test_bad_input():
    with pytest.raises(np.linalg.LinAlgError, match="test_linalg.py"):
        run(lambda a: slinalg.cholesky(a), -P)
    assert np.isnan(run(slinalg.Cholesky(on_error="nan"), -P)).all()
    with pytest.raises(ValueError, match="square"):
        run(nlinalg.det, B)
    with pytest.raises(ValueError, match="complex"):
        run(nlinalg.eig, np.array([[0.0, -1], [1, 0]]))
    with pytest.raises(TypeError, match="needs a matrix"):
        nlinalg.det(T.vector())


def test_on_each_back_end(backend):
    def build(a, b):
        cost = T.log(T.diag(slinalg.cholesky(a))).sum() + (slinalg.solve(a, b) * b).sum() + nlinalg.eigh(a)[0][0]
        return [cost, *T.grad(cost, [a, b])]

    assert_same(run(build, P, B, mode="fast_run"), run(build, P, B))
