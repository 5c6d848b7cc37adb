"""A log tail probability is typed as log(erfc), and erfc underflows long before
its log is large."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([-1, 2, 12, 30], "float32")


def run():
    z = T.fvector("z")
    tail = T.erfc(z)
    loglik = T.log(tail)
    return symgraph.function([z], [loglik, T.grad(loglik.sum(), z)])(DATA)


def expected():
    def exact(v):
        return mp.log(mp.erfc(v))

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA]
        return [np.array([float(exact(v)) for v in at]), np.array([float(mp.diff(exact, v)) for v in at])]
