"""Any stream of shapes gives NumPy's results, and settles after a few compiles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import symgraph
import symgraph.tensor as T
from symgraph.backends.plan.segment import Segment
from symgraph.tensor.signal.pool import pool_2d

pytestmark = pytest.mark.filterwarnings("error:symgraph keeps compiling")


@pytest.fixture
def compiles(monkeypatch):
    """The segment of each version that is made."""
    made, translated = [], Segment._translated
    monkeypatch.setattr(Segment, "_translated", lambda self, *rest: made.append(self) or translated(self, *rest))
    return made


def with_gradients(outputs, variables):
    return [*outputs, *T.grad(sum((output**2).sum() for output in outputs), variables)]


def length(rng, longest=40):
    return int(rng.choice([0, 1, 2, rng.integers(longest), rng.integers(longest)]))


def pooling():
    x = T.dtensor4("x")
    y = pool_2d(pool_2d(x, (2, 2), ignore_border=False), (3, 2), False, (2, 1), mode="average_exc_pad")
    return [x], with_gradients([y], [x]), lambda rng: [(length(rng, 4), 2, *(rng.integers(1, 20, 2)))]


def convolution():
    x, w = T.dtensor4("x"), symgraph.shared(np.random.default_rng(0).normal(size=(2, 2, 3, 3)))
    y = T.nnet.conv2d(T.tanh(T.nnet.conv2d(x, w, border_mode="half", subsample=(2, 2))), w, border_mode=(2, 1))
    return [x], with_gradients([y], [x, w]), lambda rng: [(length(rng, 4), 2, *(rng.integers(1, 14, 2)))]


def slices():
    x, i, j = T.dmatrix("x"), T.lscalar("i"), T.lscalar("j")
    outputs = [x[i:j], x[-5:, 3:9:2], x[1:] - x[:-1], x[::-1, :j:-2], T.inc_subtensor(x[:i, j:], 1.0)]
    return [x, i, j], with_gradients(outputs, [x]), lambda rng: [(length(rng), length(rng)), *rng.integers(-9, 9, 2)]


def independent_lengths():
    xs = [T.dvector() for _ in range(6)]
    outputs = [T.concatenate(xs).cumsum(), sum(x.sum() for x in xs), T.outer(xs[0], xs[1]).prod(axis=1)]
    return xs, with_gradients(outputs, xs), lambda rng: [(length(rng, 9),) for _ in xs]


def lengths_that_start_to_vary_in_turn():
    xs, calls = [T.dvector() for _ in range(8)], iter(range(100))

    def shapes(rng):
        varying = next(calls)
        return [(100 + k + varying * (k < varying),) for k in range(len(xs))]

    return xs, [x.mean() for x in xs], shapes


def products():
    a, b, c = T.dmatrices("a", "b", "c")

    def shapes(rng):
        m, k, n = (length(rng) for _ in range(3))
        return [(m, k), (k, n), (m, n)]

    y = T.dot(a, b) + c
    return [a, b, c], with_gradients([y.flatten(), y.sum(axis=0), T.tanh(y).sum(axis=1)], [a, b]), shapes


def ragged_sequences():
    x, mask, w = T.dtensor3("x"), T.dmatrix("mask"), symgraph.shared(np.eye(3) / 2)
    states, _ = symgraph.scan(
        lambda row, keep, h: T.switch(keep[:, None] > 0, T.tanh(row + T.dot(h, w)), h),
        [x, mask],
        T.zeros((x.shape[1], 3)),
    )

    def shapes(rng):
        steps, batch = length(rng), length(rng)
        return [(steps, batch, 3), (steps, batch)]

    return [x, mask], with_gradients([states], [x, w]), shapes


def computed_sizes():
    x, n = T.dvector("x"), T.lscalar("n")
    size = T.switch(T.gt(n, x.shape[0]), n, T.minimum(x.shape[0], 7))
    outputs = [T.alloc(x.sum(), size), T.arange(n - 3) * 2.0, x[T.arange(x.shape[0] // 2) * 2]]
    return [x, n], outputs, lambda rng: [(length(rng),), length(rng)]


STREAMS = [
    pooling,
    convolution,
    slices,
    independent_lengths,
    lengths_that_start_to_vary_in_turn,
    products,
    ragged_sequences,
    computed_sizes,
]


def follow(stream, compiles, mode=None, seed=0):
    inputs, outputs, shapes = stream()
    f, truth = (symgraph.function(inputs, outputs, mode=m) for m in (mode, symgraph.Mode("py")))
    rng = np.random.default_rng(seed)
    for _ in range(40):
        arguments = [rng.normal(size=shape) if isinstance(shape, tuple) else shape for shape in shapes(rng)]
        for found, expected in zip(f(*arguments), truth(*arguments), strict=True):
            assert_allclose(found, expected, rtol=1e-9, atol=1e-9, strict=True)
    assert f.target != "numpy" and max(map(compiles.count, compiles)) <= 4


@pytest.mark.parametrize("stream", STREAMS)
def test_a_stream_of_shapes_settles(stream, compiles):
    symgraph.config.device = "cpu"
    follow(stream, compiles)


@pytest.mark.cuda
@pytest.mark.parametrize("stream", [pooling, products])
def test_a_stream_of_shapes_settles_on_the_gpu(stream, compiles):
    symgraph.config.device = "cuda"
    follow(stream, compiles)


def general(f, shapes):
    for shape in shapes:
        f(np.ones(shape))
    return f


def test_the_general_version_still_raises_what_the_shapes_deserve():
    x = T.dmatrix("x")
    f = general(symgraph.function([x], [x.max(axis=1), x[2]]), [(3, 3), (4, 3), (4, 4), (200, 5), (5, 300)])
    with pytest.raises(ValueError, match="max"):
        f(np.ones((3, 0)))
    with pytest.raises(IndexError):
        f(np.ones((2, 3)))


def test_the_guard_sees_no_nan_in_an_empty_result():
    x, fill = T.dmatrix("x"), symgraph.shared(1.0)
    f = symgraph.function([x], T.alloc(T.log(fill), *x.shape), mode="nanguard")
    general(f, [(3, 3), (4, 3), (4, 4), (200, 5), (5, 300)])
    fill.set_value(-1.0)
    assert f(np.ones((0, 7))).shape == (0, 7)
    with pytest.raises(symgraph.NanGuardError):
        f(np.ones((1, 7)))


def test_a_function_that_keeps_compiling_says_why_once():
    symgraph.config.device = "cpu"
    x, steps = T.dvector("x"), T.lscalars(4)
    f = symgraph.function([x, *steps], [x[::step] for step in steps])
    with pytest.warns(RuntimeWarning, match=r"(?s)keeps compiling.*slice.*x\[::step\]") as caught:
        for signs in list(np.ndindex(2, 2, 2, 2))[:10]:
            chosen = [2 * sign - 1 for sign in signs]
            assert [list(y) for y in f([1, 2], *chosen)] == [[1, 2][::step] for step in chosen]
    assert len(caught) == 1
