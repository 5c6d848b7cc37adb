"""Attention uses a deliberate and harmless -inf mask. The real fault comes later:
no position of the batch is scored, so the masked average is 0/0."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The loss mask sums to 0, so the average is 0/0; the -inf attention mask is harmless."


def run():
    x, scored = T.fmatrix("x"), T.fvector("scored")
    causal = np.tri(3, dtype="int8")
    scores = T.dot(x, x.T)
    masked = T.switch(causal, scores, np.float32(-np.inf))
    context = T.dot(T.nnet.softmax(masked), x)
    losses = ((context - x) ** 2).sum(axis=1)
    total = (losses * scored).sum()
    cost = total / scored.sum()  # culprit
    f = symgraph.function([x, scored], cost)
    return [f(np.array([[1, 0], [0, 1], [1, 1]], "float32"), np.zeros(3, "float32"))]
