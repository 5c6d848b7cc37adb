"""Functions that NumPy also has, compared with it, and their gradients compared with finite differences."""

import numpy as np
import pytest
import scipy.special
from tensor.checks import assert_same, check_gradient, normal, run

import symgraph.tensor as T

ARRAYS = normal(4), normal(3, 4), normal(2, 3, 4), normal(2, 4, 3)
LABELS = np.array([3, 0, 3, 1, 5])

# Each is run with N as NumPy, and as symgraph.tensor. v, m, t and u are the arrays above.
SHARED_SPELLING = """
t.sum(); t.sum((0, 2)); t.sum(-1, keepdims=True); t.sum(()); m.prod(); t.prod((0, 1)); t.mean(); t.mean((1, -1))
t.mean(1, keepdims=True); t.var(); t.var((0, 2), ddof=1); t.std(1, keepdims=True); t.max((0, 1)); t.min(); N.ptp(m, 0)
t.cumsum(); t.cumsum(1); m.cumprod(0); m.cumprod(); N.diff(t); N.diff(t, 2, 1)
t.reshape((4, -1)); t.reshape(24); t.reshape(u.shape); t.reshape((t.shape[2], t.size // 4)); t.flatten(); t.ravel()
t.T; t.transpose(1, 0, 2); t.transpose((2, 0, 1)); t.swapaxes(0, -1); N.moveaxis(t, 0, -1); N.flip(t, (0, 2))
N.squeeze(t[None]); N.squeeze(t[:1], 0); N.expand_dims(m, -1); N.broadcast_to(v, (2, 4)); t.copy()
N.concatenate([m, m[:1], m[:0]]); N.concatenate((t, t), -1); N.stack([m, m * 2], 1); N.stack([v, v], axis=-1)
N.roll(t, 1, 1); N.roll(t, -9, 2); N.roll(m, 5); N.roll(m, m.shape[0], 1); N.roll(m[:0], 1, 0)
N.tile(v, 2); N.tile(m, (2, 1, 3)); N.tile(t, (2, 1)); N.tile(m, m.shape); N.tile(m, (0, 1))
N.repeat(m, 2); m.repeat(3, 0); N.repeat(m, [2, 0, 1], 0); N.repeat(t, [2], -1); N.repeat(v, m.shape[0])
N.dot(v, v); N.dot(m, v); N.dot(v, m.T); m.dot(m.T); N.dot(t, v); N.dot(t, m.T); N.dot(m, u); N.dot(t, u); N.dot(v, u)
N.dot(v[0], m); N.dot(t[:, :, :0], m.T[:0]); N.dot(t[:0], m.T); t @ u; m @ u; v @ u; t @ v; N.outer(v, m)
N.tensordot(t, m); N.tensordot(v, m, 0); N.tensordot(t, u, ([0, 1], [0, 2]))
N.tensordot(t, u, ([0, 1, 2], [0, 2, 1])); N.tensordot(t, m, (1, 0))
N.tril(m); N.triu(t, 1); N.tril(m, -1); N.diag(v); N.diag(v, -2); N.diag(m, 1); N.diag(m, 7); t.diagonal(-1, 2, 0)
N.trace(m); t.trace(1); N.sort(t); N.sort(t, 0); N.sort(m, None); N.cov(m); N.cov(m, rowvar=False); N.cov(v, m)
N.take(m, [5, 0]); t.take([[0, 1], [2, 2]], 1); N.take(v, [-7, 9], mode="wrap"); N.take(v, [-7, 9], mode="clip")
N.take_along_axis(m, N.argsort(-m, 0), 0); N.compress([0, 1, 1], m, 0); m.compress([1, 0, 1]); N.unique(N.tile(v, 2))
N.choose([0, 2, 1, 0], m); N.choose([[0], [5]], [v, -v], mode="wrap"); N.bincount([3, 0, 3, 1], v, 6)
N.where(m > 0, m, v); m.clip(-0.5, 0.5); N.maximum(m, v); abs(m) ** v; m % v; N.deg2rad(v); N.rad2deg(v); -m / v
N.logaddexp(m, v); N.sin(m) + N.cos(v); divmod(2, v)[1]
"""
WITHOUT_GRADIENT = """
t.argmax(); t.argmax(1); t.argmin(-1, keepdims=True); t.argmin(keepdims=True); v[0].argmax(); N.argsort(t, 1)
(m > 1).any(0); (m > -1).all(1, keepdims=True); m[:0].any(); m[:0].all(); (m > 0).sum(); (m > 0).mean(0)
(m > 0).cumsum(); N.diff(m > 0); N.flatnonzero(m > 0); (m > 0).nonzero()[1]; N.isclose(m, m + 1e-6 * v)
N.allclose(m, m); N.isclose(v * np.inf, abs(v) * np.inf); N.isclose(v * np.nan, v * np.nan, equal_nan=True)
N.arange(5); N.arange(7, -3, -3); N.arange(0, 0.3, 0.1); N.arange(3, 1); N.arange(1, t.size, m.shape[0])
N.arange(t.size, 2, -v.size); N.arange(v[0] - 2, v[0], 0.3); N.linspace(-1, 2, 7); N.linspace(0, 1, 4, endpoint=False)
N.eye(3); N.eye(v.size, 3, -1); N.tri(3, 4, 1); N.zeros(m.shape); N.ones((2, v.size)); N.zeros(()); N.full(3, 0.1)
N.ones_like(m); N.full_like(m, 0.1); N.mgrid[0:2, 1:7:2][1]; N.ogrid[0:2, 1:7:2][0]; N.bartlett(5); N.bartlett(4)
N.searchsorted(N.sort(v), m); N.searchsorted(v, v, "right", N.argsort(v)); N.bincount([3, 0, 3]); N.round(m * 3)
N.unique([3, 1, 3], True, True, True)[2]; N.unique(N.tile(m > 0, 2), axis=1); N.unravel_index([5, 22], t.shape)[1]
N.unravel_index([5, 22], (2, 3, 4), "F")[2]; N.ravel_multi_index(([1, 2], [3, 0]), m.shape)
N.ravel_multi_index(([1, 5], [-1, 0]), (3, 4), "wrap", "F"); m // v; t.shape[::-1]; N.isfinite(v * [1, np.inf, 1, 1])
"""


