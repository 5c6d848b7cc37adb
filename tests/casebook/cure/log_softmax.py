"""A classifier is so sure of a wrong class that the right one's softmax underflows
to 0 before the log."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([[900, 0, -5], [1, 2, 3]], "float32")


def run():
    logits, label = T.fmatrix("logits"), T.ivector("label")
    prob = T.nnet.softmax(logits)
    picked = prob[T.arange(label.shape[0]), label]
    cost = -T.log(picked).mean()
    f = symgraph.function([logits, label], [cost, T.grad(cost, logits)])
    return f(DATA, np.array([1, 2], "int32"))


def expected():
    def exact(*z):
        return -(mp.log(mp.exp(z[1]) / sum(map(mp.exp, z[:3]))) + mp.log(mp.exp(z[5]) / sum(map(mp.exp, z[3:])))) / 2

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA.ravel()]
        slopes = [float(mp.diff(exact, at, order)) for order in np.eye(len(at), dtype=int).tolist()]
        return [np.array(float(exact(*at))), np.reshape(slopes, DATA.shape)]
