"""A float64 table marks missing entries with 1e300. That is finite as passed in,
but the model casts it to float32."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "A float64 value of 1e300 becomes inf in the cast to float32."


def run():
    w = symgraph.shared(np.array([0.5, -0.5], "float32"), name="w")
    table = T.dmatrix("table")
    x = T.cast(table, "float32")  # culprit
    centre = x.mean(axis=0)
    centred = x - centre
    out = T.tanh(T.dot(centred, w))
    f = symgraph.function([table], out)
    return [f(np.array([[1.0, 2.0], [1e300, 1.0], [0.0, 3.0]]))]