def expressions(text):
    return [piece.strip() for line in text.strip().splitlines() for piece in line.split(";")]


def formula(text, module):
    return eval(f"lambda v, m, t, u: {text}", {"N": module, "np": np})


@pytest.mark.parametrize("text", expressions(SHARED_SPELLING) + expressions(WITHOUT_GRADIENT))
def test_value(text):
    result, expected = run(formula(text, T), *ARRAYS), formula(text, np)(*ARRAYS)
    assert_same(result, expected)
    assert result.dtype == np.asarray(expected).dtype


@pytest.mark.parametrize("text", expressions(SHARED_SPELLING))
def test_gradient(text):
    check_gradient(lambda *xs: [formula(text, T)(*xs), sum(x.sum() for x in xs)], *ARRAYS)


THEANO_SPELLING = {
    "T.flatten(t, 2)": "t.reshape(2, 12)",
    "t.dimshuffle(2, 'x', 0, 1)": "t.transpose(2, 0, 1)[:, None]",
    "T.shape_padright(T.shape_padleft(v, 2))": "v[None, None, :, None]",
    "T.alloc(v, 2, 4)": "np.stack([v, v])",
    "T.fill(m[:, :, None], v)": "np.broadcast_to(v, (3, 4, 4))",
    "T.join(1, m, m)": "np.hstack([m, m])",
    "T.stack(v, v)": "np.stack([v, v])",
    "T.stacklists([[v[0], v[1]], [v[2], v[3]]])": "v.reshape(2, 2)",
    "T.split(m, [1, 0, 3], 3, axis=1)[2]": "m[:, 1:]",
    "T.tile(m, T.argsort([3, 1, 2])[:2], ndim=3)": "np.tile(m, (1, 1, 2))",
    "m.reshape(T.argsort([3, 1, 2])[:2] * [1, 6], ndim=2)": "m.reshape(1, 12)",
    "T.batched_dot(t, u)": "t @ u",
    "T.batched_dot(t, u[:, :, 0])": "np.einsum('bij,bj->bi', t, u[:, :, 0])",
    "T.batched_dot(m, m)": "(m * m).sum(1)",
    "T.batched_dot(m[:, 0], m)": "m[:, :1] * m",
    "T.batched_tensordot(t, u, [[1, 2], [2, 1]])": "np.einsum('bij,bji->b', t, u)",
    "T.batched_tensordot(t, u, 0)": "np.einsum('bij,bkl->bijkl', t, u)",
    "t.norm(1, 0) + t.norm(2, 0) + t.norm(3, 0) + t.norm(np.inf, 0)": "sum(norm(t, p, 0) for p in (1, 2, 3, np.inf))",
    "t.var(1, corrected=True)": "t.var(1)",
    "T.logsumexp(t, (0, 2))": "special.logsumexp(t, (0, 2))",
    "T.topk(m, 2)": "np.sort(m)[:, :1:-1]",
    "T.topk(m, -2, axis=0)": "np.sort(m, 0)[:2]",
    "T.permute_row_elements(m, [2, 0, 3, 1], True)": "m[:, [1, 3, 0, 2]]",
    "T.extra_ops.fill_diagonal(m, v[0])": "np.where(np.eye(3, 4), v[0], m)",
    "T.extra_ops.fill_diagonal_offset(m, v[0], -1)": "np.where(np.eye(3, 4, -1), v[0], m)",
    "T.extra_ops.to_one_hot([[2, 0, 2]], 4) * m": "np.eye(4)[[[2, 0, 2]]] * m",
    "T.xlogx.xlogx(T.maximum(m, 0))": "special.xlogy(np.maximum(m, 0), np.maximum(m, 0))",
    "T.xlogx.xlogy0(m * (m > 0), m)": "special.xlogy(m * (m > 0), m)",
    "T.nnet.relu(m, 0.1)": "np.where(m > 0, m, 0.1 * m)",
    "T.nnet.relu(m, v)": "np.where(m > 0, m, v * m)",
    "T.nnet.elu(m, 2)": "np.where(m > 0, m, 2 * np.expm1(m))",
    "T.nnet.selu(m)": "1.0507009873554805 * np.where(m > 0, m, 1.6732632423543772 * np.expm1(m))",
    "T.nnet.hard_sigmoid(m * 3)": "np.clip(0.6 * m + 0.5, 0, 1)",
    "T.nnet.softsign(m)": "m / (1 + abs(m))",
    "T.nnet.softmax(v)": "special.softmax(v)[None]",
    "T.nnet.logsoftmax(t, axis=1)": "special.log_softmax(t, 1)",
    "T.nnet.categorical_crossentropy(T.nnet.softmax(m), [3, 0, 3])": "-special.log_softmax(m, 1)[range(3), [3, 0, 3]]",
    "T.nnet.categorical_crossentropy(abs(t), [[1, 1, 1], [1, 1, 1]])": "-np.log(abs(t[..., 1]))",
    "T.nnet.categorical_crossentropy(abs(m), m)": "-(m * np.log(abs(m))).sum(1)",
    "T.nnet.crossentropy_softmax_1hot_with_bias(m, v, [1, 1, 1])[0]": "-special.log_softmax(m + v, 1)[:, 1]",
    "T.nnet.binary_crossentropy(T.nnet.sigmoid(m), v)": "np.logaddexp(0, m) - m * v",
    "T.nnet.sigmoid_binary_crossentropy(m, v)": "np.logaddexp(0, m) - m * v",
    "T.fft.rfft(t, 'ortho')[..., 1]": "np.fft.rfft2(t, norm='ortho').imag",
    "T.fft.irfft(T.fft.rfft(u), is_odd=True)": "u",
    "T.fft.irfft(t.dimshuffle(1, 2, 0))": "np.fft.irfft(t[0] + 1j * t[1])",
}


