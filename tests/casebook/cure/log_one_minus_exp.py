"""A censored likelihood needs the log of the chance that an event has happened,
for hazards that can be tiny."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([1e-18, 1e-9, 0.5, 5], "float32")


def run():
    hazard = T.fvector("hazard")
    survival = T.exp(-hazard)
    loglik = T.log(1 - survival)
    return symgraph.function([hazard], [loglik, T.grad(loglik.sum(), hazard)])(DATA)


def expected():
    def exact(v):
        return mp.log(1 - mp.exp(-v))

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA]
        return [np.array([float(exact(v)) for v in at]), np.array([float(mp.diff(exact, v)) for v in at])]
