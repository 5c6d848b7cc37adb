"""Features are divided by their energy, which overflows, so that they all come out as 0."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The square overflows, and dividing by the infinite sum gives 0 instead of a small number."


def run():
    x = T.fmatrix("x")
    squares = x * x  # culprit
    energy = squares.sum(axis=1, keepdims=True) + 1
    scaled = 1e18 * x / energy
    f = symgraph.function([x], scaled)
    return [f(np.array([[1, 2], [3e19, 1]], "float32"))]
