"""The Fowlkes-Mallows score compares two clusterings by counting pairs of points. The counts are int32,
and there are several hundred points."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The product of the two pair counts passes 2 ** 31 and wraps to a negative number, whose root is taken."
FIX = "Count in int64, and divide by each count separately and not by the root of their product."
SOURCE = "https://github.com/scikit-learn/scikit-learn/pull/10844"
TRUTH = [0.7768]
RANGES = {"table": (0, 1000)}


def run():
    def pairs(sizes):
        return (sizes * (sizes - 1)).sum(dtype="int32")

    def fowlkes_mallows(table):
        in_both = pairs(table)
        in_true, in_found = pairs(table.sum(axis=1, dtype="int32")), pairs(table.sum(axis=0, dtype="int32"))
        return T.switch(T.eq(in_both, 0), 0, in_both / T.sqrt(in_true * in_found))  # culprit

    table = T.imatrix("table")
    score = symgraph.function([table], fowlkes_mallows(table))
    score(np.array([[30, 2, 1], [4, 25, 3], [0, 5, 28]], "int32"))
    return [score(np.array([[130, 9, 4], [12, 118, 10], [3, 14, 121]], "int32"))]
