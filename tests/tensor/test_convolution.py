"""Convolution, pooling, patches and batch normalisation, compared with plain loops and with SciPy."""

import itertools

import numpy as np
import pytest
import scipy.signal
from tensor.checks import assert_same, check_gradient, normal, run

import symgraph
import symgraph.tensor as T
from symgraph.tensor.nnet import abstract_conv, bn, conv2d, neighbours
from symgraph.tensor.signal.pool import Pool, max_pool_2d_same_size, pool_2d, pool_3d


def convolve(x, w, border_mode="valid", subsample=1, filter_flip=True, filter_dilation=1, num_groups=1):
    rank = x.ndim - 2
    strides, dilations = np.broadcast_to(subsample, rank), np.broadcast_to(filter_dilation, rank)
    spread = np.zeros((*w.shape[:2], *((np.array(w.shape[2:]) - 1) * dilations + 1)))
    spread[(..., *(slice(None, None, d) for d in dilations))] = w
    named = {"valid": [0] * rank, "full": [n - 1 for n in spread.shape[2:]], "half": [n // 2 for n in spread.shape[2:]]}
    margins = named.get(border_mode, [border_mode] * rank if isinstance(border_mode, int) else border_mode)
    x = np.pad(x, [(0, 0), (0, 0), *(np.broadcast_to(margin, 2) for margin in margins)])
    slide = scipy.signal.convolve if filter_flip else scipy.signal.correlate
    groups = np.repeat(np.arange(x.shape[1]).reshape(num_groups, -1), len(w) // num_groups, axis=0)
    full = [[sum(slide(image[c], k, "valid") for c, k in zip(group, f, strict=True))
             for group, f in zip(groups, spread, strict=True)] for image in x]  # fmt: skip
    return np.array(full)[(..., *(slice(None, None, s) for s in strides))]


CONVOLUTIONS = [
    (2, {}),
    (2, dict(border_mode="full", subsample=(2, 3))),
    (2, dict(border_mode="half", filter_flip=False, filter_dilation=(2, 3))),
    (2, dict(border_mode=1, num_groups=2)),
    (2, dict(border_mode=((0, 2), 1), subsample=(3, 1), filter_dilation=(1, 2), num_groups=4)),
    (3, {}),
    (3, dict(border_mode="half", subsample=(1, 2, 2), filter_dilation=(2, 1, 1), num_groups=2)),
]


def operands(rank, options):
    return normal(2, 4, *(7, 6, 4)[:rank]), normal(8, 4 // options.get("num_groups", 1), *(3, 2, 2)[:rank])


def all_forms(rank, options, x, w, g):
    forward, to_inputs, to_weights = (
        getattr(abstract_conv, f"conv{rank}d{form}") for form in ("", "_grad_wrt_inputs", "_grad_wrt_weights")
    )
    return [forward(x, w, **options), to_inputs(g, w, x.shape, **options), to_weights(x, g, w.shape, **options)]


@pytest.mark.parametrize(("rank", "options"), CONVOLUTIONS)
def test_convolution_and_its_transposes(rank, options):
    x, w = operands(rank, options)
    expected = convolve(x, w, **options)
    g = normal(*expected.shape, seed=1)
    result, for_x, for_w = run(lambda *xs: all_forms(rank, options, *xs), x, w, g)
    assert_same(result, expected)
    # Convolution is linear in each operand, so <g, conv(dx, w)> = <for_x, dx>, and likewise for w.
    dx, dw = normal(*x.shape, seed=2), normal(*w.shape, seed=3)
    assert (for_x * dx).sum() == pytest.approx((g * convolve(dx, w, **options)).sum())
    assert (for_w * dw).sum() == pytest.approx((g * convolve(x, dw, **options)).sum())
    check_gradient(lambda *xs: all_forms(rank, options, *xs), x, w, g)
    layout = options.get("border_mode", "valid"), options.get("subsample", (1,) * rank), options.get("filter_dilation")
    assert abstract_conv.get_conv_output_shape((None, *x.shape[1:]), w.shape, *layout) == (None, *expected.shape[1:])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [12, 23]),
        (dict(filter_flip=False), [21, 32]),
        (dict(subsample=(1, 2)), [12]),
        (dict(border_mode="full"), [1, 12, 23, 30]),
        (dict(border_mode="half", image_shape=(99, 1, 1, 3)), [1, 12, 23, 30]),
    ],
)
def test_small_convolutions(options, expected):
    assert run(lambda: conv2d([[[[1.0, 2, 3]]]], [[[[1.0, 10]]]], **options)).ravel().tolist() == expected


def test_other_convolutions():
    x, w, mixing = normal(2, 4, 7, 6), normal(8, 1, 3, 2), normal(3, 8, 1, 1)
    separable = run(lambda *xs: abstract_conv.separable_conv2d(*xs, 4), x, w, mixing)
    assert_same(separable, convolve(convolve(x, w, num_groups=4), mixing))
    plain = run(T.signal.conv.conv2d, x[0, 0], w[:, 0])
    assert_same(plain, [scipy.signal.convolve2d(x[0, 0], f, "valid") for f in w[:, 0]])
    causal = run(lambda x, w: abstract_conv.causal_conv1d(x, w, (1, 1, 3)), x[:1, :1, 0], w[:1, :, :, 0])
    assert_same(causal[0, 0], np.convolve(x[0, 0, 0], w[0, 0, :, 0])[:6])
    video, filters = normal(2, 5, 3, 4, 4), normal(2, 2, 3, 3, 1)
    expected = convolve(video.swapaxes(1, 2), filters.swapaxes(1, 2)).swapaxes(1, 2)
    assert_same(run(T.nnet.conv3d2d.conv3d, video, filters), expected)
    transposed = run(lambda x, w: T.nnet.conv2d_transpose(x, w, (None, None, 9, 7)), x, w[:4])
    assert_same(transposed, convolve(x, w[:4].swapaxes(0, 1), "full", filter_flip=False))


@pytest.mark.parametrize("groups", [1, 2])
def test_unshared_convolution(groups):
    x, w = normal(2, 4, 4, 3), normal(6, 2, 2, 4 // groups, 3, 2)
    result = run(lambda x, w: conv2d(x, w, unshared=True, num_groups=groups), x, w)
    for i, j in np.ndindex(2, 2):
        assert_same(result[..., i, j], convolve(x, w[:, i, j], num_groups=groups)[..., i, j])
    check_gradient(lambda x, w: conv2d(x, w, unshared=True, num_groups=groups), x, w)


@pytest.mark.parametrize("ratio", [1, 2, 3, 4])
def test_bilinear_upsampling(ratio):
    x = expected = normal(1, 2, 3, 4)
    for axis, n in ((2, 3), (3, 4)):
        at = (np.arange(n * ratio) - (ratio - 1) // 2) / ratio
        expected = np.apply_along_axis(lambda line, at=at: np.interp(at, range(len(line)), line), axis, expected)
    assert_same(run(lambda x: abstract_conv.bilinear_upsampling(x, ratio), x), expected)


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda x, w: conv2d(x, w, border_mode="same"), ValueError),
        (lambda x, w: conv2d(x, w, border_mode=(-1, 0)), ValueError),
        (lambda x, w: conv2d(x, w, subsample=(0, 1)), ValueError),
        (lambda x, w: conv2d(x[0], w), TypeError),
        (lambda x, w: conv2d(x, w[:, :3]), ValueError),
        (lambda x, w: conv2d(x, w[:, :1], num_groups=3), ValueError),
        (lambda x, w: abstract_conv.conv2d_grad_wrt_inputs(conv2d(x, w), w, (2, 4, 6, 7)), ValueError),
        (lambda x, w: abstract_conv.conv2d_grad_wrt_weights(x, conv2d(x, w)[:, :, :1], (3, 2)), ValueError),
        (lambda x, w: pool_2d(x, (2, 2), pad=(1, 1)), NotImplementedError),
        (lambda x, w: pool_2d(x, (2, 2), True, pad=(2, 2)), ValueError),
        (lambda x, w: pool_2d(x, (2, 2), mode="mean"), ValueError),
        (lambda x, w: neighbours.images2neibs(x, (2, 2)), AssertionError),
    ],
)
def test_bad_input(build, error):
    with pytest.raises(error):
        run(build, *operands(2, {}))


