"""Attention weights are spelled out as exp over the sum of exp, and the scores are
large."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([[800, 801, 799], [1, 2, 3]], "float32")


def run():
    scores = T.fmatrix("scores")
    raised = T.exp(scores)
    weights = raised / raised.sum(axis=1, keepdims=True)
    cost = T.dot(weights, np.array([1, 2, 4], "float32")).sum()
    return symgraph.function([scores], [cost, T.grad(cost, scores)])(DATA)


def expected():
    def exact(*z):
        return sum(mp.fdot(map(mp.exp, row), [1, 2, 4]) / sum(map(mp.exp, row)) for row in (z[:3], z[3:]))

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA.ravel()]
        slopes = [float(mp.diff(exact, at, order)) for order in np.eye(len(at), dtype=int).tolist()]
        return [np.array(float(exact(*at))), np.reshape(slopes, DATA.shape)]
