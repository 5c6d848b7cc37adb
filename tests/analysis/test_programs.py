"""The audit and epsilon insertion on small programs from papers."""

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T

x, y = T.fmatrix("x"), T.fmatrix("y")
sigmoid, softmax, softplus = T.nnet.sigmoid, T.nnet.softmax, T.nnet.softplus
BOUNDED = {x: (-1e3, 1e3), y: (0, 1)}


@pytest.fixture(autouse=True)
def in_float32():
    with symgraph.config.change_flags(floatX="float32"):
        yield


def norm(v, floor=0):
    squares = T.sum(v * v, axis=1, keepdims=True)
    return T.sqrt(squares + floor if floor else squares)


def keras_crossentropy(p, floor):
    p = T.clip(p, floor, 1 - floor)
    return -y * T.log(p) - (1 - y) * T.log(1 - p)


def huber():
    distance = abs(x - y)
    return T.switch(distance < 1, 0.5 * distance**2, T.sqrt(2 * distance - 1))


UNSAFE = {
    "clip that rounds away": lambda: keras_crossentropy(x, 1e-8),
    "angle": lambda: T.arccos(T.clip(x, -1, 1)),
    "softplus scale": lambda: (x - y) ** 2 / softplus(x),
    "masked mean": lambda: (x * y).sum(axis=1) / y.sum(axis=1),
}
SAFE = {
    "epsilon outside the root, which the rules repair": lambda: x / (norm(x) + 1e-8),
    "clip that holds": lambda: keras_crossentropy(x, 1e-7),
    "clip that rounds away, of a sigmoid that the rules see": lambda: keras_crossentropy(sigmoid(x), 1e-8),
    "layer norm": lambda: (x - x.mean(axis=1, keepdims=True)) / T.sqrt(x.var(axis=1, keepdims=True) + 1e-5),
    "squashed with a floor": lambda: T.log(1 - T.tanh(x) ** 2 + 1e-6) + T.exp(T.clip(x, -20, 2)),
    "guarded root": huber,
    "hand-written elu": lambda: T.switch(x > 0, x, T.exp(x) - 1) + T.sqrt(T.maximum(norm(x, 1e-12), 1e-6)),
}


@pytest.mark.parametrize("name", [*UNSAFE, *SAFE])
def test_audit(name):
    cost = {**UNSAFE, **SAFE}[name]().sum()
    findings = symgraph.audit([cost, T.grad(cost, x)], ranges=BOUNDED)
    assert bool(findings) == (name in UNSAFE), findings


# The first row is on the edge of a domain and the second well inside it.
ON_THE_EDGE = {
    "unit vector": (lambda: x / norm(x), [[0, 0], [3, 4]], [[0, 0], [0, 0]]),
    "cosine": (lambda: (x * y).sum(axis=1, keepdims=True) / (norm(x) * norm(y)), [[0, 0], [3, 4]], [[0, 0], [1, 2]]),
    "angle": (lambda: T.arccos((x / norm(x) * y / norm(y)).sum(axis=1)), [[0, 2], [3, 4]], [[0, 5], [1, 0]]),
    "divergence": (lambda: y * T.log(y / x), [[0, 1], [0.3, 0.7]], [[0, 1], [0.5, 0.5]]),
    "standardised": (
        lambda: (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True),
        [[2, 2], [1, 4]],
        [[0, 0]] * 2,
    ),
    "hellinger": (
        lambda: T.sqrt(((T.sqrt(x) - T.sqrt(y)) ** 2).sum(axis=1)),
        [[0, 1], [0.3, 0.7]],
        [[0, 1], [0.5, 0.5]],
    ),
    "poincare": (
        lambda: T.arccosh(1 + 2 * ((x - y) ** 2).sum(axis=1) / (1 - (x**2).sum(axis=1))),
        [[0.5, 0], [0.1, 0.2]],
        [[0.5, 0], [0, 0]],
    ),
    "generalised mean": (lambda: (T.nnet.relu(x) ** 3).mean(axis=1) ** (1 / 3), [[0, -1], [1, 2]], [[0, 0]] * 2),
    "logit": (lambda: T.log(x / (1 - x)) + T.arctanh(2 * x - 1), [[0, 1], [0.3, 0.6]], [[0, 0]] * 2),
    "phase and level": (lambda: T.arctan2(y, x) + 10 * T.log10(x**2 + y**2), [[0, 0], [1, 2]], [[0, 0], [3, 1]]),
}


@pytest.mark.parametrize("name", ON_THE_EDGE)
def test_epsilon(name):
    build, *arguments = ON_THE_EDGE[name]
    value = build()
    outputs = [value, T.grad(value.sum(), x)]
    plain, guarded = (
        symgraph.function([x, y], outputs, mode=mode, on_unused_input="ignore")(*map(np.float32, arguments))
        for mode in (symgraph.Mode(), symgraph.Mode().including("epsilon"))
    )
    assert not all(np.isfinite(result).all() for result in plain)
    for before, after in zip(plain, guarded, strict=True):
        assert np.isfinite(after).all()
        np.testing.assert_array_equal(after[1], before[1])
