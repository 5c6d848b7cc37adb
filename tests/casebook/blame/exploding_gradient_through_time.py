"""A tanh recurrence rests at 0, where it is linear, so its gradient grows at every step back in time."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "gradient"
CAUSE = "The gradient grows ninefold per step on its way back through the scan."


def run():
    w = symgraph.shared(np.full((3, 3), 3, "float32"), name="w")
    xs = T.fmatrix("xs")

    def cell(x, h):
        return T.tanh(T.dot(h, w) + x)  # culprit

    states, _ = symgraph.scan(cell, sequences=xs, outputs_info=T.zeros_like(xs[0]))
    cost = ((states[-1] - 1) ** 2).sum()
    f = symgraph.function([xs], [cost, T.grad(cost, xs)])
    return f(np.zeros((60, 3), "float32"))
