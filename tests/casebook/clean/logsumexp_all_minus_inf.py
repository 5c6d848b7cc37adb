"""One row has no possible outcome, so its log(sum(exp)) is -inf and is then floored.
Shifting by the row maximum without care turns that into NaN."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
DATA = np.array([[-np.inf, -np.inf], [-1, -np.inf], [0, 0]], "float32")


def run():
    logp = T.fmatrix("logp")
    total = T.log(T.exp(logp).sum(axis=1))
    floored = T.maximum(total, -50)
    return [symgraph.function([logp], floored)(DATA)]


def expected():
    return [np.array([-50, -1, np.log(2)])]
