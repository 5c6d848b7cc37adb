"""A contrastive loss pads each query's hard negatives to one length, masks the padding with -inf, and
then divides all the scores by a learned temperature. The loss is finite."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "gradient"
CAUSE = "The temperature's gradient multiplies each padded score, -inf, by that score's gradient of 0."
FIX = "Divide by the temperature first, and mask afterwards."
SOURCE = "https://github.com/NVIDIA-NeMo/Automodel/pull/3850"
TRUTH = [-13.8643]
RANGES = {"query": (-4, 4), "documents": (-4, 4), "present": (0, 1), "w": (-1, 1), "temperature": (0.01, 1)}


def run():
    def embed(x, w):
        h = T.dot(x, w)
        return h / T.sqrt((h**2).sum(axis=-1, keepdims=True) + 1e-12)

    def info_nce(query, documents, present, temperature):
        scores = (query[:, None, :] * documents).sum(axis=2)
        scores = T.switch(present, scores, np.float32(-np.inf))
        logits = scores / temperature  # culprit
        return -T.nnet.logsoftmax(logits)[:, 0].mean()

    rng = np.random.RandomState(0)
    w = symgraph.shared(rng.uniform(-1, 1, (5, 3)).astype("float32"), name="w")
    temperature = symgraph.shared(np.float32(0.2), name="temperature")
    query, documents, present = T.fmatrix("query"), T.ftensor3("documents"), T.bmatrix("present")
    cost = info_nce(embed(query, w), embed(documents, w), present, temperature)
    slope, gw = T.grad(cost, [temperature, w])
    updates = [(temperature, temperature - 1e-3 * slope), (w, w - 0.01 * gw)]
    train = symgraph.function([query, documents, present], [slope, cost], updates=updates)
    return train(
        rng.randn(2, 5).astype("float32"),
        rng.randn(2, 4, 5).astype("float32"),
        np.array([[1, 1, 1, 1], [1, 1, 0, 0]], "int8"),
    )
