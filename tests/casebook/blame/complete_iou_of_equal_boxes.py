"""The complete-IoU loss guards its trade-off factor with an epsilon that is added to 1 first.
One prediction equals its target."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "1 + 1e-9 is 1 in float32, so for equal boxes the trade-off factor is 0 / 0."
FIX = "Add the epsilon last."
TRUTH = [0.2625]
RANGES = {"guess": (0, 640), "truth": (0, 640)}


def run():
    def complete_iou(a, b, eps=1e-9):
        (wa, ha), (wb, hb) = ((box[:, 2] - box[:, 0], box[:, 3] - box[:, 1] + eps) for box in (a, b))
        overlap = T.maximum(T.minimum(a[:, 2:], b[:, 2:]) - T.maximum(a[:, :2], b[:, :2]), 0)
        common = overlap[:, 0] * overlap[:, 1]
        iou = common / (wa * ha + wb * hb - common + eps)
        hull = ((T.maximum(a[:, 2:], b[:, 2:]) - T.minimum(a[:, :2], b[:, :2])) ** 2).sum(axis=1) + eps
        apart = ((a[:, :2] + a[:, 2:] - b[:, :2] - b[:, 2:]) ** 2).sum(axis=1) / 4
        v = 0.4052847 * (T.arctan(wb / hb) - T.arctan(wa / ha)) ** 2
        alpha = v / ((1 + eps) - iou + v)  # culprit
        return iou - apart / hull - symgraph.gradient.zero_grad(alpha) * v

    guess, truth = T.fmatrix("guess"), T.fmatrix("truth")
    cost = (1 - complete_iou(guess, truth)).mean()
    f = symgraph.function([guess, truth], [cost, T.grad(cost, guess)])
    return f(np.array([[1, 1, 5, 6], [2, 3, 9, 7]], "float32"), np.array([[2, 1, 6, 5], [2, 3, 9, 7]], "float32"))
