"""A fused update adds a multiple of one tensor over another. One numerator is near the top of float32, and
its denominator brings it back."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The numerator is multiplied by the factor first and overflows, though the quotient times the factor fits."
FIX = "Divide first, then multiply by the factor."
SOURCE = "https://github.com/tenstorrent/tt-metal/pull/54907"
TRUTH = [8.5, 18.0, -8.25]
RANGES = {"base": (-10, 10), "top": (-3e38, 3e38), "bottom": (1, 3e38), "factor": (0, 10)}


def run():
    def add_scaled_ratio(base, top, bottom, factor):
        scaled = top * factor  # culprit
        return base + scaled / bottom

    base, top, bottom, factor = T.fvector("base"), T.fvector("top"), T.fvector("bottom"), T.fscalar("factor")
    update = symgraph.function([base, top, bottom, factor], add_scaled_ratio(base, top, bottom, factor))
    return [
        update(
            np.array([1, -2, 0.5], "float32"),
            np.array([3, 2e38, -7], "float32"),
            np.array([2, 5e37, 4], "float32"),
            np.float32(5),
        )
    ]
