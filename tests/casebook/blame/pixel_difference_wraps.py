"""Two uint8 images are subtracted and squared in uint8 before a PSNR is taken."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "16 squared wraps to 0 in uint8, so the mean squared error is 0."


def run():
    a, b = (T.vector(name, dtype="uint8") for name in "ab")
    gap = a - b
    error = T.cast(gap * gap, "float32").mean()
    psnr = 48.13 - 10 * T.log10(error)  # culprit
    f = symgraph.function([a, b], psnr)
    return [f(np.array([20, 48], "uint8"), np.array([4, 16], "uint8"))]
