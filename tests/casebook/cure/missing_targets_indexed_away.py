"""A model with two outputs has NaN for the targets that were not measured. The squared errors are
computed for all, and a boolean index keeps the measured ones."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-4, 1e-6
RANGES = {"x": (-3, 3), "y": (-3, 3), "w": (-1, 1)}
DATA = np.array([[0.5, -0.25], [0.25, 1]], "float32")
X = np.array([[1, 2], [3, -1], [0, 1]], "float32")
Y = np.array([[1, np.nan], [0, 2], [np.nan, -1]], "float32")


def run():
    def squared_error(guess, truth):
        return (guess - truth) ** 2  # fault

    w, x, y = symgraph.shared(DATA, name="w"), T.fmatrix("x"), T.fmatrix("y")
    cost = squared_error(T.dot(x, w), y)[~T.isnan(y)].mean()
    return symgraph.function([x, y], [cost, T.grad(cost, w)])(X, Y)


def precise(data):
    return np.vectorize(mp.mpf, otypes=[object])(np.asarray(data, "float64"))


def value_and_slopes(exact, data):
    with mp.workdps(80):
        at, h, slopes = precise(data), mp.mpf(10) ** -25, np.zeros(np.shape(data))
        for index in np.ndindex(at.shape):
            step = np.zeros(at.shape, object)
            step[index] = h
            slopes[index] = (exact(at + step) - exact(at - step)) / (2 * h)
        return [np.array(float(exact(at))), slopes]


def expected():
    return value_and_slopes(lambda w: sum(((precise(X) @ w)[~np.isnan(Y)] - precise(Y[~np.isnan(Y)])) ** 2) / 4, DATA)
