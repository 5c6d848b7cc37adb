"""Adadelta is written without its epsilon. One feature is always zero, so the
accumulators of its weight never leave zero."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "Both accumulators are 0 for a weight whose gradient is 0, and their ratio has no epsilon."


def run():
    w = symgraph.shared(np.array([0.5, -0.3, 0.2], "float32"), name="w")
    grad_acc = symgraph.shared(np.zeros(3, "float32"), name="grad_acc")
    move_acc = symgraph.shared(np.zeros(3, "float32"), name="move_acc")
    x, y = T.fmatrix("x"), T.fvector("y")
    error = T.dot(x, w) - y
    cost = (error**2).mean()
    g = T.grad(cost, w)
    new_grad_acc = 0.95 * grad_acc + 0.05 * g**2
    ratio = move_acc / new_grad_acc  # culprit
    move = T.sqrt(ratio) * g
    new_move_acc = 0.95 * move_acc + 0.05 * move**2
    updates = [(w, w - move), (grad_acc, new_grad_acc), (move_acc, new_move_acc)]
    step = symgraph.function([x, y], cost, updates=updates)
    value = step(np.array([[1, 0, 2], [3, 0, 1]], "float32"), np.array([2, -1], "float32"))
    return [value, w.get_value()]
