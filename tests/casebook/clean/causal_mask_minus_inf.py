"""Future positions are masked with -inf before a softmax. Every row keeps at least
one entry, so the value and the gradient are finite."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
DATA = np.array([[1, 2, 3], [0.5, -1, 2], [0, 1, -1]], "float32")
VALUES = np.array([1, 2, 4], "float32")


def run():
    scores = T.fmatrix("scores")
    masked = T.switch(np.tri(3, dtype="int8"), scores, np.float32(-np.inf))
    out = T.dot(T.nnet.softmax(masked), VALUES)
    return symgraph.function([scores], [out, T.grad(out.sum(), scores)])(DATA)


def expected():
    weights = np.tril(np.exp(DATA.astype("float64")))
    weights /= weights.sum(axis=1, keepdims=True)
    out = weights @ VALUES
    return [out, weights * (VALUES - out[:, None])]
