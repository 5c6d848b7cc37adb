"""A one-column sigmoid output is flattened before the binary cross-entropy, so a
shape operation sits between the sigmoid and the logs."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([[40], [-800], [0.5]], "float32")


def run():
    logits, y = T.fmatrix("logits"), T.fvector("y")
    prob = T.nnet.sigmoid(logits).flatten()
    cost = T.nnet.binary_crossentropy(prob, y).mean()
    f = symgraph.function([logits, y], [cost, T.grad(cost, logits)])
    return f(DATA, np.array([0, 1, 1], "float32"))


def expected():
    def exact(*z):
        p = [1 / (1 + mp.exp(-v)) for v in z]
        return -(mp.log(1 - p[0]) + mp.log(p[1]) + mp.log(p[2])) / 3

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA.ravel()]
        slopes = [float(mp.diff(exact, at, order)) for order in np.eye(len(at), dtype=int).tolist()]
        return [np.array(float(exact(*at))), np.reshape(slopes, DATA.shape)]