@pytest.mark.parametrize("text", THEANO_SPELLING)
def test_functions_that_numpy_spells_otherwise(text):
    names = {"T": T, "np": np, "special": scipy.special, "norm": np.linalg.norm}
    ours, theirs = (eval(f"lambda v, m, t, u: {source}", names) for source in (text, THEANO_SPELLING[text]))
    assert_same(run(ours, *ARRAYS), theirs(*ARRAYS))
    check_gradient(lambda *xs: [ours(*xs), sum(x.sum() for x in xs)], *ARRAYS)


def test_hierarchical_softmax_gives_the_same_for_targets_as_for_all():
    def build(x, w1, b1, w2, b2):
        return [T.nnet.h_softmax(x, 5, 6, 2, 3, w1, b1, w2, b2, target) for target in (None, LABELS)]

    everything, chosen = run(build, normal(5, 4), normal(4, 2), normal(2), normal(2, 4, 3), normal(2, 3))
    assert_same(everything.sum(1), np.ones(5))
    assert_same(chosen, everything[range(5), LABELS])


def test_confusion_matrix():
    counts, classes = run(T.nnet.confusion_matrix, np.array([7, 2, 2, 7]), np.array([7, 7, 2, 9]))
    assert (counts.tolist(), classes.tolist()) == ([[1, 1, 0], [0, 1, 1], [0, 0, 0]], [2, 7, 9])


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("N.split(v, [1, 2], 2)", ValueError),
        ("N.split(v, [5, -1], 2)", ValueError),
        ("N.repeat(v, [1, 2])", ValueError),
        ("N.bincount([1, -1])", AssertionError),
        ("N.dot(m, m)", ValueError),
        ("N.batched_dot(t[0][None], u)", ValueError),
        ("N.tensordot(t, u, 4)", ValueError),
        ("N.squeeze(m, 0)", ValueError),
        ("N.arange(0, 3, 0)", ValueError),
        ("N.zeros(v.size / 2)", TypeError),
        ("N.specify_shape(m, (4, 3))", AssertionError),
        ("N.unravel_index([12], m.shape)[0]", AssertionError),
        ("N.nnet.categorical_crossentropy(m, [0])", ValueError),
        ("N.nnet.categorical_crossentropy(m, [0, 1, 4])", IndexError),
        ("N.nnet.categorical_crossentropy(m, m[:, 0])", TypeError),
        ("N.extra_ops.to_one_hot([4], 4)", IndexError),
    ],
)
def test_bad_input(text, error):
    with pytest.raises(error):
        run(formula(text, T), *ARRAYS)


def test_on_each_back_end(backend):
    texts = expressions(SHARED_SPELLING) + expressions(WITHOUT_GRADIENT)
    texts = texts[::4] if backend == "cuda" else texts  # nvcc is slow
    results = run(lambda *xs: [formula(text, T)(*xs) for text in texts], *ARRAYS, mode="fast_run")
    for text, result in zip(texts, results, strict=True):
        assert_same(result, formula(text, np)(*ARRAYS), name=text)
