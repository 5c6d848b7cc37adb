"""A polynomial learning-rate decay restarts by stretching its horizon to the next multiple of the period.
The step counter starts at 0."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "At step 0 the number of periods begun is ceil(0) = 0, so the horizon is 0 and the progress is 0 / 0."
FIX = "Count one period at step 0."
SOURCE = "https://github.com/tensorflow/tensorflow/pull/13271"
TRUTH = [0.1]
RANGES = {"x": (-4, 4), "y": (-5, 5), "w": (-2, 2), "step": (0, 100000)}


def run():
    def cyclic_decay(step, first, last, period, power=0.5):
        step = step.astype("float32")
        horizon = period * T.ceil(step / period)  # culprit
        progress = step / horizon  # culprit
        return last + (first - last) * (1 - progress) ** power

    rng = np.random.RandomState(0)
    w, step = symgraph.shared(np.zeros(3, "float32"), name="w"), symgraph.shared(np.int64(0), name="step")
    velocity = symgraph.shared(np.zeros(3, "float32"), name="velocity")
    x, y = T.fmatrix("x"), T.fvector("y")
    cost = ((T.dot(x, w) - y) ** 2).mean()
    rate, moving = cyclic_decay(step, 0.1, 0.001, 1000), 0.9 * velocity + T.grad(cost, w)
    train = symgraph.function(
        [x, y], [rate, cost], updates=[(velocity, moving), (w, w - rate * moving), (step, step + 1)]
    )
    return train(rng.randn(8, 3).astype("float32"), rng.randn(8).astype("float32"))
