"""An analysis counts the events that pass each of its cuts in a float32 histogram, one event at a time.
It resumes a long run, in which the first bin is close to 2 ** 24."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "Once the first bin holds 16777216, adding 1 rounds away, so it stops while the other bins go on."
FIX = "Keep the counters in float64, or in 64-bit integers."
SOURCE = "https://github.com/AliceO2Group/O2Physics/pull/2270"
RANGES = {"vertex": (-50, 50), "tracks": (0, 100), "counts": (0, 1e10)}


def run():
    def cuts(vertex, tracks):
        central = abs(vertex) < 10
        return T.stack([T.ones_like(central), central, central & (tracks >= 20)])

    counts = symgraph.shared(np.array([16777100, 11450000, 6870000], "float32"), name="counts")
    vertex, tracks = T.fscalar("vertex"), T.iscalar("tracks")
    filled = counts + cuts(vertex, tracks)  # culprit
    fill = symgraph.function([vertex, tracks], [], updates=[(counts, filled)])
    rng = np.random.RandomState(0)
    for _ in range(2000):
        fill(np.float32(10 * rng.randn()), np.int32(rng.randint(50)))
    return [counts.get_value()]
