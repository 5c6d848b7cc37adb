"""A denoiser solves its normal equations with a fixed number of conjugate-gradient steps. The operator has
only two distinct eigenvalues, so the solver is done early."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The residual becomes exactly 0, so the next search direction is 0 and the step length is 0 / 0."
FIX = "Stop, and return the current solution, once the direction's curvature is 0."
SOURCE = "https://github.com/odlgroup/odl/issues/40"
TRUTH = [2.0, -1.04, 0.0, 3.28, 0.0, -0.48]
RANGES = {"signal": (-10, 10), "seen": (0, 1)}


def run():
    def conjugate_gradients(operator, b, steps):
        def step(x, residual, direction):
            image, size = operator(direction), T.dot(residual, residual)
            length = size / T.dot(direction, image)  # culprit
            residual = residual - length * image
            return x + length * direction, residual, residual + T.dot(residual, residual) / size * direction

        (xs, _, _), _ = symgraph.scan(step, outputs_info=[T.zeros_like(b), b, b], n_steps=steps)
        return xs[-1]

    signal, seen = T.fvector("signal"), T.fvector("seen")
    restore = symgraph.function([signal, seen], conjugate_gradients(lambda v: seen * v + 0.25 * v, seen * signal, 20))
    return [restore(np.array([2.5, -1.3, 0.7, 4.1, 3.3, -0.6], "float32"), np.array([1, 1, 0, 1, 0, 1], "float32"))]
