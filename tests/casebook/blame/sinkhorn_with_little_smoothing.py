"""Two point clouds are matched by Sinkhorn's scaling with a small regulariser. One point is some way from
every point of the other cloud."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "A whole row of exp(-cost / reg) underflows to 0 in float32, so its scaling divides by 0."
FIX = "Iterate on the logarithms of the scalings, with logsumexp."
SOURCE = "https://github.com/PythonOT/POT/pull/336"
TRUTH = [0.74509]
RANGES = {"source": (-3, 3), "target": (-3, 3)}


def run():
    def transport_plan(cost, reg, steps=30):
        kernel = T.exp(-cost / reg)  # culprit

        def step(u, v):
            u = 0.25 / T.dot(kernel, v)  # culprit
            return u, 0.25 / T.dot(u, kernel)  # culprit

        (us, vs), _ = symgraph.scan(step, outputs_info=[T.ones_like(cost[:, 0]), T.ones_like(cost[0])], n_steps=steps)
        return us[-1].dimshuffle(0, "x") * kernel * vs[-1]

    source, target = T.fmatrix("source"), T.fmatrix("target")
    cost = ((source.dimshuffle(0, "x", 1) - target) ** 2).sum(axis=2)
    distance = symgraph.function([source, target], (transport_plan(cost, 0.02) * cost).sum())
    a = np.array([[0, 0], [0.5, 0.1], [0.2, 0.7], [2.2, 2]], "float32")
    return [distance(a, np.array([[0.1, 0], [0.6, 0.3], [0.1, 0.8], [0.9, 0.9]], "float32"))]
