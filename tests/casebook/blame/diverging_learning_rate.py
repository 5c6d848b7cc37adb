"""The learning rate is far too high. The weights grow on every call and stay
finite for a good while before anything overflows."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The weights have grown on every call, until the squared error no longer fits in float32."


def run():
    w = symgraph.shared(np.array([0.5, -0.25], "float32"), name="w")
    x, y = T.fmatrix("x"), T.fvector("y")
    guess = T.dot(x, w)
    error = guess - y
    squared = error**2  # culprit
    cost = squared.mean()
    g = T.grad(cost, w)
    new_w = w - 2.5 * g
    step = symgraph.function([x, y], cost, updates=[(w, new_w)])
    data = np.array([[3, 1], [1, 2], [2, 2]], "float32")
    wanted = np.array([1, 0, 2], "float32")
    costs = [step(data, wanted) for _ in range(20)]
    return [np.array(costs), w.get_value()]
