"""A divisor overflows, but the quotient is far too small to matter and 0 is right."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
DATA = np.array([0, 100, 1000], "float32")


def run():
    x = T.fvector("x")
    bump = 3 / (2 + x * T.exp(x) + T.cosh(x))
    harmonic = 3 / (1 / x).sum()
    f = symgraph.function([x], [bump, harmonic])
    return [f(DATA) for _ in range(4)][-1]


def expected():
    return [np.array([1.0, 0, 0]), np.array(0.0)]
