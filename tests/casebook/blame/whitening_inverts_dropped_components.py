"""ZCA whitening keeps the leading components by setting the other eigenvalues to 0 when the statistics are
gathered. The transform inverts their roots later."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "The dropped eigenvalue is masked to 0 before it is inverted, so its scale is inf, and meets a zeroed eigenvector."
)
FIX = "Apply the mask after inverting the eigenvalues."
SOURCE = "https://github.com/rctn/sparsecoding/pull/79"
TRUTH = [1.1272, 0.7709, 0.3356]
RANGES = {"data": (-6, 6)}


def run():
    def statistics(data, components):
        mean = data.mean(axis=0)
        values, vectors = T.nlinalg.eigh(T.dot((data - mean).T, data - mean) / (data.shape[0] - 1).astype("float32"))
        keep = T.arange(values.shape[0]) >= values.shape[0] - components
        return mean, values * keep, vectors * keep  # culprit

    def whiten(data, mean, values, vectors, epsilon=0.0):
        scale = 1 / T.sqrt(values + epsilon)  # culprit
        return T.dot(data - mean, T.dot(vectors * scale, vectors.T))

    data = T.fmatrix("data")
    f = symgraph.function([data], whiten(data, *statistics(data, components=2)))
    mixing = np.array([[1.2, 0.5, 0.1], [0.3, 0.9, 0.4], [0.0, 0.2, 0.6]])
    return [f(np.random.RandomState(0).randn(50, 3).dot(mixing).astype("float32"))]
