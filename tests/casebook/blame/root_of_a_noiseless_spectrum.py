"""Functional beamforming takes a root of the microphones' cross-spectral matrix through its eigenvalues. The
simulated scene has two sources and no noise."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "The matrix has rank 2, so six eigenvalues are rounding errors; some are negative, and are raised to a "
    "fractional power."
)
FIX = "Count negative eigenvalues as 0."
SOURCE = "https://github.com/acoular/acoular/issues/31"
TRUTH = [9.466e-09, 1.7661, 7.3939e-06, 1.1019, 1.8711e-06]
RANGES = {"snapshots": (-10, 10), "steering": (-1, 1)}


def run():
    def functional_map(cross, steering, order=2.0):
        values, vectors = T.nlinalg.eigh(cross)
        roots = values ** (1 / order)  # culprit
        return T.dot(T.dot(steering, vectors) ** 2, roots) ** order

    rng = np.random.RandomState(0)
    snapshots, steering = T.dmatrix("snapshots"), T.dmatrix("steering")
    cross = T.dot(snapshots.T, snapshots) / snapshots.shape[0]
    image = symgraph.function([snapshots, steering], functional_map(cross, steering, 3.0))
    grid = np.cos(np.outer(np.linspace(0.3, 2.5, 5), np.arange(8))) / 2
    return [image(rng.randn(32, 2).dot(grid[[1, 3]]), grid)]
