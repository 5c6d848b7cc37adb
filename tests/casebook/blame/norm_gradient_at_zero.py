"""A siamese model pulls matching pairs together by Euclidean distance, and one
pair is the same example twice."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "gradient"
CAUSE = "The distance is exactly 0 for one pair, where sqrt has an infinite slope."


def run():
    w = symgraph.shared(np.array([[0.5, -0.25], [0.25, 1.0]], "float32"), name="w")
    a, b = T.fmatrix("a"), T.fmatrix("b")
    code_a = T.tanh(T.dot(a, w))
    code_b = T.tanh(T.dot(b, w))
    gap = code_a - code_b
    squared = (gap**2).sum(axis=1)
    distance = T.sqrt(squared)  # culprit
    cost = distance.mean()
    g = T.grad(cost, w)
    f = symgraph.function([a, b], [cost, g])
    return f(np.array([[1, 2], [3, 1]], "float32"), np.array([[1, 2], [0, 1]], "float32"))
