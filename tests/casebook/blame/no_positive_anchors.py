"""A detection loss averages over the anchors that a boolean mask selects, and one image has none."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "No overlap exceeds the threshold, so the selection is empty and its mean is 0/0."


def run():
    overlap, errors = T.fvector("overlap"), T.fvector("errors")
    positive = overlap > 0.5
    chosen = errors[positive.nonzero()]
    cost = abs(chosen).mean()  # culprit
    f = symgraph.function([overlap, errors], cost)
    return [f(np.array([0.1, 0.4, 0.2], "float32"), np.array([1, -2, 3], "float32"))]
