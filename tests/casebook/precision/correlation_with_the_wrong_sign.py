"""Matthews' correlation is computed from an int32 confusion matrix. The denominator is taken in floating
point and the numerator is not. A good classifier on a large test set scores below 0."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "The product of the true positives and true negatives passes 2 ** 31 and wraps, which turns the numerator negative."
)
FIX = "Multiply the counts in int64."
SOURCE = "https://github.com/haifengl/smile/pull/879"
TRUTH = [0.845]
RANGES = {"confusion": (0, 1000000)}


def run():
    def matthews(confusion):
        (tn, fp), (fn, tp) = ((confusion[i, 0], confusion[i, 1]) for i in range(2))
        agreement = tp * tn - fp * fn  # culprit
        margins = T.stack([tp + fp, tp + fn, tn + fp, tn + fn]).astype("float64")
        return agreement / T.sqrt(margins).prod()

    confusion = T.imatrix("confusion")
    score = symgraph.function([confusion], matthews(confusion))
    return [score(np.array([[61200, 3900], [4700, 43800]], "int32"))]
