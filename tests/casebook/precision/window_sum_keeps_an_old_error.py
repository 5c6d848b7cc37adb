"""A sliding sum of squares adds the element that enters and subtracts the one that leaves. After one
large element has passed, the sum is finite and wrong."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The small squares were absorbed while 1e8 was in the sum, so subtracting it leaves 0 where 3 belongs."
FIX = "Sum each window afresh, or keep the running sum in float64."


def run():
    def slide(entering, leaving, total):
        return total + entering**2 - leaving**2  # culprit

    x = T.fvector("x")
    totals, _ = symgraph.scan(slide, sequences=[x[3:], x[:-3]], outputs_info=(x[:3] ** 2).sum())
    scaled = x[3:] * (1 + totals) ** -0.75
    return [symgraph.function([x], scaled)(np.array([1, 1, 1, 1e4, 1, 1, 1, 1, 1, 1], "float32"))]
