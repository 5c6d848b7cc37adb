"""Tiny growth rates go through log(1 + x) and exp(x) - 1. Nothing is NaN; the
answer is simply 0 where it should not be."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 0
DATA = np.array([1e-20, 1e-9, 0.25], "float32")


def run():
    rate = T.fvector("rate")
    log_growth = 12 * T.log(1 + rate)
    yearly = T.exp(log_growth) - 1
    return symgraph.function([rate], [yearly, T.grad(yearly.sum(), rate)])(DATA)


def expected():
    def exact(v):
        return (1 + v) ** 12 - 1

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA]
        return [np.array([float(exact(v)) for v in at]), np.array([float(mp.diff(exact, v)) for v in at])]
