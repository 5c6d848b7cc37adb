"""A huge but finite gradient is measured for clipping. Its squares overflow
float32 although its norm fits easily."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([3e20, -4e20, 1e18], "float32")


def run():
    g = T.fvector("g")
    norm = T.sqrt((g**2).sum())
    clipped = g * T.minimum(1, 5 / norm)
    return symgraph.function([g], [norm, T.grad(norm, g), clipped])(DATA)


def expected():
    g = DATA.astype("float64")
    norm = np.sqrt((g**2).sum())
    return [np.array(norm), g / norm, 5 * g / norm]
