"""A sampler spreads its chains by adding uniform jitter to a valid starting point. One scale has a
half-normal prior and no transform, and the third chain's jitter takes it below 0."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The jitter makes spread negative, so the half-normal's condition value >= 0 fails and the log-density is -inf."
FIX = "Draw the jitter again until the starting point has a finite log-density."
SOURCE = "https://github.com/pymc-devs/pymc/pull/4298"
RANGES = {"start": (0, 2), "jitter": (-1, 1), "offsets": (-3, 3), "y": (-5, 5)}


def run():
    def checked(logp, *conditions):
        return T.switch(T.all(T.stack([T.all(c) for c in conditions])), logp, -np.inf)  # culprit

    def normal(value, mean, sd):
        sd = T.as_tensor_variable(sd)
        return checked((-0.5 * ((value - mean) / sd) ** 2 - T.log(sd) - 0.9189385).sum(), sd > 0)

    def half_normal(value, sd):
        sd = T.as_tensor_variable(sd)
        return checked(-0.5 * (value / sd) ** 2 - T.log(sd) - 0.2257914, value >= 0, sd > 0)  # culprit

    start, jitter, offsets, y = T.dvector("start"), T.dvector("jitter"), T.dvector("offsets"), T.dvector("y")
    point = start + jitter
    level, spread = point[0], point[1]
    logp = (
        normal(level, 0, 5.0)
        + half_normal(spread, 1.0)
        + normal(offsets, 0, 1.0)
        + normal(y, level + spread * offsets, 0.5)
    )
    energy = symgraph.function([start, jitter, offsets, y], [-logp, T.grad(logp, start)])
    data, jitters = np.array([0.4, 1.1, -0.3]), np.array([[0.31, 0.52], [-0.64, -0.17], [0.08, -0.93]])
    return [energy(np.array([0, 0.8]), j, np.array([0.1, 0.6, -0.5]), data) for j in jitters][-1]
