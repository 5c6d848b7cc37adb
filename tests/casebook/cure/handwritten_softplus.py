"""A parameter is kept positive by log(1 + exp(x)) plus a floor, and its free value
grows large."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([-30, 0.5, 100, 800], "float32")


def run():
    free = T.fvector("free")
    positive = T.log(1 + T.exp(free))
    variance = positive + 0.125
    return symgraph.function([free], [variance, T.grad(variance.sum(), free)])(DATA)


def expected():
    def exact(v):
        return mp.log(1 + mp.exp(v)) + 0.125

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA]
        return [np.array([float(exact(v)) for v in at]), np.array([float(mp.diff(exact, v)) for v in at])]
