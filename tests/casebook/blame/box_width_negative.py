"""A box encoder expects corner coordinates, but one label holds a width instead.
The same helper encodes widths and heights, and only the widths are bad."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "One box has its right edge left of its left edge, so the width call takes the log of a negative ratio."


def run():
    def encode(low, high, anchor):
        ratio = (high - low) / anchor
        return T.log(ratio)  # culprit

    boxes, guess = T.fmatrix("boxes"), T.fmatrix("guess")
    height = encode(boxes[:, 1], boxes[:, 3], 32)
    width = encode(boxes[:, 0], boxes[:, 2], 16)
    error = abs(guess[:, 0] - width) + abs(guess[:, 1] - height)
    cost = error.mean()
    f = symgraph.function([boxes, guess], cost)
    return [f(np.array([[10, 10, 40, 60], [50, 20, 8, 90]], "float32"), np.zeros((2, 2), "float32"))]
