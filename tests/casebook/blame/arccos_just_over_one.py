"""An angular error trusts its inputs to be unit vectors, but they were rounded
when stored and one cosine comes out a hair above 1."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "A cosine slightly above 1 is outside the domain of arccos."


def run():
    guess, truth = T.fmatrix("guess"), T.fmatrix("truth")
    products = guess * truth
    cosine = products.sum(axis=1)
    angle = T.arccos(cosine)  # culprit
    degrees = angle * 57.29578
    softened = T.sqrt(degrees**2 + 1)
    cost = softened.mean()
    f = symgraph.function([guess, truth], cost)
    first = np.array([[0.707107, 0.707107], [0.6, 0.8]], "float32")
    return [f(first, np.array([[0.707107, 0.707107], [1, 0]], "float32"))]
