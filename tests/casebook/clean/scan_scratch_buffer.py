"""A healthy scan runs just after NaN-filled arrays were freed, so any buffer that it
allocates without clearing is likely to hold NaN for a moment."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
DATA = np.linspace(-1, 1, 24).reshape(6, 4).astype("float32")


def run():
    xs = T.fmatrix("xs")
    states, _ = symgraph.scan(lambda x, h: T.tanh(0.5 * h + x), sequences=xs, outputs_info=T.zeros_like(xs[0]))
    f = symgraph.function([xs], states)
    litter = [np.full((rows, 4), np.nan, "float32") for rows in (6, 7) for _ in range(16)]
    del litter
    return [f(DATA)]


def expected():
    states = [np.zeros(4)]
    for x in DATA:
        states.append(np.tanh(0.5 * states[-1] + x))
    return [np.array(states[1:])]
