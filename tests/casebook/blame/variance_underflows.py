"""A predicted variance passes through exp, and is then both divided by and logged."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "exp of a log-variance of -120 underflows to 0, and the error is divided by it."


def run():
    w = symgraph.shared(np.array([-40, 1], "float32"), name="w")
    x, y = T.fmatrix("x"), T.fvector("y")
    variance = T.exp(T.dot(x, w))
    spread = 2 * variance + variance**2
    cost = (y**2 / spread).mean()  # culprit
    f = symgraph.function([x, y], cost)
    return [f(np.array([[0, 1], [3, 0]], "float32"), np.array([1, 2], "float32"))]
