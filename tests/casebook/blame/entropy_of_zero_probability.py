"""An entropy bonus is computed on a normalised histogram that has an empty bin."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "One probability is exactly 0, so its log is -inf and 0 * -inf follows."


def run():
    counts = T.fvector("counts")
    reward = T.fvector("reward")
    total = counts.sum()
    prob = counts / total
    gain = (prob * reward).sum()
    log_prob = T.log(prob)  # culprit
    terms = prob * log_prob
    cost = -gain + 0.01 * terms.sum()
    g = T.grad(cost, counts)
    f = symgraph.function([counts, reward], [cost, g])
    return f(np.array([3, 0, 5], "float32"), np.array([1, 2, -1], "float32"))
