"""A linear-attention layer builds its decay matrix for all pairs of positions and multiplies by a
causal mask afterwards. Above the diagonal the exponent is large and positive."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-5
RANGES = {"log_decay": (-1, 0), "values": (-1, 1)}
LENGTH = 200
DATA = np.array([-0.5, -0.03125], "float32")
VALUES = np.cos(np.arange(LENGTH)).astype("float32")


def run():
    def retention(log_decay, values):
        steps = T.arange(LENGTH).astype("float32")
        distance = steps.dimshuffle(0, "x") - steps
        causal = (distance >= 0).astype("float32")
        decay = T.exp(log_decay.dimshuffle(0, "x", "x") * distance) * causal  # fault
        return T.dot(decay, values)

    log_decay, values = T.fvector("log_decay"), T.fvector("values")
    cost = (retention(log_decay, values) ** 2).mean()
    return symgraph.function([log_decay, values], [cost, T.grad(cost, log_decay)])(DATA, VALUES)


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
    def exact(log_decays):
        total = 0
        for log_decay in log_decays:
            state = 0
            for value in precise(VALUES):
                state = mp.exp(log_decay) * state + value
                total += state**2
        return total / (2 * LENGTH)

    return value_and_slopes(exact, DATA)
