"""A multinomial density replaces the last probability by 1 minus the others, and returns NaN for invalid
parameters. The last category is all but impossible."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "Rounding takes the other probabilities' sum just over 1, so the remainder is negative and the condition p >= 0"
    " fails."
)
FIX = "Rescale the probabilities so that their sum does not pass 1."
SOURCE = "https://github.com/scipy/scipy/issues/11860"
TRUTH = [-2.2788]
RANGES = {"counts": (0, 20), "p": (0, 1)}


def run():
    def completed(p):
        return T.set_subtensor(p[-1], 1 - p[:-1].sum())  # culprit

    def multinomial(counts, p):
        p = completed(p)
        valid = T.all(p >= 0) & T.all(p <= 1)  # culprit
        ways = T.gammaln(counts.sum() + 1) - T.gammaln(counts + 1).sum()
        logp = ways + T.switch(T.eq(counts, 0), 0, counts * T.log(p)).sum()
        return T.switch(valid, logp, np.nan)  # culprit

    counts, p = T.dvector("counts"), T.dvector("p")
    density = symgraph.function([counts, p], multinomial(counts, p))
    return [density(np.array([3.0, 6, 1, 0]), np.array([0.33, 0.56, 0.11, 1e-27]))]
