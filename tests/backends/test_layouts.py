"""Short rows, transposed operands and shifted slices are rearranged to suit vectors, with the same results."""

import numpy as np
import pytest
import scipy.special
from backends.random_graphs import check, joined, random_case

import symgraph
import symgraph.tensor as T
from symgraph import config
from symgraph.backends.c import across_rows
from symgraph.backends.loops import patches

pytestmark = pytest.mark.usefixtures("verified")

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [5, 9, 19, 30])
def test_a_mixture_with_short_rows(dtype, width):
    x, centres = T.matrix("x", dtype), T.matrix("centres", dtype)
    logs = -0.5 * ((x[:, None] - centres[None]) ** 2).sum(2)
    f = symgraph.function([x, centres], [T.nnet.softmax(logs), T.grad(T.logsumexp(logs, 1).sum(), centres)])
    means = RANDOM.normal(size=(width, 6)).astype(dtype)
    for rows in (1001, 70, 3, 0):
        data = RANDOM.normal(size=(rows, 6)).astype(dtype)
        gaps = data[:, None].astype("float64") - means
        shares = scipy.special.softmax(-0.5 * (gaps**2).sum(2), axis=1) if rows else np.zeros((0, width))
        found = f(data, means)
        np.testing.assert_allclose(found[0], shares, rtol=1e-4)
        np.testing.assert_allclose(found[1], (shares[..., None] * gaps).sum(0), rtol=1e-4, atol=1e-4)
        assert "transpose_" in f.source()


def test_short_rows_of_state_give_the_same_bits_under_the_guard():
    start, runs = RANDOM.normal(size=(3000, 11)).astype("float32"), set()
    for config.threads, mode in [(1, None), (3, None), (2, "nanguard")]:  # noqa: B020
        w = symgraph.shared(start)
        f = symgraph.function([], w.sum(0), updates={w: w - T.nnet.softmax(w) * w.sum(1, keepdims=True)}, mode=mode)
        runs.add(f().tobytes() + w.get_value().tobytes())
        assert "transpose_" in f.source()
    expected = start - scipy.special.softmax(start, axis=1) * start.sum(1, keepdims=True)
    np.testing.assert_allclose(w.get_value(), expected, atol=1e-5)
    assert len(runs) == 1


def test_a_sum_over_the_outer_axis_beside_short_rows(monkeypatch):
    monkeypatch.setattr(across_rows, "_LEAST_GAIN", 0)
    x, data = T.dtensor3("x"), RANDOM.normal(size=(40, 4000, 9))
    sums, roots = symgraph.function([x], [x.sum(0), T.sqrt(abs(x))])(data)
    np.testing.assert_allclose(sums, data.sum(0), atol=1e-12)
    np.testing.assert_allclose(roots, np.sqrt(abs(data)))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_transposing_keeps_every_bit(dtype):
    x = T.tensor3("x", dtype)
    f = symgraph.function([x], [x.transpose(0, 2, 1), x.T[::-1]])
    for shape in (2, 37, 50), (17, 5, 16), (1, 16, 7), (3, 1, 1), (2, 0, 9):
        data = np.frombuffer(RANDOM.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)
        assert [y.tobytes() for y in f(data)] == [data.transpose(0, 2, 1).tobytes(), data.T[::-1].tobytes()]


def test_the_gradient_of_a_stencil_writes_each_element_once(modules):
    u = T.dmatrix("u")
    laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    f = symgraph.function([u], T.grad((laplacian**2).sum() / 2, u))
    for shape in (200, 300), (4, 9000), (3, 3), (250, 200):
        data = RANDOM.normal(size=shape)
        inner = np.pad((np.diff(data, 2, axis=0)[:, 1:-1] + np.diff(data, 2, axis=1)[1:-1]), 2)
        expected = np.diff(inner, 2, axis=0)[:, 1:-1] + np.diff(inner, 2, axis=1)[1:-1]
        np.testing.assert_allclose(f(data), expected, atol=1e-12)
    result = modules[0].program.outputs[0]
    assert all(access.writes for kernel in modules[0].kernels for access in kernel.accesses if access.buffer is result)


@pytest.mark.parametrize("first", range(0, 24, 6))
def test_random_graphs_with_every_rearrangement(monkeypatch, first):
    monkeypatch.setattr(across_rows, "_LEAST_GAIN", 0)
    monkeypatch.setattr(patches, "_FEWEST_ELEMENTS", 2)
    check(joined([random_case(seed, lengths=(3, 9, 20, 70, 130)) for seed in range(first, first + 6)]), "c")
