"""A straight-through trick divides a value by itself, and the value is 0. Cancelling
the quotient to 1 would hide that."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "One activation is exactly 0, so the quotient is 0/0."


def run():
    x = T.fvector("x")
    active = T.maximum(x, 0)
    gate = active / active  # culprit
    cost = (gate * x).sum()
    return [symgraph.function([x], cost)(np.array([2, -1], "float32"))]
