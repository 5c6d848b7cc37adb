"""A negative binomial's dispersion parameter grows as the counts look more like a Poisson's. Its
log-gammas cancel, and the log-probability is finite and wrong."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-4
RANGES = {"counts": (0, 1000), "mean": (0.01, 1000), "phi": (0.01, 1e9)}
COUNTS = np.array([39, 60, 55], "float32")


def run():
    def log_prob(y, mean, phi):
        ways = T.gammaln(y + phi) - T.gammaln(phi) - T.gammaln(y + 1)  # fault
        return ways + phi * T.log(phi / (phi + mean)) + y * T.log(mean / (phi + mean))

    counts, mean, phi = T.fvector("counts"), T.fscalar("mean"), T.fscalar("phi")
    return [
        symgraph.function([counts, mean, phi], log_prob(counts, mean, phi))(COUNTS, np.float32(54), np.float32(1e7))
    ]


def expected():
    with mp.workdps(50):
        phi, mean = mp.mpf(10) ** 7, mp.mpf(54)
        return [
            np.array(
                [
                    mp.log(mp.binomial(y + phi - 1, y) * (phi / (phi + mean)) ** phi * (mean / (phi + mean)) ** y)
                    for y in COUNTS.tolist()
                ],
                float,
            )
        ]
