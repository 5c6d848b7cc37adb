"""A variance is typed as the mean square minus the squared mean, on values with a
large offset and a small spread."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([10000.25, 10000.5, 9999.75, 10001.5], "float32")


def run():
    x = T.fvector("x")
    variance = (x**2).mean() - x.mean() ** 2
    spread = T.sqrt(variance)
    return symgraph.function([x], [spread, T.grad(spread, x)])(DATA)


def expected():
    x = DATA.astype("float64")
    return [np.array(x.std()), (x - x.mean()) / (4 * x.std())]
