"""Gradients through factorisations at equal values, against differences of the same cost in 60 digits."""

import pickle

import mpmath as mp
import numpy as np
import pytest
import scipy.linalg

import symgraph
import symgraph.tensor as T
from symgraph.tensor.nlinalg import det, eig, eigh, lstsq, matrix_inverse, norm, qr, svd


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def rotation(n, seed=0):
    return np.linalg.qr(normal(n, n, seed=seed))[0]


def symmetric(*values):
    return (rotation(len(values)) * values) @ rotation(len(values)).T


def general(rows, columns, *values):
    return (rotation(rows, 1)[:, : len(values)] * values) @ rotation(columns, 2)[:, : len(values)].T


def compiled(build, shape, dtype="float64", mode="fast_compile"):
    """The gradient of a fixed weighting of `build`'s result, and the weights."""
    a = T.TensorType(dtype, [False] * len(shape))("a")
    result = build(a)
    weights = normal(*result.shape.eval({a: normal(*shape).astype(dtype)}) if result.ndim else (), seed=7).astype(dtype)
    return symgraph.function([a], T.grad((result * weights).sum(), a), mode=mode), weights


def slopes(exact, at, weights):
    def cost(m):
        result = exact(m)
        return mp.fdot(np.ravel(weights).tolist(), list(result) if isinstance(result, mp.matrix) else [result])

    found = np.zeros(at.shape)
    with mp.workdps(60):
        m, h = mp.matrix(at.tolist()), mp.mpf(10) ** -28
        for index in np.ndindex(at.shape):
            step = mp.zeros(*at.shape)
            step[index] = h
            found[index] = (cost(m + step) - cost(m - step)) / (2 * h)
    return found


def check(build, exact, points, dtype):
    f, weights = compiled(build, points[0].shape, dtype)
    for point in points:
        at = point.astype(dtype)
        expected = slopes(exact, at, weights)
        tolerance = (1e-4 if dtype == "float32" else 1e-7) * np.abs(expected).max() + 1e-9
        np.testing.assert_allclose(f(at), expected, 0, tolerance, err_msg=str(at))


def of_eigenvalues(function):
    def build(a):
        w, v = eigh(a)
        return T.dot(v * function(w), v.T)

    return build


def exactly_of_eigenvalues(function):
    def exact(m):
        w, v = mp.eigsy(mp.matrix([[m[max(i, j), min(i, j)] for j in range(m.rows)] for i in range(m.rows)]))
        return v * mp.diag([function(i, x) for i, x in enumerate(w)]) * v.T

    return exact


def of_singular_values(function, full=False):
    def build(a):
        u, s, vt = svd(a, full)
        return T.dot(u[:, : s.shape[0]] * function(s), vt[: s.shape[0]])

    return build


def exactly_of_singular_values(function):
    def exact(m):
        u, s, vt = mp.svd_r(m)
        return u * mp.diag([function(i, x) for i, x in enumerate(s)]) * vt

    return exact


DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])
POSITIVE = [np.eye(3), symmetric(2, 2, 5), symmetric(1, 1 + 3e-6, 1.001), symmetric(1, 1 + 1e-12, 3)]
SINGULAR = [np.zeros((3, 3)), symmetric(0, 0, 1), np.diag([0.0, 0, 2])]
TINY = [scale * symmetric(1, 2, 3) for scale in (3e-10, 1e-9, 3e-9, 1e-8)]
EIGENVALUE_FUNCTIONS = {
    "sqrt": (T.sqrt, lambda i, x: mp.sqrt(x), [*POSITIVE, 1e-12 * np.eye(3), 1e12 * symmetric(2, 2, 5)]),
    "log": (T.log, lambda i, x: mp.log(x), [*POSITIVE, np.diag([1e-9, 1e-9, 1]), np.diag([1e-9, 2e-9, 1])]),
    "exp": (T.exp, lambda i, x: mp.exp(x), [*SINGULAR, 1e-12 * np.eye(3), *TINY, 40 * np.eye(3)]),
    "whiten": (lambda w: (w + 2.0**-17) ** -0.5, lambda i, x: (x + 2.0**-17) ** -0.5, [np.eye(3), *SINGULAR]),
    "clip": (lambda w: T.maximum(w, 0.5), lambda i, x: max(x, 0.5), [*POSITIVE[:2], *SINGULAR]),
    "floor": (lambda w: T.sqrt(T.maximum(w, 2.0**-20)), lambda i, x: mp.sqrt(max(x, 2.0**-20)), SINGULAR),
    "cube": (lambda w: (w - 1) ** 3, lambda i, x: (x - 1) ** 3, POSITIVE[:2]),
    "top two": (lambda w: T.arange(3) > 0, lambda i, x: i > 0, [symmetric(1, 3, 3), symmetric(1, 3, 3 + 1e-6)]),
    "top one": (lambda w: T.arange(3) > 1, lambda i, x: i > 1, [symmetric(1, 1, 3), *SINGULAR[1:]]),
}


