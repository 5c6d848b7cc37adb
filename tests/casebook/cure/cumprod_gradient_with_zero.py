"""A memory allocator multiplies usages cumulatively, and one usage is exactly 0.
The product is a polynomial, so its gradient is finite."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([0.5, 0, 0.75, 0.25], "float32")


def run():
    usage = T.fvector("usage")
    running = T.cumprod(usage)
    cost = ((1 - usage) * running).sum()
    return symgraph.function([usage], [cost, T.grad(cost, usage)])(DATA)


def expected():
    def exact(*u):
        return sum((1 - u[i]) * mp.fprod(u[: i + 1]) for i in range(4))

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA.ravel()]
        slopes = [float(mp.diff(exact, at, order)) for order in np.eye(len(at), dtype=int).tolist()]
        return [np.array(float(exact(*at))), np.reshape(slopes, DATA.shape)]
