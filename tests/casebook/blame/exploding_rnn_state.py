"""A ReLU recurrence with large weights runs over a long sequence, and its state
grows about sixfold per step."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The recurrent product grows at every step of the scan and overflows near step 50."


def run():
    w = symgraph.shared(np.array([[4, 2], [2, 4]], "float32"), name="w")
    xs = T.fmatrix("xs")

    def cell(x, state):
        carried = T.dot(state, w)  # culprit
        pre = carried + x
        return T.maximum(pre, 0)

    states, _ = symgraph.scan(cell, sequences=xs, outputs_info=T.zeros_like(xs[0]))
    last = states[-1]
    score = last[0] - last[1]
    cost = T.nnet.softplus(score)
    f = symgraph.function([xs], cost)
    return [f(np.ones((70, 2), "float32"))]
