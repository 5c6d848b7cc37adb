"""A Matern-5/2 kernel is fitted by its length scales. The distance is 0 on the diagonal, where
the root has no slope but the kernel is smooth."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 2e-3, 1e-5
RANGES = {"x": (-3, 3), "y": (-3, 3), "lengths": (0.1, 10)}
DATA = np.array([1, 2], "float32")
X = np.array([[0, 0], [1, 0.5], [-1, 2]], "float32")
Y = np.array([0.5, 1, -1], "float32")


def run():
    def matern(a, b, lengths):
        gaps = (a.dimshuffle(0, "x", 1) - b.dimshuffle("x", 0, 1)) / lengths
        r = 5**0.5 * T.sqrt((gaps**2).sum(axis=2))  # fault
        return (1 + r + r**2 / 3) * T.exp(-r)

    x, y, lengths = T.fmatrix("x"), T.fvector("y"), T.fvector("lengths")
    factor = T.slinalg.cholesky(matern(x, x, lengths) + 0.125 * T.eye(3, dtype="float32"))
    cost = 0.5 * (T.slinalg.solve_lower_triangular(factor, y) ** 2).sum() + T.log(T.diag(factor)).sum()
    return symgraph.function([x, y, lengths], [cost, T.grad(cost, lengths)])(X, Y, DATA)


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
    def exact(lengths):
        rs = [[mp.sqrt(5 * sum(((a - b) / lengths) ** 2)) for b in precise(X)] for a in precise(X)]
        k = mp.matrix([[(1 + r + r * r / 3) * mp.exp(-r) for r in row] for row in rs]) + mp.eye(3) / 8
        y = mp.matrix(Y.tolist())
        return ((y.T * mp.lu_solve(k, y))[0] + mp.log(mp.det(k))) / 2

    return value_and_slopes(exact, DATA)
