"""An agent normalises its observations with running statistics that start at a mean of 0. Three sensors read
about 1800 and hardly vary."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "The first update multiplies distances from the old mean, 1800, by rounding errors in the new one, so the sum "
    "of squares goes negative under the root."
)
FIX = "Start the running mean at the mean of the first trajectory."
SOURCE = "https://github.com/Unity-Technologies/ml-agents/pull/4299"
TRUTH = [-0.31767, 0.0070693, -1.2694, 0.99314, -1.6023, -0.44833, 0.28053, -0.66032]
RANGES = {"seen": (-2000, 2000)}


def run():
    mean = symgraph.shared(np.zeros(4, "float32"), name="mean")
    squares = symgraph.shared(np.ones(4, "float32"), name="squares")
    count = symgraph.shared(np.float32(0), name="count")

    def absorb(batch):
        total, before = count + batch.shape[0].astype("float32"), batch - mean
        moved = mean + before.sum(axis=0) / total
        grown = squares + (before * (batch - moved)).sum(axis=0)  # culprit
        return [(mean, moved), (squares, grown), (count, total)]

    def normalise(batch):
        return T.clip((batch - mean) / T.sqrt(squares / (count + 1)), -5, 5)  # culprit

    seen = T.fmatrix("seen")
    observe, inputs = symgraph.function([seen], [], updates=absorb(seen)), symgraph.function([seen], normalise(seen))
    trajectory = (np.random.RandomState(2).randn(200, 4) * [1, 0.05, 0.05, 0.05] + [0, 1800, 1750, 1830]).astype(
        "float32"
    )
    observe(trajectory)
    return [inputs(trajectory[:2])]
