"""A normal distribution is truncated on one side by giving it an upper bound of inf. Its variance comes
from the textbook formula, which multiplies each standardised bound by the density there."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "The density at the infinite bound is 0, and the formula multiplies it by that bound. The bound itself is "
    "legitimate."
)
FIX = "Take that product as 0 where the bound is infinite."
SOURCE = "https://github.com/toshas/torch_truncnorm/issues/4"
TRUTH = [1.1143, 0.2853, 0.4805]
RANGES = {"mean": (-3, 3), "scale": (0.1, 5)}


def run():
    def density(z):
        return 0.3989423 * T.exp(-0.5 * z**2)

    def cumulative(z):
        return 0.5 * (1 + T.erf(0.7071068 * z))

    def truncated_variance(mean, scale, lower, upper):
        a, b = (lower - mean) / scale, (upper - mean) / scale
        mass = cumulative(b) - cumulative(a)
        shift = (density(a) - density(b)) / mass
        edges = (a * density(a) - b * density(b)) / mass  # culprit
        return scale**2 * (1 + edges - shift**2)

    mean, scale = T.fvector("mean"), T.fvector("scale")
    f = symgraph.function([mean, scale], truncated_variance(mean, scale, 0.0, np.inf))
    return [f(np.array([0.8, -0.4, 2], "float32"), np.array([1.5, 1, 0.7], "float32"))]
