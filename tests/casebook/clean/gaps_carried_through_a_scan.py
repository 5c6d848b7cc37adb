"""A filter compares each reading with its state, and keeps the state where the reading is missing."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
DATA = np.array([1, np.nan, 3, np.nan, 2], "float32")


def run():
    readings = T.fvector("readings")

    def step(reading, level):
        moved = T.switch(reading > level, level + 1, level - 1)
        return T.switch(T.eq(reading, reading), moved, level)

    levels, _ = symgraph.scan(step, sequences=readings, outputs_info=T.constant(np.float32(0)))
    f = symgraph.function([readings], levels)
    return [[f(DATA) for _ in range(4)][-1]]


def expected():
    return [np.array([1.0, 1, 2, 2, 1])]
