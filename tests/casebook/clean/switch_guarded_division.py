"""sin(t) / t is replaced by its limit at t = 0 with a switch, so the 0/0 is never
selected."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
DATA = np.array([0, 0.5, 2], "float32")


def run():
    t = T.fvector("t")
    ratio = T.sin(t) / t
    out = T.switch(T.eq(t, 0), 1, ratio)
    return [symgraph.function([t], out)(DATA)]


def expected():
    return [np.sinc(DATA.astype("float64") / np.pi)]
