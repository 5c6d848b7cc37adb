"""Missing targets are stored as NaN and the loss is multiplied by a 0/1 mask in
the hope of dropping them."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "input"
CULPRIT = "readings"
CAUSE = "The argument readings holds NaN, and multiplying by a zero mask does not remove it."


def run():
    w = symgraph.shared(np.array([0.5, -0.5], "float32"), name="w")
    x, y, mask = T.fmatrix("x"), T.fvector("readings"), T.fvector("mask")
    error = T.dot(x, w) - y
    squared = error**2
    kept = squared * mask
    cost = kept.sum() / mask.sum()
    f = symgraph.function([x, y, mask], cost)
    data = np.array([[1, 2], [3, 1], [0, 1]], "float32")
    return [f(data, np.array([1, np.nan, 0], "float32"), np.array([1, 0, 1], "float32"))]
