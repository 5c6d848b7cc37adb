"""A multi-scale image similarity raises each scale's contrast term to a fractional
weight. At one scale the two images are anti-correlated."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The contrast term is negative at one scale and is raised to a fractional power."


def run():
    a, b = T.fmatrix("a"), T.fmatrix("b")
    weights = np.array([0.3, 0.7], "float32")
    da = a - a.mean(axis=1, keepdims=True)
    db = b - b.mean(axis=1, keepdims=True)
    covariance = (da * db).mean(axis=1)
    energy = (da**2 + db**2).mean(axis=1)
    contrast = (2 * covariance + 1e-3) / (energy + 1e-3)
    weighted = contrast**weights  # culprit
    cost = 1 - weighted.prod()
    f = symgraph.function([a, b], cost)
    first = np.array([[0.1, 0.5, 0.9], [0.2, 0.4, 0.9]], "float32")
    return [f(first, np.array([[0.2, 0.5, 0.8], [0.8, 0.6, 0.1]], "float32"))]
