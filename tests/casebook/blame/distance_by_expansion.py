"""Pairwise distances are expanded as a.a - 2 a.b + b.b, for two points that nearly coincide."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "Cancellation leaves a squared distance slightly negative, and its sqrt is NaN."


def run():
    a, b = T.fvector("a"), T.fvector("b")
    squared = a * a - 2 * a * b + b * b
    distance = T.sqrt(squared)  # culprit
    f = symgraph.function([a, b], distance.sum())
    first = np.linspace(100, 101, 16, dtype="float32")
    return [f(first, first + np.float32(1e-3))]
