"""A sequence likelihood multiplies its small step probabilities first and takes
the log afterwards."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.full(40, 1e-9, "float32")


def run():
    prob = T.fvector("prob")
    joint = prob.prod()
    cost = -T.log(joint)
    return symgraph.function([prob], [cost, T.grad(cost, prob)])(DATA)


def expected():
    prob = DATA.astype("float64")
    return [np.array(-np.log(prob).sum()), -1 / prob]
