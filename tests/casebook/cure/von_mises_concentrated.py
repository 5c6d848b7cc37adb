"""A von Mises likelihood takes the log of a Bessel function, which overflows for a concentration
that ordinary data reach."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-4
RANGES = {"angles": (-3.2, 3.2), "theta": (0, 500)}
DATA = np.array([0.25, 150], "float32")
ANGLES = np.array([0.125, 0.375, 0.5], "float32")


def run():
    def log_prob(angle, centre, kappa):
        return kappa * T.cos(angle - centre) - T.log(2 * np.float32(np.pi) * T.i0(kappa))  # fault

    angles, theta = T.fvector("angles"), T.fvector("theta")
    total = log_prob(angles, theta[0], theta[1]).sum()
    return symgraph.function([angles, theta], [total, T.grad(total, theta)])(ANGLES, DATA)


def precise(data):
    return np.vectorize(mp.mpf, otypes=[object])(np.asarray(data, "float64"))


def value_and_slopes(exact, data):
    with mp.workdps(80):
        at, h, slopes = precise(data), mp.mpf(10) ** -25, np.zeros(np.shape(data))
        for index in np.ndindex(at.shape):
            step = np.zeros(at.shape, object)
            step[index] = h
            slopes[index] = (exact(at + step) - exact(at - step)) / (2 * h)
        return [np.array(float(exact(at))), slopes]


def expected():
    return value_and_slopes(
        lambda t: sum(t[1] * mp.cos(a - t[0]) - mp.log(2 * mp.pi * mp.besseli(0, t[1])) for a in ANGLES.tolist()), DATA
    )
