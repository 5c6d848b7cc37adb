"""Kinds of graph that grow large. Each takes a rough count of nodes, gradients included, and gives a first call."""

import numpy as np

import symgraph
import symgraph.tensor as T


def ones(*shape):
    return np.ones(shape, "float32")


def chain(nodes):
    """Elementwise steps, each with a constant of its own."""
    x = y = T.fvector("x")
    for step in range(nodes // 4):
        y = T.tanh(y) * np.float32(1 + step / nodes) + x
    return lambda: symgraph.function([x], y)(ones(100))


def chain_gradient(nodes):
    x = y = T.fvector("x")
    for step in range(nodes // 10):
        y = T.tanh(y) * np.float32(1 + step / nodes) + x
    return lambda: symgraph.function([x], T.grad(y.sum(), x))(ones(100))


def network(nodes):
    """An unrolled residual network with an update for each layer."""
    x = h = T.fmatrix("x")
    weights = [symgraph.shared(np.eye(32, dtype="float32")) for _ in range(nodes // 20)]
    for w in weights:
        h = h + T.tanh(T.dot(h, w)) / 8
    loss = T.mean(h**2)
    updates = [(w, w - np.float32(0.01) * g) for w, g in zip(weights, T.grad(loss, weights), strict=True)]
    return lambda: symgraph.function([x], loss, updates=updates)(ones(16, 32))


def recurrence(nodes):
    """An unrolled recurrent network: every step reads the same weights and one row of the input."""
    x, w = T.ftensor3("x"), symgraph.shared(np.eye(16, dtype="float32"))
    h, steps = x[0], nodes // 15
    for step in range(steps):
        h = T.tanh(T.dot(h, w) + x[step])
    return lambda: symgraph.function([x], T.grad(h.sum(), [w, x]))(ones(steps, 4, 16))


def wide_sum(nodes):
    x, terms = T.fvector("x"), nodes // 10
    total = sum(((x - np.float32(k)) ** 2).sum() for k in range(terms))
    return lambda: symgraph.function([x], [total, T.grad(total, x)])(ones(100))


def many_outputs(nodes):
    x = T.fvector("x")
    outputs = [T.sin(x + np.float32(k)) for k in range(nodes // 3)]
    return lambda: symgraph.function([x], outputs)(ones(100))


def many_updates(nodes):
    x, states = T.fvector("x"), [symgraph.shared(ones(100)) for _ in range(nodes // 3)]
    return lambda: symgraph.function([x], updates=[(s, s * np.float32(0.9) + x) for s in states])(ones(100))


def irregular(nodes):
    """Random elementwise steps, so that no two kernels are alike and the C compiler has to see them all."""
    rng, values = np.random.default_rng(0), [T.fvector("x")]
    steps = [T.add, T.sub, T.mul, T.maximum, lambda a, b: T.switch(a > b, a, -b), lambda a, b: T.tanh(a) + b]
    for _ in range(nodes * 2 // 3):
        values.append(steps[rng.integers(len(steps))](values[-1], values[rng.integers(-min(len(values), 8), 0)]))
    return lambda: symgraph.function(values[:1], values[-1])(ones(100))


KINDS = (chain, chain_gradient, network, recurrence, wide_sum, many_outputs, many_updates, irregular)
GRAPHS = {kind.__name__: kind for kind in KINDS}
