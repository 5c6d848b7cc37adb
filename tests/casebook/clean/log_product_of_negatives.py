"""A determinant is the product of two negative pivots, so its log exists although
neither pivot's does."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
DATA = np.array([-2, -3], "float32")


def run():
    pivots = T.fvector("pivots")
    log_det = T.log(pivots.prod())
    return symgraph.function([pivots], [log_det, T.grad(log_det, pivots)])(DATA)


def expected():
    return [np.array(np.log(6)), 1 / DATA]
