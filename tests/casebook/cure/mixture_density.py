"""A Gaussian mixture scores an outlier that is so far from every component that
all the densities underflow."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([0, 0.03125, -1], "float32")


def run():
    means, y = T.fvector("means"), T.fvector("y")
    weights = np.array([0.5, 0.25, 0.25], "float32")
    gap = y.dimshuffle(0, "x") - means
    density = T.exp(-0.5 * gap**2)
    mixed = (weights * density).sum(axis=1)
    cost = -T.log(mixed).mean()
    f = symgraph.function([means, y], [cost, T.grad(cost, means)])
    return f(DATA, np.array([0.5, 40], "float32"))


def expected():
    def exact(*means):
        return (
            -sum(mp.log(mp.fdot([0.5, 0.25, 0.25], [mp.exp(-((y - m) ** 2) / 2) for m in means])) for y in (0.5, 40))
            / 2
        )

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA.ravel()]
        slopes = [float(mp.diff(exact, at, order)) for order in np.eye(len(at), dtype=int).tolist()]
        return [np.array(float(exact(*at))), np.reshape(slopes, DATA.shape)]
