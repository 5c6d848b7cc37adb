"""An activation overflows, but the loss floors its probability at the smallest
float32. The loss reads 87.3365 while a hand-derived update turns the weights NaN."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "exp of a pre-activation near 120 overflows; the floor hides it from the loss but not from the update."


def run():
    w1 = symgraph.shared(np.array([[4, 0.1], [2, -0.1]], "float32"), name="w1")
    w2 = symgraph.shared(np.array([[1, 0.5], [0.3, -0.2]], "float32"), name="w2")
    x, label = T.fmatrix("x"), T.ivector("label")
    tiny = np.finfo("float32").tiny
    pre = T.dot(x, w1)
    hidden = T.exp(pre)  # culprit
    logits = T.dot(hidden, w2)
    prob = T.nnet.softmax(logits)
    picked = prob[T.arange(label.shape[0]), label]
    floored = T.switch(picked > tiny, picked, tiny)
    cost = -T.log(floored).mean()
    delta = prob - np.eye(2, dtype="float32")[1]
    g = T.dot(hidden.T, delta)
    step = symgraph.function([x, label], cost, updates=[(w2, w2 - 0.01 * g)])
    value = step(np.array([[20, 20]], "float32"), np.array([1], "int32"))
    return [value, w2.get_value()]
