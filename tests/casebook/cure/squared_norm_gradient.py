"""A penalty squares a Euclidean norm. That is a plain sum of squares, yet the
chain rule passes through sqrt at 0."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([[0, 0], [3, 4]], "float32")


def run():
    offset = T.fmatrix("offset")
    norm = T.sqrt((offset**2).sum(axis=1))
    cost = (norm**2).sum()
    return symgraph.function([offset], [cost, T.grad(cost, offset)])(DATA)


def expected():
    offset = DATA.astype("float64")
    return [np.array((offset**2).sum()), 2 * offset]
