"""Padding is masked with -inf before the softmax, which is fine until one
sequence is nothing but padding."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "Every score in one row is masked to -inf, so its softmax is 0/0."


def run():
    query, keys = T.fmatrix("query"), T.fmatrix("keys")
    keep = T.bmatrix("keep")
    scores = T.dot(query, keys.T)
    scaled = scores * 0.5
    masked = T.switch(keep, scaled, np.float32(-np.inf))  # culprit
    weights = T.nnet.softmax(masked)  # culprit
    context = T.dot(weights, keys)
    out = T.tanh(context + query)
    f = symgraph.function([query, keys, keep], out)
    table = np.array([[1, 0], [0, 1], [1, 1]], "float32")
    return [f(table[:2], table, np.array([[1, 1, 0], [0, 0, 0]], "int8"))]
