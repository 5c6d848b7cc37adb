"""A phase loss on a spectrum meets a silent bin, where both parts are 0."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "gradient"
CAUSE = "The phase has no derivative where its real and imaginary parts are both 0."


def run():
    spectrum, wanted = T.fmatrix("spectrum"), T.fvector("wanted")
    real, imag = spectrum[:, 0], spectrum[:, 1]
    size = T.sqrt(real**2 + imag**2 + 1e-6)
    phase = T.arctan2(imag, real)  # culprit
    phase_loss = 1 - T.cos(phase - wanted)
    cost = phase_loss.mean() + 0.1 * size.mean()
    g = T.grad(cost, spectrum)
    f = symgraph.function([spectrum, wanted], [cost, g])
    return f(np.array([[1, 2], [0, 0], [-1, 1]], "float32"), np.array([0.5, 1, 2], "float32"))