def pool(x, ws, ignore_border, stride, pad, mode):
    per_axis = []
    for n, w, s, p in zip(x.shape[-len(ws) :], ws, stride or ws, pad, strict=True):
        starts = list(range(-p, n + p - w + 1, s))
        if not ignore_border and (not starts or max(starts[-1] + w, starts[-1] + s) < n):
            starts.append(starts[-1] + s if starts else 0)
        per_axis.append([slice(max(start, 0), start + w) for start in starts])
    result = np.empty((*x.shape[: -len(ws)], *map(len, per_axis)))
    for position in np.ndindex(*map(len, per_axis)):
        cells = x[(..., *(spans[i] for spans, i in zip(per_axis, position, strict=True)))]
        cells = cells.reshape(*x.shape[: -len(ws)], -1)
        count = {"sum": 1, "average_inc_pad": np.prod(ws) if any(pad) else cells.shape[-1]}.get(mode, cells.shape[-1])
        result[(..., *position)] = cells.max(-1) if mode == "max" else cells.sum(-1) / count
    return result


MODES = ["max", "sum", "average_inc_pad", "average_exc_pad"]
POOLS = [
    ((2, 2), True, None, (0, 0)),
    ((2, 3), False, None, (0, 0)),
    ((3, 4), False, (2, 1), (0, 0)),
    ((2, 1), False, (3, 4), (0, 0)),
    ((9, 2), False, None, (0, 0)),
    ((3, 2), True, (2, 1), (2, 1)),
    ((2, 3, 2), True, (1, 2, 2), (1, 1, 0)),
]


