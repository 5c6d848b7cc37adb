"""A policy update divides the new probability of an action by the old one. Both
underflow although their ratio is ordinary."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([-800, -120, -1], "float32")
OLD = np.array([-800.5, -119, -1.25], "float32")


def run():
    new, old = T.fvector("new"), T.fvector("old")
    ratio = T.exp(new) / T.exp(old)
    gain = 2 * ratio
    return symgraph.function([new, old], [gain, T.grad(gain.sum(), new)])(DATA, OLD)


def expected():
    gain = 2 * np.exp(DATA.astype("float64") - OLD)
    return [gain, gain]
