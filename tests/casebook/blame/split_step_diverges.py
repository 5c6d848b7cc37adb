"""One function computes gradients and another applies them, with too high a rate. Nothing has a name."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The weights grow on every call of the other function, until the loss overflows."


def run():
    weights = symgraph.shared(np.array([0.5, -0.25], "float32"))
    stored = symgraph.shared(np.zeros(2, "float32"))
    x, y = T.fmatrix(), T.fvector()
    cost = T.mean(T.sqr(T.dot(x, weights) - y))  # culprit
    measure = symgraph.function([x, y], cost, updates=[(stored, T.grad(cost, weights))])
    descend = symgraph.function([], [], updates=[(weights, weights - 0.5 * stored)])
    for _ in range(40):
        measure(np.array([[3, 1], [1, 2], [2, 2]], "float32"), np.array([1, 0, 2], "float32"))
        descend()
