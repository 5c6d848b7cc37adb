"""An Adam variant multiplies by the reciprocal root of its second moment, and adds its epsilon to that
reciprocal. Some rows of the embedding are not looked up by the first batch."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "Unused rows have a second moment of 0, whose reciprocal root is inf before the epsilon is added; the step is 0"
    " * inf."
)
FIX = "Add the epsilon before taking the reciprocal."
SOURCE = "https://github.com/kozistr/pytorch_optimizer/issues/480"
TRUTH = [0.8812]
RANGES = {"words": (0, 5), "score": (-3, 3), "table": (-1, 1), "head": (-1, 1)}


def run():
    def adam(cost, params, rate=1e-3, b1=0.9, b2=0.999, eps=1e-8):
        t = symgraph.shared(np.float32(1), name="t")
        updates = [(t, t + 1)]
        for p, g in zip(params, T.grad(cost, params), strict=True):
            m, v = (symgraph.shared(np.zeros_like(p.get_value()), name=f"{p.name}_{s}") for s in "mv")
            new_m, new_v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
            scale = (1 / T.sqrt(new_v) + eps) * T.sqrt(1 - b2**t)  # culprit
            updates += [(m, new_m), (v, new_v), (p, p - rate / (1 - b1**t) * new_m * scale)]
        return updates

    rng = np.random.RandomState(0)
    table = symgraph.shared(rng.uniform(-1, 1, (6, 3)).astype("float32"), name="table")
    head = symgraph.shared(rng.uniform(-1, 1, 3).astype("float32"), name="head")
    words, score = T.imatrix("words"), T.fvector("score")
    cost = ((T.dot(T.tanh(table[words].mean(axis=1)), head) - score) ** 2).mean()
    train = symgraph.function([words, score], cost, updates=adam(cost, [table, head]))
    return [train(np.array([[0, 2], [2, 5]], "int32"), np.array([1, -1], "float32")), table.get_value()]
