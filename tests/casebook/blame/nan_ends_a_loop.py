"""An iteration stops when its residual is no longer large, and a NaN residual counts as that."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The sqrt of a negative start is NaN, which decides the loop's stop and so the count of steps."


def run():
    start = T.fscalar("start")

    def refine(count, value):
        root = T.sqrt(value)  # culprit
        return (count + 1, root), symgraph.until(~(abs(root - 1) > 1e-3))

    (counts, _), _ = symgraph.scan(refine, outputs_info=[T.constant(0, dtype="int64"), start], n_steps=50)
    f = symgraph.function([start], counts[-1])
    return [f(np.float32(9)), f(np.float32(-9))]
