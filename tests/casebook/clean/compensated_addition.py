"""A compensated sum recovers the part of a small step that rounding dropped. On paper
that part is 0, so algebraic cancellation destroys it."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 0
TOTAL = np.array([1e8, 1, 4096], "float32")
STEP = np.array([1, 1e-9, 1e-4], "float32")


def run():
    total, step = T.fvector("total"), T.fvector("step")
    new_total = total + step
    taken = new_total - total
    dropped = step - taken
    return symgraph.function([total, step], [new_total, dropped])(TOTAL, STEP)


def expected():
    return [TOTAL.astype("float64"), STEP.astype("float64")]
