"""A gradient raises the shape error of its cost, even where it needs none of the cost's values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import symgraph
import symgraph.tensor as T

X = np.arange(6.0).reshape(2, 3)
COSTS = {
    "product": lambda x, w: T.dot(x, w).sum(),
    "sum": lambda x, w: (x + w).sum(),
    "scaled": lambda x, w: (x * w).mean(),
    "einsum": lambda x, w: T.einsum("ij,j->", x, w),
    "joined": lambda x, w: T.concatenate([x, w[None]]).sum(),
    "assigned": lambda x, w: T.set_subtensor(x[0], w).sum(),
    "reshaped": lambda x, w: w.reshape((x.shape[1], 1)).sum(),
}


@pytest.mark.parametrize("mode", ["fast_run", "fast_compile", "nanguard"])
@pytest.mark.parametrize("name", COSTS)
def test_a_gradient_raises_the_error_of_its_cost(name, mode):
    x, w = T.dmatrix("x"), T.dvector("w")
    cost = COSTS[name](x, w)
    value, gradient = (symgraph.function([x, w], out, mode=mode) for out in (cost, symgraph.grad(cost, w)))
    slopes = [value(X, row) - value(X, np.zeros(3)) for row in np.eye(3)]  # each cost is linear in w
    for _ in range(2):  # the second call takes the shortcut
        assert_allclose(gradient(X, np.ones(3)), slopes)
    with pytest.raises(ValueError) as expected:
        value(X, np.ones(4))
    with pytest.raises(ValueError, match="test_cost_shapes.py") as raised:
        gradient(X, np.ones(4))
    assert str(raised.value).splitlines()[0] == str(expected.value).splitlines()[0]


def test_state_that_does_not_fit_is_left_unchanged(backend):
    data, w, index = symgraph.shared(X), symgraph.shared(np.ones(3), name="w"), T.lscalar("index")
    step = symgraph.function([index], updates={w: symgraph.grad(T.dot(data[index : index + 1], w).sum(), w)})
    step(1), step(1)
    assert_allclose(w.get_value(), X[1])
    w.set_value(np.ones(4))
    with pytest.raises(ValueError, match="has 3 columns"):
        step(1)
    assert_allclose(w.get_value(), np.ones(4))


def test_gradients_in_loops_are_checked():
    x, w = T.dmatrix("x"), T.dvector("w")
    rows, _ = symgraph.scan(lambda row, w: symgraph.grad(T.dot(row, w), w), sequences=x, non_sequences=w)
    for result in (rows, symgraph.gradient.jacobian(T.dot(x, w), w)):
        f = symgraph.function([x, w], result)
        assert_allclose(f(X, np.ones(3)), X)
        with pytest.raises(ValueError):
            f(X, np.ones(4))


def test_a_side_that_is_not_taken_need_not_fit():
    x, w, use_x = T.dmatrix("x"), T.dvector("w"), T.lscalar("use_x")
    inside = symgraph.grad(symgraph.ifelse(use_x, T.dot(x, w).sum(), 2 * w.sum()), w)
    around = symgraph.ifelse(use_x, symgraph.grad(T.dot(x, w).sum(), w), 2 * T.ones_like(w))
    for result in (inside, around):
        assert_allclose(symgraph.function([x, w, use_x], result)(X, np.ones(4), 0), np.full(4, 2))


def test_a_term_that_the_gradient_does_not_reach_need_not_fit():
    x, y, w = T.dmatrix("x"), T.dvector("y"), T.dvector("w")
    f = symgraph.function([x, y, w], symgraph.grad(T.dot(x, w).sum() + T.dot(x, y).sum(), w))
    assert_allclose(f(X, np.ones(5), np.ones(3)), X.sum(axis=0))


def test_a_loop_that_stops_early_is_not_taken_at_its_full_length():
    w, v = T.dvector("w"), T.dvector("v")
    doubled, _ = symgraph.scan(lambda a: (2 * a, symgraph.until(a > 1.5)), sequences=w)
    f = symgraph.function([w, v], symgraph.grad(T.dot(doubled, v), w))
    assert_allclose(f([1, 2, 3], [5, 7]), [10, 14, 0])


def test_a_size_that_an_ifelse_guards_is_not_computed():
    w, k = T.dvector("w"), T.lscalar("k")
    length = symgraph.ifelse(k > 0, w.shape[0] // k, w.shape[0])
    assert_allclose(symgraph.function([w, k], symgraph.grad(w[:length].sum(), w))(np.ones(3), 0), np.ones(3))


def test_the_step_of_a_loop_that_never_runs_need_not_fit():
    x, w = T.dmatrix("x"), T.dvector("w")
    rows, _ = symgraph.scan(lambda row, w: symgraph.grad(T.dot(row, w), w), sequences=x, non_sequences=w)
    assert symgraph.function([x, w], rows, mode="fast_compile")(np.ones((0, 0)), np.ones(3)).size == 0
