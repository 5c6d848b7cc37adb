"""Training goes well until a batch with one corrupt image arrives."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "input"
CULPRIT = "pixels"
CAUSE = "The argument pixels holds a NaN on the fourth call."


def run():
    w = symgraph.shared(np.linspace(-1, 1, 6).reshape(3, 2).astype("float32"), name="w")
    x, label = T.fmatrix("pixels"), T.ivector("label")
    centred = x - 0.5
    logits = T.dot(centred, w)
    prob = T.nnet.softmax(logits)
    cost = T.nnet.categorical_crossentropy(prob, label).mean()
    step = symgraph.function([x, label], cost, updates=[(w, w - 0.1 * T.grad(cost, w))])
    batches = np.random.RandomState(0).rand(5, 2, 3).astype("float32")
    batches[3, 1, 2] = np.nan
    costs = [step(batch, np.array([0, 1], "int32")) for batch in batches]
    return [np.array(costs), w.get_value()]
