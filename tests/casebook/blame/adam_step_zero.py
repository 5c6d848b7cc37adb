"""Adam's step counter starts at 0 and is used before it is advanced."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "At t = 0 the bias correction 1 - beta**t is 0, and the moments are divided by it."


def run():
    w = symgraph.shared(np.array([0.5, -0.3], "float32"), name="w")
    m = symgraph.shared(np.zeros(2, "float32"), name="m")
    v = symgraph.shared(np.zeros(2, "float32"), name="v")
    t = symgraph.shared(np.float32(0), name="t")
    x = T.fmatrix("x")
    cost = ((T.dot(x, w) - 1) ** 2).mean()
    g = T.grad(cost, w)
    new_m = 0.9 * m + 0.1 * g
    new_v = 0.999 * v + 0.001 * g**2
    m_hat = new_m / (1 - 0.9**t)  # culprit
    v_hat = new_v / (1 - 0.999**t)  # culprit
    move = m_hat / (T.sqrt(v_hat) + 1e-8)
    updates = [(w, w - 0.001 * move), (m, new_m), (v, new_v), (t, t + 1)]
    step = symgraph.function([x], cost, updates=updates)
    return [step(np.array([[1, 2], [3, 1]], "float32")), w.get_value()]
