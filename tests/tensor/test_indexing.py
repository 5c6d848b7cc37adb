"""Reading, setting and incrementing with every kind of key, compared with NumPy."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensor.checks import assert_same, check_gradient, normal, run

import symgraph
import symgraph.tensor as T

X = normal(3, 4, 3, 4)
BOUNDS = st.none() | st.integers(-6, 6)
PARTS = st.one_of(
    st.integers(-3, 2),
    st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, None, 1, 2, -1, -3])),
    st.sampled_from([None, ..., slice(None)]),
    st.lists(st.integers(-3, 2), min_size=2, max_size=2).map(np.array),
    st.sampled_from([np.array([[0], [2], [0]]), np.array([1]), np.array([True, False, True]), X[0, :, :, 0] > 0]),
)


def symbolic(key):
    """The key with its numbers and arrays in shared variables, so that nothing is known of them."""

    def hidden(part):
        if isinstance(part, slice):
            return slice(*map(hidden, (part.start, part.stop, part.step)))
        return part if part is None or part is ... else symgraph.shared(part)

    return tuple(map(hidden, key))


def written(key, value):
    replaced, increased = X.copy(), X.copy()
    replaced[key] = value
    np.add.at(increased.reshape(-1), np.arange(X.size).reshape(X.shape)[key], np.broadcast_to(value, X[key].shape))
    return [X[key], replaced, increased]


@settings(max_examples=400)
@given(st.lists(PARTS, max_size=5).map(tuple), st.booleans(), st.integers(0, 2))
def test_any_key(key, hide, dropped_axes):
    ours = symbolic(key) if hide else key
    try:
        value = normal(*X[key].shape[dropped_axes:], seed=1)
    except IndexError:
        with pytest.raises(IndexError):
            run(lambda x: x[ours], X)
        return
    results = run(lambda x, y: [x[ours], T.set_subtensor(x[ours], y), T.inc_subtensor(x[ours], y)], X, value)
    assert_same(results, written(key, value))


KEYS = [
    np.s_[1, ::-2],
    np.s_[..., None, 1:],
    np.s_[[0, 0, 2]],
    np.s_[:, [1, 1], 1:],
    np.s_[[0, 2], :, 1, [[1], [1]]],
    np.s_[1:, None, [0, 3], [2, 2]],
    np.s_[X > 0],
    np.s_[:, X[0, :, :, 0] > 0, 1],
    np.s_[:],
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_gradient(key):
    value = normal(*X[key].shape, seed=1)
    check_gradient(lambda x, y: [x[key], T.set_subtensor(x[key], y), T.inc_subtensor(x[key], y)], X, value)


def test_on_each_back_end(backend):
    def build(x):
        return [z for key in KEYS for z in (x[key], T.set_subtensor(x[key], 0.1), T.inc_subtensor(x[key], 0.1))]

    assert_same(run(build, X, mode="fast_run"), [z for key in KEYS for z in written(key, 0.1)])


def test_a_write_goes_to_the_tensor_that_was_indexed_last():
    m = normal(3, 4)
    row, columns = run(lambda m: [T.set_subtensor(m[0][1], 5), T.set_subtensor(m.T[[1]], 5)], m)
    assert row.tolist() == [m[0, 0], 5, m[0, 2], m[0, 3]]
    assert_same(columns, np.where(np.arange(4)[:, None] == 1, 5, m.T))


def test_old_and_empty_keys():
    assert_same(run(lambda x: [x[[slice(0, 1), slice(None)]], x[[]], x[range(2)]], X), [X[:1], X[:0], X[:2]])


@pytest.mark.parametrize("key", [1.0, [0.5], True, np.s_[0.5:], "a"])
def test_an_index_must_be_an_integer(key):
    with pytest.raises(TypeError):
        T.vector()[key]


def test_only_the_result_of_indexing_can_be_written():
    with pytest.raises(TypeError, match="result of indexing"):
        T.set_subtensor(T.vector() + 1, 0)


def test_a_long_chain_of_slices_can_be_pickled():
    x = y = T.vector()
    for _ in range(1500):
        y = y[::-1]
    x, y = pickle.loads(pickle.dumps((x, y[1:])))
    assert symgraph.function([x], y, mode="fast_compile")([1, 2, 3]).tolist() == [2, 3]
