"""Missing targets arrive as NaN on purpose and are selected away before any
arithmetic touches them."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
GUESS = np.array([0.5, 2, -1], "float32")
TARGET = np.array([1, np.nan, 1], "float32")


def run():
    guess, target = T.fvector("guess"), T.fvector("target")
    missing = T.isnan(target)
    filled = T.switch(missing, 0, target)
    error = T.switch(missing, 0, guess - filled)
    cost = (error**2).sum()
    return symgraph.function([guess, target], [cost, T.grad(cost, guess)])(GUESS, TARGET)


def expected():
    return [np.array(4.25), np.array([-1.0, 0, -4])]