@DTYPES
@pytest.mark.parametrize("name", EIGENVALUE_FUNCTIONS)
def test_functions_of_a_symmetric_matrix(name, dtype):
    ours, exact, points = EIGENVALUE_FUNCTIONS[name]
    check(of_eigenvalues(ours), exactly_of_eigenvalues(exact), points, dtype)


@DTYPES
@pytest.mark.parametrize(("shape", "full"), [((3, 3), False), ((4, 2), False), ((2, 4), True)])
def test_functions_of_singular_values(shape, full, dtype):
    count = min(shape)
    tied = [np.eye(*shape), general(*shape, *[2] * count), general(*shape, *1 + 1e-5 * np.arange(count))]
    check(of_singular_values(T.ones_like, full), exactly_of_singular_values(lambda i, x: 1), tied, dtype)
    deficient = [np.zeros(shape), general(*shape, 2), tied[1]]
    check(of_singular_values(T.tanh, full), exactly_of_singular_values(lambda i, x: mp.tanh(x)), deficient, dtype)
    best = of_singular_values(lambda s: s * (T.arange(count) < 1), full)
    check(best, exactly_of_singular_values(lambda i, x: x * (i < 1)), deficient[1:2], dtype)


@DTYPES
def test_symmetric_functions_of_the_values(dtype):
    points = [np.eye(3), general(3, 3, 2, 2, 1)]
    check(lambda a: norm(a, "nuc"), lambda m: sum(mp.svd_r(m, compute_uv=False)), points, dtype)
    check(lambda a: norm(a, -2), lambda m: min(mp.svd_r(m, compute_uv=False)), points[1:], dtype)
    check(lambda a: (svd(a)[1] ** 2).sum(), lambda m: sum(x**2 for x in m), [*points, *SINGULAR], dtype)


def test_rotation_for_points_in_a_plane():
    def ours(a):
        u, _, vt = svd(a)
        return T.dot(T.set_subtensor(u[:, -1], u[:, -1] * T.sgn(det(T.dot(u, vt)))), vt)

    def exact(m):
        return exactly_of_singular_values(lambda i, x: mp.sign(mp.det(m)) if i == 2 else 1)(m)

    check(ours, exact, [general(3, 3, 2, 1), general(3, 3, 1, 1)], "float64")


@pytest.mark.parametrize("side", [0, 2])
def test_a_null_vector_keeps_its_sign(side):
    def ours(a):
        return svd(a)[0][:, -1] if side == 0 else svd(a)[2][-1]

    at = general(3, 3, 2, 1)
    a = T.dmatrix()
    chosen = ours(a).eval({a: at})

    def exact(m):
        vector = mp.svd_r(m)[0][:, 2] if side == 0 else mp.svd_r(m)[2][2, :]
        return vector * mp.sign(mp.fdot(vector, chosen.tolist()))

    check(ours, exact, [at], "float64")


