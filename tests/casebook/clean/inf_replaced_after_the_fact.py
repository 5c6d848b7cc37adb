"""Degree scaling lets an isolated node produce inf, then finds it with isinf and
replaces it by 0."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
DATA = np.array([[0, 4, 0], [4, 0, 0], [0, 0, 0]], "float32")


def run():
    edges = T.fmatrix("edges")
    raw = edges.sum(axis=1) ** -0.5
    scale = T.switch(T.isinf(raw), 0, raw)
    out = edges * scale.dimshuffle(0, "x") * scale
    return symgraph.function([edges], [out, T.isinf(raw).sum()])(DATA)


def expected():
    return [DATA / 4.0, np.array(1)]
