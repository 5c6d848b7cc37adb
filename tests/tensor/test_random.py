"""Random streams: the generator, each distribution against SciPy's, and the state."""

import pickle

import numpy as np
import pytest
import scipy.stats
from tensor.checks import assert_same

import symgraph
import symgraph.tensor as T
from symgraph.gradient import NullTypeGradError
from symgraph.ops.scalar.random import threefry
from symgraph.tensor.shared_randomstreams import MRG_RandomStreams, RandomStreams

N = 20_000
WEIGHTS = np.array([0.1, 0.0, 0.6, 0.3, 0.0])


def sampler(outputs, **options):
    return symgraph.function([], outputs, **{"mode": "fast_compile", **options})


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, (0x6B200159, 0x99BA4EFE)),
        (2**64 - 1, 2**64 - 1, (0x1CB996FC, 0xBB002BE7)),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_known_answers_published_with_threefry(key, counter, expected):
    assert tuple(map(int, threefry(np.array(key, "uint64"), np.array(counter, "uint64")))) == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "options", "truth"),
    [
        ("uniform", dict(low=-1, high=3), scipy.stats.uniform(-1, 4)),
        ("normal", dict(avg=1, std=2), scipy.stats.norm(1, 2)),
        ("normal", dict(avg=1, std=2, truncate=True), scipy.stats.truncnorm(-2, 2, 1, 2)),
        ("truncated_normal", {}, scipy.stats.truncnorm(-2, 2, 0, 1 / scipy.stats.truncnorm(-2, 2).std())),
        ("exponential", dict(scale=3), scipy.stats.expon(0, 3)),
        ("gamma", dict(shape=0.7, scale=2), scipy.stats.gamma(0.7, 0, 2)),
        ("beta", dict(a=2, b=0.5), scipy.stats.beta(2, 0.5)),
    ],
)
def test_continuous_distribution(name, options, truth, dtype):
    draws = sampler(getattr(RandomStreams(1), name)((N // 2, 2), dtype=dtype, **options))()
    assert (draws.dtype, draws.shape) == (dtype, (N // 2, 2))
    assert scipy.stats.kstest(draws.ravel(), truth.cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("build", "chance"),
    [
        (lambda r: r.binomial((N,), p=0.2), scipy.stats.binom(1, 0.2).pmf),
        (lambda r: r.binomial(n=5, p=np.full(N, 0.3)), scipy.stats.binom(5, 0.3).pmf),
        (lambda r: r.binomial((N,), n=60, p=0.1), scipy.stats.binom(60, 0.1).pmf),
        (lambda r: r.poisson((N,), lam=2.5), scipy.stats.poisson(2.5).pmf),
        (lambda r: r.random_integers((N,), low=-2, high=2) + 2, scipy.stats.randint(0, 5).pmf),
        (lambda r: r.choice((N,), 4), scipy.stats.randint(0, 4).pmf),
        (lambda r: r.choice((N,), np.arange(5)[::-1], p=WEIGHTS[::-1]), WEIGHTS.take),
        (lambda r: r.choice(N, p=WEIGHTS[None])[0], WEIGHTS.take),
        (lambda r: r.choice(2, p=np.tile(WEIGHTS, (N, 1)), replace=False)[:, 0], WEIGHTS.take),
        (lambda r: r.multinomial(pvals=np.tile(WEIGHTS, (N, 1))).dot(np.arange(5)), WEIGHTS.take),
        (lambda r: r.multinomial((N,), 4, WEIGHTS)[:, 2], scipy.stats.binom(4, 0.6).pmf),
        (lambda r: r.permutation((N,), 4)[:, 1], scipy.stats.randint(0, 4).pmf),
        (lambda r: r.shuffle_row_elements(np.tile(np.arange(3), (N, 1)))[:, 0], scipy.stats.randint(0, 3).pmf),
    ],
)
def test_discrete_distribution(build, chance):
    draws = sampler(build(RandomStreams(2)))()
    assert (draws.dtype, draws.shape) == ("int64", (N,))
    counts = np.bincount(draws)
    expected = N * chance(np.arange(len(counts)))
    assert expected.sum() > 0.999 * N
    assert (abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2 * (expected > 0)).all()


def test_counts_and_distinct_choices():
    r = MRG_RandomStreams()
    table = np.tile(WEIGHTS, (3, 1))
    counts, distinct = sampler(
        [r.multinomial(n=[0, 7, 2], pvals=table), r.multinomial_wo_replacement(n=3, pvals=table)]
    )()
    assert counts.sum(1).tolist() == [0, 7, 2]
    assert np.sort(distinct).tolist() == [[0, 2, 3]] * 3


def test_draws_are_unrelated_across_elements_calls_variables_and_ranks():
    r = RandomStreams(3)
    variables = [r.uniform((N,)), r.uniform((N,)), RandomStreams(3, substream=1).uniform((N,))]
    branched = RandomStreams(3).uniform((N,))
    branched.rng.branch(1)
    f = sampler([*variables, branched, RandomStreams(4).uniform((N,))])
    draws = f() + f()
    correlations = np.corrcoef([*draws, np.roll(draws[0], 1)])
    assert abs(correlations - np.eye(len(correlations))).max() < 4.5 / np.sqrt(N)


def test_state():
    r = RandomStreams(5)
    u = r.uniform((3,))
    f, frozen = sampler([u, u - u]), sampler(u, no_default_updates=True)
    (first, difference), (second, _) = f(), f()
    assert not difference.any() and not (first == second).any()
    assert_same(frozen(), frozen(), 0, 0)
    r.seed(5)
    assert_same(f()[0], first, 0, 0)
    assert_same(pickle.loads(pickle.dumps(f))()[0], second, 0, 0)
    assert_same(sampler(u, updates=r.updates())(), second, 0, 0)
    assert sampler(RandomStreams().uniform())() != sampler(RandomStreams().uniform())()


def test_a_loop_draws_anew_at_each_step():
    r = RandomStreams(6)
    draws, updates = symgraph.scan(lambda: r.normal((2,)), n_steps=3)
    f = sampler(draws, updates=updates)
    assert len(np.unique([f(), f()])) == 12


def test_gradients():
    x, r = T.vector(), RandomStreams(7)
    mask = r.binomial(x.shape, dtype=x.dtype)
    assert_same(*symgraph.function([x], [T.grad((x * mask).sum(), x), mask], mode="fast_compile")(np.ones(20)))
    for draw in (r.normal(avg=x), r.binomial(p=x, dtype=x.dtype)):
        with pytest.raises(NullTypeGradError):
            T.grad(draw.sum(), x)
        assert T.grad((draw * x).sum(), x, consider_constant=[draw]).type == x.type


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda r: MRG_RandomStreams(0), ValueError),
        (lambda r: RandomStreams(0.5), TypeError),
        (lambda r: r.binomial((2,), p=1.5), ValueError),
        (lambda r: r.poisson((2,), lam=-1), ValueError),
        (lambda r: r.normal((2,), avg=np.zeros((2, 2))), ValueError),
        (lambda r: r.normal((2,), avg=np.zeros(3)), ValueError),
        (lambda r: r.random_integers(low=2, high=1), ValueError),
        (lambda r: r.choice((4,), 3, replace=False), ValueError),
        (lambda r: r.choice((4,), 3, p=WEIGHTS), ValueError),
    ],
)
def test_bad_input(build, error):
    with pytest.raises(error):
        sampler(build(RandomStreams(1)))()


def test_the_same_numbers_on_each_back_end(backend):
    def draws(mode):
        r, size = RandomStreams(8), (37, 5)
        exact = [r.uniform(size, dtype="float32"), r.uniform(size), r.binomial(size), r.multinomial(size, 3, WEIGHTS)]
        f = sampler([*exact, r.poisson(size), r.normal(size), r.normal(size, dtype="float32")], mode=mode)
        f()
        return f()

    result, expected = draws("fast_run"), draws("fast_compile")
    assert_same(result[:5], expected[:5], 0, 0)
    assert_same(result[5], expected[5], 1e-14, 0)
    assert_same(result[6], expected[6], 2e-6, 0)
