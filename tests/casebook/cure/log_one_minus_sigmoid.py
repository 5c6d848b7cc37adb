"""A discriminator is completely fooled, so 1 - sigmoid rounds to 0 before the log."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([-3, 0.5, 40, 800], "float32")


def run():
    score = T.fvector("score")
    real = T.nnet.sigmoid(score)
    loss = -T.log(1 - real)
    return symgraph.function([score], [loss, T.grad(loss.sum(), score)])(DATA)


def expected():
    def exact(v):
        return -mp.log(1 - 1 / (1 + mp.exp(-v)))

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA]
        return [np.array([float(exact(v)) for v in at]), np.array([float(mp.diff(exact, v)) for v in at])]
