"""An attention mask is applied as (1 - keep) * -inf, which is 0 * -inf wherever a position is kept."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The kept positions multiply 0 by the written -inf."


def run():
    scores, keep = T.fmatrix("scores"), T.fmatrix("keep")
    bias = (1 - keep) * -np.inf  # culprit
    weights = T.nnet.softmax(scores + bias)
    f = symgraph.function([scores, keep], weights)
    return [f(np.ones((2, 2), "float32"), np.tri(2, dtype="float32"))]