@pytest.mark.parametrize("basis", [svd, lambda a: qr(a, "complete")])
def test_vectors_that_complete_a_basis(basis):
    def projector(a):
        rest = basis(a)[0][:, 2:]
        return T.dot(rest, rest.T)

    check(projector, lambda m: mp.eye(4) - m * (m.T * m) ** -1 * m.T, [normal(4, 2), np.eye(4, 2)], "float64")
    assert np.isnan(compiled(lambda a: basis(a)[0][:, 3], (4, 2))[0](normal(4, 2))).all()


def test_eig():
    def exponential(a):
        w, v = eig(a)
        return T.dot(v * T.exp(w), matrix_inverse(v))

    a, weights = T.dmatrix(), normal(3, 3)
    f = symgraph.function([a], T.grad((exponential(a) * weights).sum(), a), mode="fast_compile")
    for at in (np.eye(3), np.array([[1.0, 0, 2], [0, 1, 3], [0, 0, 2]])):
        np.testing.assert_allclose(f(at), scipy.linalg.expm_frechet(at.T, weights)[1], 1e-7)
    assert np.isnan(T.grad((eig(a)[0] ** 2).sum(), a).eval({a: [[1, 1], [0, 1]]})).all()


NO_GRADIENT = {
    "one vector of a pair": (lambda a: eigh(a)[1][:, 0] ** 2, symmetric(1, 1, 3)),
    "one value of a pair": (lambda a: eigh(a)[0][0], symmetric(1, 1, 3)),
    "largest value": (lambda a: eigh(a)[0].max(), np.eye(3)),
    "spectral norm": (lambda a: norm(a, 2), rotation(3)),
    "a small kink": (lambda a: norm(a, "nuc") + norm(a, 2) / 1000, rotation(3)),
    "nuclear norm": (lambda a: norm(a, "nuc"), general(3, 3, 2, 1)),
    "nuclear norm of zeros": (lambda a: norm(a, "nuc"), np.zeros((4, 2))),
    "clipped at the tie": (of_eigenvalues(lambda w: T.maximum(w, 1)), np.eye(3)),
    "a subspace that splits a pair": (of_eigenvalues(lambda w: T.arange(3) > 1), symmetric(1, 3, 3)),
    "polar factor": (of_singular_values(T.ones_like), general(4, 2, 1)),
    "even function of singular values": (of_singular_values(T.cos), general(3, 3, 2, 1)),
    "qr of dependent columns": (lambda a: qr(a)[0], general(4, 2, 1)),
    "qr of zeros": (lambda a: qr(a)[0], np.zeros((3, 3))),
}


@DTYPES
@pytest.mark.parametrize("name", NO_GRADIENT)
def test_nan_where_there_is_no_gradient(name, dtype):
    build, at = NO_GRADIENT[name]
    assert np.isnan(compiled(build, at.shape, dtype)[0](at.astype(dtype))).all()


def test_values_that_are_recomputed_from_the_vectors_give_no_wrong_number():
    def exponential(x):
        _, v = eigh(T.dot(x.T, x))
        return T.dot(v * T.exp((T.dot(x, v) ** 2).sum(0)), v.T)

    assert np.isnan(compiled(exponential, (3, 3))[0](np.eye(3))).all()


@DTYPES
def test_whitening_fewer_samples_than_features(dtype):
    def exact(m):
        return m * exactly_of_eigenvalues(lambda i, x: (x + 2.0**-7) ** -0.5)(m.T * m)

    whiten = of_eigenvalues(lambda w: (w + 2.0**-7) ** -0.5)
    check(lambda x: T.dot(x, whiten(T.dot(x.T, x))), exact, [normal(2, 4) / 4, np.eye(2, 4)], dtype)


def test_a_second_derivative_for_something_made_from_tied_factors_is_not_lost():
    a = T.dmatrix()
    root = of_eigenvalues(T.sqrt)(a)
    second = T.grad(T.grad((root**3).sum(), a).sum(), root)
    f = symgraph.function([a], second, mode="fast_compile")
    assert np.isfinite(f(symmetric(1, 2, 3))).all() and np.isnan(f(np.eye(3))).all()


