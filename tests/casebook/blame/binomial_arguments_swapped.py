"""A sampler reports a log-density of -inf at its starting point. Each distribution returns -inf
where any of its conditions fails, and the binomial was given its two parameters in the wrong order."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The binomial's conditions fail: p is 20 and n is 0.5, because the caller swapped them."
FIX = "Swap the arguments."
TRUTH = [-18.7095]
SAYS = r"(is|=) 20\b"
RANGES = {"free": (-10, 10), "heads": (0, 20)}


def run():
    def bound(logp, *conditions):
        allowed = conditions[0]
        for condition in conditions[1:]:
            allowed = allowed & condition
        return T.switch(allowed, logp, -np.inf)  # culprit

    def beta(value, a, b):
        return bound((a - 1) * T.log(value) + (b - 1) * T.log1p(-value), value >= 0, value <= 1)

    def binomial(value, n, p):
        n, p = T.as_tensor_variable(n), T.as_tensor_variable(p)
        ways = T.gammaln(n + 1) - T.gammaln(value + 1) - T.gammaln(n - value + 1)
        return bound(ways + value * T.log(p) + (n - value) * T.log1p(-p), value >= 0, value <= n, p >= 0, p <= 1)

    free, heads = T.dvector("free"), T.dvector("heads")
    chance = T.nnet.sigmoid(free)
    logp = beta(chance, 2, 3).sum() + binomial(heads, chance, 20.0).sum()
    return [symgraph.function([free, heads], logp)(np.zeros(3), np.array([8.0, 2.0, 10.0]))]
