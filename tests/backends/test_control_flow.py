"""Branches, loops that end early and sorts run inside the native call."""

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.backends.plan.executor import Plan

pytestmark = pytest.mark.usefixtures("verified")


@pytest.fixture
def one_call(monkeypatch):
    monkeypatch.setattr(Plan, "run", lambda *_: pytest.fail("a step returned to Python"))


def test_only_the_side_that_is_taken_runs(one_call):
    x, k = T.dvector("x"), T.lscalar("k")
    f = symgraph.function([x, k], symgraph.ifelse(k < x.shape[0], x[k] * x, -x))
    np.testing.assert_array_equal(f([1, 2, 3], 1), [2, 4, 6])
    np.testing.assert_array_equal(f([1, 2, 3], 7), [-1, -2, -3])
    with pytest.raises(IndexError):
        f([1, 2, 3], -7)


def test_the_guard_ignores_the_side_that_is_not_taken(one_call):
    x = T.dvector("x")
    f = symgraph.function([x], symgraph.ifelse(x.min() > -5, T.sqrt(x), x), mode="nanguard")
    np.testing.assert_array_equal(f([-9, 4]), [-9, 4])
    np.testing.assert_array_equal(f([9, 4]), [3, 2])


@pytest.mark.parametrize("decides", ["branch", "until", "order"])
def test_the_guard_sees_a_nan_that_only_decides(decides):
    x = T.dvector("x")
    root = T.sqrt(x)
    if decides == "branch":
        out = symgraph.ifelse(root.sum(), x, -x)
    elif decides == "until":
        out = symgraph.scan(lambda s: (s + 1, symgraph.until(root.sum() > s)), outputs_info=x[0], n_steps=5)[0][-1]
    else:
        out = T.argsort(root)
    f = symgraph.function([x], out, mode="nanguard")
    f([4.0, 1.0])
    with pytest.raises(symgraph.NanGuardError, match="sqrt"):
        f([4.0, -1.0])


def test_sides_of_different_shapes():
    x, c = T.dvector("x"), T.lscalar("c")
    f = symgraph.function([x, c], symgraph.ifelse(c, x[:2], x * 2) + 1)
    for data in np.arange(2.0), np.arange(5.0), np.arange(2.0):
        np.testing.assert_array_equal(f(data, 1), data[:2] + 1)
        np.testing.assert_array_equal(f(data, 0), data * 2 + 1)


def test_a_side_that_cannot_run_at_these_shapes():
    x = T.dvector("x")
    f = symgraph.function([x], symgraph.ifelse(x.shape[0] > 0, x.max() + x[0], np.float64(-1)))
    assert [f(data) for data in ([2.0, 5.0], [], [1.0])] == [7, -1, 2]


def test_a_branch_in_a_loop_and_its_gradient(one_call):
    xs, a = T.dmatrix("xs"), T.dscalar("a")

    def step(x, s):
        return symgraph.ifelse(x.sum() > 0, T.tanh(a * s + x), s * a)

    def written(xs, a):
        s = xs[0]
        for x in xs:
            s = np.tanh(a * s + x) if x.sum() > 0 else s * a
        return s.sum()

    total = symgraph.scan(step, sequences=xs, outputs_info=xs[0])[0][-1].sum()
    data = np.random.default_rng(0).normal(size=(30, 5))
    value, slope = symgraph.function([xs, a], [total, T.grad(total, a)])(data, 0.9)
    assert value == pytest.approx(written(data, 0.9))
    assert slope == pytest.approx((written(data, 0.9 + 1e-6) - written(data, 0.9 - 1e-6)) / 2e-6, rel=1e-6)


def test_a_branch_chooses_an_update(one_call):
    w, g = symgraph.shared(np.ones(3)), T.dvector("g")
    f = symgraph.function([g], w.sum(), updates={w: symgraph.ifelse(abs(g).max() < 10, w - g, w)})
    assert [f(np.full(3, size)) for size in (0.5, 50, 0.25, 0)] == [3, 1.5, 1.5, 0.75]


def halving(x, steps):
    return symgraph.scan(lambda s: (s / 2, symgraph.until(s.max() < 2)), outputs_info=x, n_steps=steps)[0]


@pytest.mark.parametrize("steps", [1, 3, 10**11])
def test_a_loop_ends_when_its_condition_holds(one_call, steps):
    x = T.dvector("x")
    f = symgraph.function([x], halving(x, steps)[-1])
    for power in (0, 2, 900, 1):
        np.testing.assert_array_equal(f([2.0**power]), [2.0 ** (power - min(power + 1, steps))])


@pytest.mark.parametrize("power", [0, 62, 63, 64, 191, 900])
def test_the_rows_of_a_loop_that_ends_early(power):
    x, n = T.dvector("x"), T.lscalar("n")
    f = symgraph.function([x, n], halving(x, n))
    for steps in (10**15, 64, 1):
        rows = 2.0 ** (power - 1 - np.arange(min(power + 1, steps)))
        np.testing.assert_array_equal(f([2.0**power, 0], steps), np.stack([rows, 0 * rows], axis=1))


def test_the_gradient_of_a_loop_that_ends_early():
    xs = T.dvector("xs")
    sums = symgraph.scan(lambda x, s: (s + x * x, symgraph.until(s > 80)), xs, np.float64(0))[0]
    slopes = symgraph.function([xs], T.grad(sums[-1], xs))(np.ones(200))
    np.testing.assert_array_equal(slopes, 2 * (np.arange(200) < 82))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "int64", "uint64", "float32", "float64"])
def test_sorts_are_stable_and_put_nan_last(one_call, dtype):
    random, x = np.random.default_rng(0), T.matrix("x", dtype)
    f = symgraph.function([x], [T.argsort(x, 0), T.argsort(x, 1), T.sort(x, 1), T.argsort(x, None)])
    if dtype == "bool":
        pool = np.array([False, True])
    elif dtype.startswith("float"):
        tiny = np.finfo(dtype).smallest_subnormal
        pool = np.array([*random.normal(size=200), 0, -0.0, np.nan, -np.nan, np.inf, -np.inf, tiny, -tiny], dtype)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = np.array([low, high, 0, *random.integers(low, high, 200, dtype)], dtype)
    for shape in (3, 1000), (96, 97), (1, 1), (0, 4):
        data = random.choice(pool, shape)
        orders = [np.argsort(data, axis, kind="stable") for axis in (0, 1, None)]
        for found, expected in zip(f(data), [*orders[:2], np.sort(data, 1), orders[2]], strict=True):
            np.testing.assert_array_equal(found, expected)
