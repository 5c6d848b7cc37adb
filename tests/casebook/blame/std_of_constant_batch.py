"""A critic uses each feature's spread over the batch as an extra signal, and one
feature is the same in every example."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "gradient"
CAUSE = "One feature has zero variance over the batch, where std is not differentiable."


def run():
    gain = symgraph.shared(np.array([1.0, 0.5], "float32"), name="gain")
    x = T.fmatrix("x")
    features = x * gain
    spread = features.std(axis=0)  # culprit
    level = features.mean(axis=0)
    score = T.tanh(level + spread)
    cost = score.sum()
    g = T.grad(cost, gain)
    f = symgraph.function([x], [cost, g])
    return f(np.array([[0.1, 2], [0.4, 2], [-0.3, 2], [0.2, 2]], "float32"))