def test_close_values_are_not_a_tie():
    exact = exactly_of_eigenvalues(lambda i, x: i > 1)
    check(of_eigenvalues(lambda w: T.arange(3) > 1), exact, [np.diag([1, 3, 3 + 1e-9])], "float64")
    check(of_eigenvalues(lambda w: T.arange(3) > 1), exact, [np.diag([1, 3, 3 + 1e-5])], "float32")


@DTYPES
def test_a_gradient_of_zero_is_not_taken_for_disagreement(dtype):
    at, polar = rotation(3).astype(dtype), of_singular_values(T.ones_like)
    for build in (lambda a: ((polar(a) - at) ** 2).sum(), lambda a: (polar(a) ** 2).sum()):
        assert np.abs(compiled(build, (3, 3), dtype)[0](at)).max() < 1e-5


def test_each_matrix_of_a_stack_is_judged_alone():
    a = T.dtensor3()
    stack = np.array([np.diag([1.0, 1, 2]), np.eye(3), np.diag([1.0, 2, 3]), np.full((3, 3), np.nan)])
    found = T.grad(eigh(a)[0][:, -1].sum(), a).eval({a: stack})
    np.testing.assert_allclose(found[[0, 2]], [np.diag([0, 0, 1])] * 2, atol=1e-9)
    assert np.isnan(found[[1, 3], -1]).all()


def test_least_squares_of_deficient_rank():
    at, b = general(4, 3, 2), normal(4)

    def exact(m):
        return exactly_of_singular_values(lambda i, x: 0 if i else 1 / x)(m).T * mp.matrix(b.tolist())

    check(lambda a: lstsq(a, b)[0], exact, [at], "float64")


@pytest.mark.parametrize("spelling", ["unrolled", "scan", "ifelse"])
def test_several_factorisations_and_control_flow(spelling):
    root, a, weights = of_eigenvalues(T.sqrt), T.dmatrix(), symmetric(*range(3))
    result = a
    for _ in range(6):
        result = root(result)
    if spelling == "scan":
        result = symgraph.scan(root, outputs_info=a, n_steps=6)[0][-1]
    if spelling == "ifelse":
        result = symgraph.ifelse(a[0, 0] > 0, result, a)
    found = symgraph.function([a], T.grad((result * weights).sum(), a), mode="fast_compile")(np.eye(3))
    np.testing.assert_allclose(found, (np.tril(weights) + np.tril(weights, -1)) / 64, atol=1e-9)


def test_vectors_that_leave_a_loop_give_no_wrong_zero():
    stack = T.dtensor3()
    (w, v), _ = symgraph.map(eigh, stack)
    logarithm = T.dot(v[0] * T.log(w[0]), v[0].T)
    assert np.isnan(T.grad(logarithm[1, 0], stack).eval({stack: np.eye(2)[None]})).all()


def test_forward_mode_and_second_derivatives():
    a, direction, weights = T.dmatrix(), symmetric(1, -2, 3), normal(3, 3)
    found = []
    for inverse in (of_eigenvalues(T.inv), matrix_inverse):
        result = inverse((a + a.T) / 2)
        curvature = T.grad((T.grad((result**2 * weights).sum(), a) * direction).sum(), a)
        f = symgraph.function([a], [T.Rop(result, a, direction), curvature], mode="fast_compile")
        found.append([f(at) for at in (np.eye(3), symmetric(2, 2, 5))])
    np.testing.assert_allclose(*found, atol=1e-4)


def test_compiled_stored_and_guarded(backend):
    polar = of_singular_values(T.ones_like)
    f, weights = compiled(polar, (3, 3), "float32", "nanguard")
    for g in (f, pickle.loads(pickle.dumps(f))):
        np.testing.assert_allclose(g(np.eye(3, dtype="float32")), (weights - weights.T) / 2, atol=1e-6)
    with pytest.raises(symgraph.NanGuardError, match=r"(?s)u, s, vt = svd.*singular\s+values\s+are\s+equal"):
        f(np.zeros((3, 3), "float32"))
