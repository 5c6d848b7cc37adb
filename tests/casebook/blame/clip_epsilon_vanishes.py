"""Stored predictions are clipped to [1e-8, 1 - 1e-8] before the cross-entropy, but in
float32 that upper bound is exactly 1."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "1 - 1e-8 rounds to 1 in float32, so the clip lets p = 1 through and log(1 - p) is log(0)."


def run():
    prob, y = T.fvector("prob"), T.fvector("y")
    safe = T.clip(prob, 1e-8, 1 - 1e-8)
    log_yes = T.log(safe)
    log_no = T.log(1 - safe)  # culprit
    losses = -(y * log_yes + (1 - y) * log_no)
    cost = losses.mean()
    f = symgraph.function([prob, y], cost)
    return [f(np.array([0.7, 1], "float32"), np.array([1, 0], "float32"))]
