"""Short vectors are given a fixed length by a switch, but the sqrt that was not
selected still sends 0 * inf back through the gradient."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([[3, 4], [0, 0]], "float32")


def run():
    x = T.fmatrix("x")
    length = T.sqrt((x**2).sum(axis=1))
    bounded = T.switch(length > 0.5, length, 0.5)
    cost = bounded.sum()
    return symgraph.function([x], [cost, T.grad(cost, x)])(DATA)


def expected():
    return [np.array(5.5), np.array([[0.6, 0.8], [0, 0]])]
