"""Training converges, while a moving average of the weights is pushed away from them by a sign
mistake. It grows by 1% a step."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "The average's own update multiplies it by 1.01 at each call. The weights, the gradient and the learning rate "
    "are sound."
)
FIX = "Subtract the gap."
SAYS = r"1\.01|1 ?%"
NEVER_SAYS = r"No runaway"
RANGES = {"x": (-3, 3), "w": (-2, 2)}


def run():
    def track(average, value, decay=0.99):
        gap = average - value
        return average + (1 - decay) * gap  # culprit

    w = symgraph.shared(np.array([0.5, -0.3], "float32"), name="w")
    average, x = symgraph.shared(w.get_value(), name="average"), T.fmatrix("x")
    cost = ((T.dot(x, w) - 1) ** 2).mean()
    train = symgraph.function([x], cost, updates=[(w, w - 0.05 * T.grad(cost, w)), (average, track(average, w))])
    for _ in range(10000):
        train(np.array([[1, 2], [3, 1]], "float32"))
    return [w.get_value(), average.get_value()]
