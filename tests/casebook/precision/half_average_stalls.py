"""A moving average of the weights is stored in float16, like the weights. It never moves, and
nothing is ever NaN."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "Each increment is under half the float16 spacing of the average, so every update rounds away."
FIX = "Store the average in float32."
RANGES = {"weights": (-2, 2), "average": (-2, 2)}


def run():
    average = symgraph.shared(np.array([1.0, -0.75, 0.6], "float16"), name="average")
    weights = T.vector("weights", dtype="float16")
    moved = (average + (1 - 0.9999) * (weights - average)).astype(average.dtype)  # culprit
    track = symgraph.function([weights], [], updates=[(average, moved)])
    for _ in range(2000):
        track(np.array([1.5, -0.25, 0.1], "float16"))
    return [average.get_value()]
