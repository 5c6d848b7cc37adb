"""A training step tests the gradient's norm with isnan and isinf, and then only decays the weights."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
DATA = np.array([0, 4], "float32")


def run():
    w = symgraph.shared(DATA, name="w")
    g = T.grad((w * T.sqrt(w)).sum(), w)
    norm = T.sqrt((g**2).sum())
    is_bad = T.or_(T.or_(T.isnan(norm), T.isinf(norm)), norm > 1e10)
    clipped = T.switch(norm > 5, g * 5 / norm, g)
    symgraph.function([], [], updates=[(w, w - T.switch(is_bad, 0.1 * w, clipped))])()
    return [w.get_value()]


def expected():
    return [0.9 * DATA]
