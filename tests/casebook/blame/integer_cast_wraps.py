"""Large counts are narrowed to int32 on the way in. One wraps to a negative number
without complaint and later reaches a log."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The log gets a negative count, because 3e9 wrapped around in the cast to int32."


def run():
    level = symgraph.shared(np.float32(20), name="level")
    counts = T.lvector("counts")
    narrow = T.cast(counts, "int32")
    amount = T.cast(narrow, "float32")
    log_amount = T.log(amount)  # culprit
    error = log_amount - level
    cost = (error**2).mean()
    f = symgraph.function([counts], cost)
    return [f(np.array([5000, 3000000000, 70000], "int64"))]
