"""A Gaussian-process prior is sampled on a fine grid through the Cholesky factor of a smooth
kernel. The matrix is positive definite in exact arithmetic."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "The kernel matrix is singular to working precision: its smallest eigenvalues are rounding errors, some negative."
)
FIX = "Add a small multiple of the identity."
SAYS = r"eigenvalue[\s\S]*(jitter|identity|diagonal)"
RANGES = {"x": (0, 13), "noise": (-5, 5), "length": (0.1, 10)}


def run():
    def smooth_kernel(a, b, length, variance=3.0):
        return variance * T.exp(-0.5 * ((a.dimshuffle(0, "x") - b) / length) ** 2)

    x, noise, length = T.dvector("x"), T.dvector("noise"), T.dscalar("length")
    covariance = smooth_kernel(x, x, length)
    factor = T.slinalg.cholesky(covariance)  # culprit
    f = symgraph.function([x, noise, length], T.dot(factor, noise))
    return [f(np.linspace(0, 12.5, 100), np.random.RandomState(0).randn(100), 1.5)]
