"""A skeleton is posed from one rotation vector per joint. One joint is at rest."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "The axis is the rotation vector over its length, which is 0 / 0 for the joint at rest, though the rotation is "
    "simply the identity."
)
FIX = "Return the identity for an angle of 0."
SOURCE = "https://github.com/isl-org/Open3D/issues/4497"
TRUTH = [-0.49799, 0.83532, 0.23292, 0.0020085, 1.0853, 0.23292, 0.27257, 1.0853]
RANGES = {"pose": (-3.2, 3.2), "bones": (-2, 2)}


def run():
    def cross(a, b):
        return a[:, [1, 2, 0]] * b[:, [2, 0, 1]] - a[:, [2, 0, 1]] * b[:, [1, 2, 0]]

    def rotate(vectors, points):
        angle = T.sqrt((vectors**2).sum(axis=1, keepdims=True))
        axis = vectors / angle  # culprit
        along = axis * (axis * points).sum(axis=1, keepdims=True)
        return along + T.cos(angle) * (points - along) + T.sin(angle) * cross(axis, points)

    pose, bones = T.fmatrix("pose"), T.fmatrix("bones")
    joints = symgraph.function([pose, bones], T.cumsum(rotate(pose, bones), axis=0))
    return [
        joints(
            np.array([[0.3, -0.2, 0.5], [0, 0, 0], [0, 1.1, 0]], "float32"),
            np.array([[0, 1, 0], [0.5, 0.25, 0], [0.4, 0, 0.1]], "float32"),
        )
    ]
