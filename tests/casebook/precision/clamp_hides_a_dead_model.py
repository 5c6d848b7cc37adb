"""The loss clips probabilities before their logarithm. The scores have blown up, so every example
sits on the clip: the loss is steady, the gradient is 0, and nothing is ever NaN."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "Every probability underflows and is replaced by the floor, so the loss is 87.3 where it should be 400."
FIX = "Take the logarithm of the softmax with no clip, and find out why the scores are so large."


def run():
    w = symgraph.shared(np.array([[200, -200], [-200, 200]], "float32"), name="w")
    x, y = T.fmatrix("x"), T.ivector("y")
    chosen = T.nnet.softmax(T.dot(x, w))[T.arange(y.shape[0]), y]
    loss = -T.log(T.maximum(chosen, np.finfo("float32").tiny)).mean()  # culprit
    train = symgraph.function([x, y], loss, updates=[(w, w - 0.1 * T.grad(loss, w))])
    return [train(np.eye(2, dtype="float32"), np.array([1, 0], "int32")) for _ in range(300)]
