"""A pose head projects its 3 by 3 output to the nearest rotation with an SVD. The output is a
rotation already, so all three singular values are 1."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-5
RANGES = {"raw": (-2, 2)}
DATA = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]], "float32")
TARGET = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]], "float32")


def run():
    def nearest_rotation(m):
        u, _, vt = T.nlinalg.svd(m, full_matrices=False)  # fault
        return T.dot(u, vt)

    raw = T.fmatrix("raw")
    cost = ((nearest_rotation(raw) - TARGET) ** 2).sum()
    return symgraph.function([raw], [cost, T.grad(cost, raw)])(DATA)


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
    def exact(m):
        m = mp.matrix(m.tolist())
        for _ in range(8):
            m = (m + (m**-1).T) / 2
        return sum(e**2 for e in m - mp.matrix(TARGET.tolist()))

    return value_and_slopes(exact, DATA)
