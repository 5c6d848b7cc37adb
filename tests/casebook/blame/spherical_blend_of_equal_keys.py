"""An animation blends directions between two key frames along great circles. One direction does not move."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "For equal directions the angle is 0, so both weights are sin(0) / sin(0), whose limits are 1 - t and t."
FIX = "Blend linearly where the directions are nearly parallel."
SOURCE = "https://github.com/toji/gl-matrix/pull/500"
TRUTH = [0.96155, 0.27461, 0.0, 0.0, 1.0, 0.0]
RANGES = {"start": (-1, 1), "end": (-1, 1), "t": (0, 1)}


def run():
    def slerp(a, b, t):
        angle = T.arccos(T.clip((a * b).sum(axis=1, keepdims=True), -1, 1))
        whole = T.sin(angle)
        from_a = T.sin((1 - t) * angle) / whole  # culprit
        from_b = T.sin(t * angle) / whole  # culprit
        return from_a * a + from_b * b

    start, end, t = T.fmatrix("start"), T.fmatrix("end"), T.fscalar("t")
    blend = symgraph.function([start, end, t], slerp(start, end, t))
    return [
        blend(
            np.array([[1, 0, 0], [0, 1, 0]], "float32"),
            np.array([[0.6, 0.8, 0], [0, 1, 0]], "float32"),
            np.float32(0.3),
        )
    ]
