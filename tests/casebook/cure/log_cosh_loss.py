"""A robust regression loss is typed as log(cosh(error)), and meets the outliers it
was chosen for."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([-800, 0.5, 3, 100], "float32")


def run():
    guess = T.fvector("guess")
    error = guess - 1
    loss = T.log(T.cosh(error))
    return symgraph.function([guess], [loss, T.grad(loss.sum(), guess)])(DATA)


def expected():
    def exact(v):
        return mp.log(mp.cosh(v - 1))

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA]
        return [np.array([float(exact(v)) for v in at]), np.array([float(mp.diff(exact, v)) for v in at])]
