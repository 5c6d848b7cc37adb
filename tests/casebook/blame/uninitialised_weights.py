"""A weight buffer is only partly filled and keeps junk, here an all-ones bit
pattern. The predicted class is stuck and looks like an ordinary integer."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "input"
CULPRIT = "w_hidden"
CAUSE = "The shared variable w_hidden already held NaN when the function was called."


def run():
    buffer = np.full((3, 4), -1, "int32").view("float32")
    buffer[:2] = [[0.1, -0.2, 0.3, 0.1], [0.2, 0.1, -0.1, 0.4]]
    w1 = symgraph.shared(buffer, name="w_hidden")
    w2 = symgraph.shared(np.linspace(-1, 1, 8).reshape(4, 2).astype("float32"), name="w_out")
    x = T.fmatrix("x")
    hidden = T.tanh(T.dot(x, w1))
    logits = T.dot(hidden, w2)
    prob = T.nnet.softmax(logits)
    choice = T.argmax(prob, axis=1)
    f = symgraph.function([x], [choice])
    return f(np.array([[1, 2, 3], [0, 1, 1]], "float32"))