@pytest.mark.parametrize(("layout", "mode"), list(itertools.product(POOLS, MODES)))
def test_pooling(layout, mode):
    x, function = normal(2, 3, 7, 5) - 2, pool_2d if len(layout[0]) == 2 else pool_3d
    expected = pool(x, *layout, mode)
    assert_same(run(lambda x: function(x, *layout, mode), x), expected)
    assert Pool.out_shape(x.shape, *layout, ndim=len(layout[0])) == list(expected.shape)
    check_gradient(lambda x: function(x, *layout, mode), x)
    ws, ignore_border, stride, pad = layout
    symbolic = run(
        lambda x, ws, st: function(x, ws, ignore_border, st, pad, mode), x, np.array(ws), np.array(stride or ws)
    )
    assert_same(symbolic, expected)


def test_max_pooling_makes_no_infinity_of_its_own_and_keeps_the_users():
    m = T.dmatrix()
    pooled = [pool_2d(m, (2, 2)), pool_2d(m, (2, 2), True, pad=(1, 1))]
    assert not symgraph.audit([T.log(pool_2d(T.exp(T.tanh(m)), (2, 2)))])
    strict = symgraph.function([m], pooled, mode=symgraph.NanGuardMode(True, True, True, strict=True))
    assert_same(strict(-np.ones((3, 3))), [-np.ones((2, 2))] * 2)
    assert_same(run(lambda m: pool_2d(m, (2, 2)), np.full((3, 3), -np.inf)), np.full((2, 2), -np.inf))


def test_pooling_of_integers_and_with_old_names():
    x = -np.arange(1, 10, dtype="int8").reshape(3, 3)
    result = run(lambda x: pool_2d(x, ds=(2, 2), st=(1, 1), padding=(1, 1), ignore_border=True), x)
    assert result.dtype == "int8"
    assert_same(result, pool(x, (2, 2), True, (1, 1), (1, 1), "max"))
    assert run(lambda x: max_pool_2d_same_size(x, (2, 2)), x).tolist() == [[-1, 0, 0], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("mode", ["valid", "ignore_borders", "half", "full", "wrap_centered"])
def test_patches(mode):
    x = normal(2, 2, 5, 7)
    margin = {"half": 1, "full": 2, "wrap_centered": 1}.get(mode, 0)
    framed = np.pad(x, [(0, 0), (0, 0), (margin,) * 2, (margin,) * 2], "wrap" if "wrap" in mode else "constant")
    expected = np.lib.stride_tricks.sliding_window_view(framed, (3, 3), (2, 3))[:, :, ::2, ::2].reshape(-1, 9)
    assert_same(run(lambda x: neighbours.images2neibs(x, T.constant([3, 3]), (2, 2), mode), x), expected)


def test_patches_make_the_image_again():
    x = normal(2, 2, 4, 6)
    assert_same(run(lambda x: neighbours.neibs2images(neighbours.images2neibs(x, (2, 3)), (2, 3), x.shape), x), x)


@pytest.mark.parametrize(
    ("axes", "averaged", "shape"), [("spatial", (0, 2), (3,)), ("per-activation", (0,), (1, 3, 4)), ([1], (1,), (5, 4))]
)
def test_batch_normalisation(axes, averaged, shape):
    x, (gamma, beta, old) = normal(5, 3, 4), normal(3, *shape)

    def build(x, gamma, beta, old):
        trained = bn.batch_normalization_train(x, gamma, beta, axes, 0.01, 0.3, old, old**2)
        return [*trained, bn.batch_normalization_test(x, gamma, beta, trained[1], trained[2] ** -2 - 0.01, axes, 0.01)]

    mean, variance = x.mean(averaged, keepdims=True), x.var(averaged, keepdims=True)
    y = (x - mean) / np.sqrt(variance + 0.01) * gamma.reshape(mean.shape) + beta.reshape(mean.shape)
    mean, variance, unbiased = (a.reshape(shape) for a in (mean, variance, x.var(averaged, ddof=1)))
    expected = [y, mean, (variance + 0.01) ** -0.5, 0.7 * old + 0.3 * mean, 0.7 * old**2 + 0.3 * unbiased, y]
    assert_same(run(build, x, gamma, beta, old), expected)
    check_gradient(build, x, gamma, beta, old)


def test_on_each_back_end(backend):
    options = CONVOLUTIONS[4][1]

    def build(x, w, plain):
        whole = pool_2d(x, x.shape[2:], True, mode="sum")
        results = [
            whole,
            conv2d(x, w, **options),
            conv2d(x, plain),
            pool_2d(x, *POOLS[1]),
            pool_2d(x, *POOLS[5], MODES[3]),
        ]
        return [*results, *T.grad(sum(T.tanh(result).sum() for result in results), [x, w, plain])]

    arrays = *operands(2, options), operands(2, {})[1]
    assert_same(run(build, *arrays, mode="fast_run"), run(build, *arrays))
