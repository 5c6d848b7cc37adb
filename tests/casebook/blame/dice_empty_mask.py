"""A dice loss has no smoothing term. One image has no foreground and the model
rightly predicts none."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "Prediction and truth are both empty for one image, so the dice ratio is 0/0."


def run():
    gain = symgraph.shared(np.float32(0.5), name="gain")
    x, truth = T.fmatrix("x"), T.fmatrix("truth")
    guess = T.clip(x * gain, 0, 1)
    overlap = (guess * truth).sum(axis=1)
    size = guess.sum(axis=1) + truth.sum(axis=1)
    dice = 2 * overlap / size  # culprit
    cost = 1 - dice.mean()
    f = symgraph.function([x, truth], cost)
    return [f(np.array([[1, -1, 2], [-1, -2, -3]], "float32"), np.array([[1, 0, 1], [0, 0, 0]], "float32"))]
