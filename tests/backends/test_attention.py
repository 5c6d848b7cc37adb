"""Attention, written as the plain formula, runs tile by tile: in linear memory, and without the masked columns."""

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.backends.loops import recomputation

pytestmark = pytest.mark.usefixtures("verified")

ON_NUMPY = symgraph.Mode(linker="py")
LENGTH, SIZE = 200, 8


@pytest.fixture(autouse=True)
def recomputation_at_small_sizes(monkeypatch):
    monkeypatch.setattr(recomputation, "_LEAST_BYTES", 1 << 16)


def windows(compiled):
    return sum(kernel.window is not None for kernel in compiled.kernels)


def largest_stored(compiled):
    """In elements."""
    stored = [a.buffer for k in compiled.kernels for a in k.accesses if a.writes and a.buffer not in k.row_local]
    return max(compiled.program.sizes.hint(buffer.size) for buffer in stored)


def causal(scores):
    return T.arange(scores.shape[-2])[:, None] >= T.arange(scores.shape[-1])[None, :]


def softmax(scores):
    return T.nnet.softmax(scores, axis=-1)


def by_hand(scores):
    shares = T.exp(scores - scores.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


def band(scores):
    distance = T.arange(scores.shape[-2])[:, None] - T.arange(scores.shape[-1])[None, :]
    return (distance >= 0) & (distance < 40)


# From the scores, a mask of 0 and 1 for each sequence's keys, and a matrix of noise, to the weights.
WEIGHTS = {
    "causal": lambda s, keys, noise: softmax(T.switch(causal(s), s, -1e9)),
    "filled with -inf": lambda s, keys, noise: softmax(T.switch(~causal(s), -np.inf, s)),
    "by hand": lambda s, keys, noise: by_hand(T.switch(causal(s), s, -1e9)),
    "sliding window": lambda s, keys, noise: softmax(T.switch(band(s), s, -1e9)),
    "padding": lambda s, keys, noise: softmax(T.switch(keys > 0, s, -1e9)),
    "added": lambda s, keys, noise: softmax(s + (1 - keys) * -10000),
    "bias and added": lambda s, keys, noise: softmax(s + noise + T.switch(causal(s), 0, -np.inf).astype(s.dtype)),
    "multiplied": lambda s, keys, noise: softmax(s * keys - (1 - keys) * 1e9),
    "capped": lambda s, keys, noise: softmax(T.switch(causal(s), 5 * T.tanh(s / 5), -1e9)),
    "dropout": lambda s, keys, noise: softmax(T.switch(causal(s), s, -1e9)) * (noise > -1) / 0.84,
    "no softmax": lambda s, keys, noise: T.switch(causal(s), T.nnet.relu(s) / 50, 0),
}


def attend(q, k, v, weights):
    return T.matmul(weights(T.matmul(q, k.swapaxes(-1, -2)) * np.float32(SIZE**-0.5)), v)


def program(name, layers=1, dtype="float64"):
    q, k, v = (T.tensor4(letter, dtype) for letter in "qkv")
    keys, noise = T.matrix("keys", dtype), T.matrix("noise", dtype)
    x = q
    for _ in range(layers):
        x = attend(x, k, v, lambda scores: WEIGHTS[name](scores, keys[:, None, None, :], noise))
        x = x - x.mean(2, keepdims=True)  # which needs all rows, so the gradient is a later kernel
    return [q, k, v, keys, noise], [x, *symgraph.grad(T.sin(x).sum(), [q, k, v])]


def arguments(length=LENGTH, dtype="float64", batch=2):
    rng = np.random.default_rng(0)
    keys = np.arange(length) < np.array([length // 2 + 3, length - 50])[:batch, None]
    arrays = [*rng.standard_normal((3, batch, 2, length, SIZE)), keys, rng.standard_normal((length, length))]
    return [array.astype(dtype) for array in arrays]


def both(inputs, outputs, **options):
    modes = options.pop("mode", None), ON_NUMPY
    return [symgraph.function(inputs, outputs, mode=mode, on_unused_input="ignore", **options) for mode in modes]


def assert_agree(compiled, reference, values, tolerance=1e-11):
    for found, expected in zip(compiled(*values), reference(*values), strict=True):
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", WEIGHTS)
def test_no_weights_are_stored_and_masked_columns_are_skipped_in_both_passes(name, modules):
    assert_agree(*both(*program(name)), arguments())
    assert largest_stored(modules[0]) <= LENGTH**2  # a mask may be, but not each head's scores
    assert windows(modules[0]) == 2


def test_two_layers_in_float32_at_changing_lengths(modules):
    functions = both(*program("causal", layers=2, dtype="float32"))
    for length, batch in [(200, 2), (333, 2), (130, 1), (257, 2), (3, 2), (1, 1), (190, 0), (520, 2)]:
        assert_agree(*functions, arguments(length, "float32", batch), tolerance=2e-4)
    assert [windows(compiled) for compiled in modules[:2]] == [4, 4]


def test_what_hidden_columns_would_add_is_never_lost(modules):
    """Each case makes the columns outside a window count, so that the tile has to run again."""
    functions = both(*program("padding"))
    for position, index, value in [
        (2, (0, 1, -1, 0), np.nan),  # 0 * NaN
        (2, (1, 0, -1, 3), np.inf),
        (1, (1, 1, -2, 0), np.nan),
        (3, 0, 0),  # no key is visible, so each counts alike
    ]:
        values = arguments()
        values[position][index] = value
        assert_agree(*functions, values)
    values = arguments()
    values[0][0, 0, 150], values[1][0, 0] = -1e5, 1e5  # the visible scores are lower than the masked ones
    assert_agree(*functions, values, tolerance=1e-6)
    assert windows(modules[0]) == 2


def test_a_mask_that_hides_nothing_gives_the_right_sum(modules):
    q, k, v = T.dmatrices("qkv")
    output = attend(q, k, v, lambda scores: T.switch(causal(scores), scores, 1.5))
    values = list(np.random.default_rng(0).standard_normal((3, 1100, SIZE)))
    assert_agree(*both([q, k, v], [output, *symgraph.grad(T.sin(output).sum(), [q, k, v])]), values, 1e-9)
    assert windows(modules[0]) == 1 and largest_stored(modules[0]) < 1100**2 / 10


def test_heads_that_share_their_keys(modules):
    q, k, v = T.dtensor5("q"), T.dtensor4("k"), T.dtensor4("v")
    output = attend(q, k[:, :, None], v[:, :, None], lambda scores: softmax(T.switch(causal(scores), scores, -1e9)))
    rng = np.random.default_rng(0)
    values = [rng.standard_normal((2, 2, 3, LENGTH, SIZE)), *rng.standard_normal((2, 2, 2, LENGTH, SIZE))]
    assert_agree(*both([q, k, v], [output, *symgraph.grad(T.sin(output).sum(), [q, k, v])]), values)
    assert windows(modules[0]) == 1 and largest_stored(modules[0]) < LENGTH**2


def test_the_guard_gives_the_same_bits_and_names_the_line_and_the_element(modules):
    inputs, outputs = program("filled with -inf")
    plain, guarded = (
        symgraph.function(inputs, outputs, mode=mode, on_unused_input="ignore") for mode in (None, "nanguard")
    )
    values = arguments()
    for ours, theirs in zip(plain(*values), guarded(*values), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert windows(modules[1]) == 2
    values[0][1, 0, 170, 2] = values[1][1, 0, 20, 2] = 1e200
    with pytest.raises(symgraph.NanGuardError) as caught:
        guarded(*values)
    assert "T.matmul(q, k.swapaxes(-1, -2))" in str(caught.value) and "[1, 0, 170, 20]" in str(caught.value)


def test_columns_are_skipped_beside_work_that_cannot_run_twice(modules):
    q, k, v = (T.dtensor4(letter) for letter in "qkv")
    turned = T.concatenate([-q[..., SIZE // 2 :], q[..., : SIZE // 2]], 3)
    cost = (attend(q + turned, k, v, lambda s: WEIGHTS["causal"](s, None, None)) ** 2).sum()
    data = np.random.default_rng(0).normal(size=(3, 1, 2, LENGTH, SIZE))
    found, expected = (symgraph.function([q, k, v], T.grad(cost, q), mode=mode)(*data) for mode in (None, ON_NUMPY))
    np.testing.assert_allclose(found, expected, atol=1e-12)
    assert windows(modules[0])


def test_a_loops_old_state_is_not_computed_again_from_its_next_one():
    xs, start = T.dmatrix("xs"), T.dmatrix("start")
    (_, totals), _ = symgraph.scan(lambda x, old: (x[:, None] - 2 * x, (old * old.T).sum()), xs, [start, None])
    rows = np.random.default_rng(0).normal(size=(4, 100))
    squares = [np.ones((100, 100)), *(row[:, None] - 2 * row for row in rows[:-1])]
    expected = [(square * square.T).sum() for square in squares]
    np.testing.assert_allclose(symgraph.function([xs, start], totals)(rows, squares[0]), expected)
