"""Response normalisation keeps a sliding sum of squares by adding the entering
channel and subtracting the leaving one; a huge channel swallows its neighbour."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "Rounding left the running sum of squares negative, and a negative scale is raised to the power -0.75."


def run():
    act = T.fmatrix("act")
    squares = act**2
    pad = T.zeros_like(squares[:2])
    leaving = T.concatenate([pad, squares[:-2]])

    def slide(enter, leave, total):
        grown = total + enter
        return grown - leave

    window, _ = symgraph.scan(slide, sequences=[squares, leaving], outputs_info=T.zeros_like(squares[0]))
    scale = 1 + window
    damping = scale**-0.75  # culprit
    normalised = act * damping
    pooled = normalised.sum(axis=1)
    f = symgraph.function([act], pooled)
    return [f(np.array([[16384, 1], [3, 2], [0, 1], [0, 3], [0, 1]], "float32"))]
