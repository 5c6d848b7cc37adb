"""Dynamic loss scaling starts too high on purpose. A step whose float16 gradient overflows is
skipped and the scale is halved, until it fits."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 5e-3, 1e-4
RANGES = {"x": (-3, 3), "w": (-2, 2), "scale": (1, 65536)}
X = np.array([[1, 2], [3, 1]], "float32")


def run():
    w = symgraph.shared(np.array([0.5, 0.25], "float32"), name="w")
    scale = symgraph.shared(np.float32(65536), name="scale")
    x = T.fmatrix("x")
    out = T.dot(x.astype("float16"), w.astype("float16")).astype("float32")
    cost = (out**2).mean()
    g = T.grad(cost * scale, w) / scale
    overflowed = T.any(T.isnan(g) | T.isinf(g))
    updates = [(w, T.switch(overflowed, w, w - 0.01 * g)), (scale, T.switch(overflowed, scale / 2, scale))]
    train = symgraph.function([x], cost, updates=updates)
    for _ in range(4):
        train(X)
    return [scale.get_value(), w.get_value()]


def expected():
    w = np.array([0.5, 0.25])
    return [np.array(8192.0), w - 0.01 * X.T @ (X @ w)]
