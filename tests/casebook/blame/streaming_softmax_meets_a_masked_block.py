"""A sampler keeps the best few logits, sets the rest to -inf, and normalises them block by block with a
running maximum. The first block has no survivor."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "The running maximum is still -inf after the first block, so shifting by it is -inf - -inf, although the row "
    "has finite logits later."
)
FIX = "Leave the sum alone while the maximum is -inf."
SOURCE = "https://github.com/flashinfer-ai/flashinfer/pull/1178"
TRUTH = [0.0, 0.0, 0.0, 0.0, 0.31274, 0.0, 0.51562, 0.0]
RANGES = {"logits": (-20, 20)}


def run():
    def keep_best(logits, k):
        return T.switch(logits >= T.sort(logits)[-k], logits, -np.inf)

    def streaming_softmax(x, width):
        def step(block, peak, total):
            higher = T.maximum(peak, block.max())
            carried = total * T.exp(peak - higher)  # culprit
            return higher, carried + T.exp(block - higher).sum()  # culprit

        first = [T.constant(np.float32(-np.inf)), T.constant(np.float32(0))]
        (peaks, totals), _ = symgraph.scan(step, sequences=x.reshape((-1, width)), outputs_info=first)
        return T.exp(x - peaks[-1]) / totals[-1]

    logits = T.fvector("logits")
    chances = symgraph.function([logits], streaming_softmax(keep_best(logits, 3), 4))
    return [chances(np.array([-1, 0.2, -3, 0.5, 2.5, 0.1, 3, -2, 0.3, 1.9, -1, 0], "float32"))]
