"""A graph convolution normalises by the inverse root of each node's weighted degree, and clears the
infinities of isolated nodes. The edge weights are correlations, some negative."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "One node's weights sum to a negative degree, whose power -0.5 is NaN. The isolated node's inf is handled, and "
    "harmless."
)
FIX = "Give the layer non-negative edge weights: their absolute values."
SOURCE = "https://github.com/pyg-team/pytorch_geometric/issues/795"
TRUTH = [0.802]
RANGES = {"features": (-4, 4), "source": (0, 4), "target": (0, 4), "strength": (-1, 1), "label": (0, 1), "w": (-1, 1)}


def run():
    def normalise(source, target, strength, nodes):
        degree = T.inc_subtensor(T.zeros((nodes,), dtype="float32")[target], strength)
        inverse_root = degree**-0.5  # culprit
        inverse_root = T.switch(T.isinf(inverse_root), 0, inverse_root)
        return inverse_root[source] * strength * inverse_root[target]

    def convolve(h, source, target, strength):
        messages = normalise(source, target, strength, h.shape[0])[:, None] * h[source]
        return T.inc_subtensor(h[target], messages)

    rng = np.random.RandomState(0)
    w = symgraph.shared(rng.uniform(-1, 1, (3, 2)).astype("float32"), name="w")
    features, strength = T.fmatrix("features"), T.fvector("strength")
    source, target, label = T.ivector("source"), T.ivector("target"), T.ivector("label")
    cost = T.nnet.categorical_crossentropy(
        T.nnet.softmax(convolve(T.dot(features, w), source, target, strength)), label
    ).mean()
    train = symgraph.function(
        [features, source, target, strength, label], cost, updates=[(w, w - 0.1 * T.grad(cost, w))]
    )
    a, b, correlation = [0, 1, 2, 0], [1, 2, 3, 2], [0.8, 0.4, -0.7, 0.5]
    graph = np.array(a + b, "int32"), np.array(b + a, "int32"), np.array(correlation * 2, "float32")
    return [train(rng.randn(5, 3).astype("float32"), *graph, np.array([0, 0, 1, 1, 0], "int32")), w.get_value()]
