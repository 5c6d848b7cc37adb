"""A Huber loss compares NaN errors with its threshold, in elements that are then selected away."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
TARGET = np.array([1, np.nan, 4], "float32")


def run():
    guess, target = T.fvector("guess"), T.fvector("target")
    error = abs(guess - target)
    loss = T.switch(error < 1, 0.5 * error**2, error - 0.5)
    cost = T.switch(T.isnan(target), 0, T.maximum(loss, 0.01)).sum()
    f = symgraph.function([guess, target], [cost, T.grad(cost, guess)])
    return [f(np.full(3, 1.5, "float32"), TARGET) for _ in range(4)][-1]


def expected():
    return [np.array(2.125), np.array([0.5, 0, -1])]
