"""A lazy branch computes batch statistics in training, and the last batch has one example."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The batch has one row, so Bessel's correction divides by n - 1 = 0."


def run():
    from symgraph.control import ifelse

    x, training = T.fmatrix("x"), T.iscalar("training")
    n = T.cast(x.shape[0], "float32")
    variance = ((x - x.mean(axis=0)) ** 2).sum(axis=0) / (n - 1)  # culprit
    out = ifelse(training, x / T.sqrt(variance + 1e-5), x * 2)
    f = symgraph.function([x, training], out)
    row = np.array([[1, 2]], "float32")
    return [f(row, 0), f(row, 1)]
