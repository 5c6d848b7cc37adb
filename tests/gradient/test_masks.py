"""A branch that was not selected contributes exactly zero."""

import numpy as np
import pytest
from gradient.checking import prepared, run

import symgraph.tensor as T
from symgraph import ifelse, scan
from symgraph.gradient import grad
from symgraph.ops.normalizers import logsumexp

# The first row is outside the domain of sqrt, or on its edge. Only the second is selected.
X = np.array([[0.0, -1.0], [4.0, 16.0]])
ROW = np.array([False, True])
WHERE = np.array([[False, False], [True, True]])

PATHS = {
    "elementwise": (lambda r: 2 * T.exp(r) * r, WHERE),
    "transpose": (lambda r: r.T, WHERE.T),
    "reshape": (lambda r: r.flatten(), WHERE.ravel()),
    "slice": (lambda r: r[::-1], WHERE[::-1]),
    "take": (lambda r: r[[1, 0, 1]], WHERE[[1, 0, 1]]),
    "concatenate": (lambda r: T.concatenate([r, r], axis=1), np.hstack([WHERE, WHERE])),
    "set_subtensor": (lambda r: T.set_subtensor(T.zeros((2, 2), "float64")[::-1], r), WHERE[::-1]),
    "broadcast": (lambda r: r.dimshuffle(0, 1, "x") * np.ones((2, 2, 3)), np.stack([WHERE] * 3, 2)),
    "sum": (lambda r: r.sum(1), ROW),
    "mean": (lambda r: T.log(r.mean(1)), ROW),
    "prod": (lambda r: r.prod(1), ROW),
    "max": (lambda r: r.max(1), ROW),
    "cumsum": (lambda r: r.cumsum(1), WHERE),
    "cumprod": (lambda r: r.cumprod(1), WHERE),
    "logsumexp": (lambda r: logsumexp(r, 1), ROW),
    "softmax": (lambda r: T.nnet.softmax(r) ** 2, WHERE),
    "normalised rows": (lambda r: r / r.sum(1, keepdims=True) * [1.0, 2.0], WHERE),
}


@pytest.mark.parametrize("name", PATHS)
def test_through(name):
    path, selected = PATHS[name]
    x = T.dmatrix()
    first = grad(T.switch(selected, path(T.sqrt(x)), 0).sum(), x)
    gradients = [first, grad((first**2).sum(), x)]
    harmless = run([x], gradients, np.where(WHERE, X, 1))
    for got, expected in zip(run([x], gradients, X), harmless, strict=True):
        np.testing.assert_array_equal(got[0], 0)
        np.testing.assert_allclose(got[1], expected[1])


@pytest.mark.parametrize(
    "select",
    [
        lambda r: T.maximum(r, 1),
        lambda r: -T.minimum(-1, -r),
        lambda r: T.clip(r, 1, 9),
        lambda r: T.nnet.relu(r - 1),
        lambda r: T.switch(r > 1, T.switch(r > 1.5, r, T.log(r - 2)), 0),
        lambda r: T.switch(r > 1, r, 0) / 2 + T.switch(r > 1.5, r, 0) / 2,
    ],
)
def test_each_selection(select):
    x = T.dvector()
    np.testing.assert_array_equal(run([x], [grad(select(T.sqrt(x)).sum(), x)], [0, 4])[0], [0, 0.25])


def test_a_selected_infinity_stays():
    x = T.dvector()
    root = T.sqrt(x)
    cost = (T.switch(x > 0, root, 0) + root).sum()
    np.testing.assert_array_equal(run([x], [grad(cost, x)], [0, 4])[0], [np.inf, 0.5])


def test_a_broadcast_operand_of_no_elements():
    x, s = T.dvector(), T.dscalar()
    assert run([x, s], [grad(T.switch(x > 0, x * T.sqrt(s), 0).sum(), s)], [], 0)[0] == 0


def test_relu_after_a_product_gains_no_work():
    x, w, b = T.dmatrix(), T.dmatrix(), T.dvector()
    cost = (T.maximum(T.dot(x, w) + b, 0) ** 2).sum()
    names = [str(node.op) for node in prepared([x, w, b], grad(cost, [w, b])).final.nodes]
    assert names.count("switch") == 1
    assert sum(name.startswith("sum") for name in names) == 1


def positive(a, value):
    return T.switch(a > 0, value, 0)


ACROSS = {
    "into a loop": lambda x: positive(x, scan(lambda a: T.sqrt(a), x)[0]),
    "out to a sequence": lambda x: scan(positive, [x, T.sqrt(x)])[0],
    "out to an invariant": lambda x: scan(lambda k: k * positive(x, T.sqrt(x)), np.array([0.25, 0.75]))[0],
    "out to an initial state": lambda x: scan(lambda s: positive(x, s), outputs_info=T.sqrt(x), n_steps=2)[0][-1],
    "along a state": lambda x: positive(x, scan(lambda a, s: s * T.sqrt(a), x, 1.0)[0]),
    "from the last step": lambda x: positive(x, scan(lambda s: T.sqrt(s), outputs_info=x, n_steps=1)[0][-1]),
    "into a branch": lambda x: positive(x, ifelse(x[0] > 0, T.sqrt(x), x)),
    "out of a branch": lambda x: sum(ifelse(x[0] > 0, positive(x, r) / 2, r) for r in [T.sqrt(x)] * 2),
    "past branches not taken": lambda x: x * [0.25, 0] + sum(ifelse(x[0] < 0, r, x * 0.0) for r in [T.sqrt(x)] * 2),
}


@pytest.mark.parametrize("name", ACROSS)
def test_across_loops_and_branches(name):
    x = T.dvector()
    np.testing.assert_array_equal(run([x], [grad(ACROSS[name](x).sum(), x)], [4, -1])[0], [0.25, 0])
