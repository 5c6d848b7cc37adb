"""RMSProp's epsilon was chosen for float64, and an unused embedding row has no gradient."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The epsilon 1e-50 is 0 in float32, so a row with no gradient divides 0 by 0."


def run():
    table = symgraph.shared(np.ones((4, 2), "float32"), name="table")
    power = symgraph.shared(np.zeros((4, 2), "float32"), name="power")
    words = T.ivector("words")
    cost = (table[words] ** 2).sum()
    g = T.grad(cost, table)
    new_power = 0.9 * power + 0.1 * g**2
    move = g / T.sqrt(new_power + 1e-50)  # culprit
    step = symgraph.function([words], cost, updates=[(table, table - 0.01 * move), (power, new_power)])
    return [step(np.array([0, 1, 3], "int32"))]
