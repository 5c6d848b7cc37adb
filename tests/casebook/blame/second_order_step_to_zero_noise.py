"""A second-order diffusion sampler works with the logarithm of the noise level. Its schedule
ends at a noise level of exactly 0."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "The last noise level is 0, so the last step is infinitely long in log space, and the second-order term divides"
    " by 0."
)
FIX = "Take a first-order step last. An epsilon in the logarithm makes that step extrapolate wildly."
TRUTH = [0.8853, -0.4426, 0.1897]
SAYS = r"sigmas"
RANGES = {"x": (-50, 50), "sigmas": (0, 15)}


def run():
    def denoise(x, sigma):
        return x / (1 + sigma**2)

    def time(sigma):
        return -T.log(sigma)  # culprit

    def step(before, now, after, x, old):
        guess = denoise(x, now)
        h = time(after) - time(now)
        r = (time(now) - time(before)) / h
        blend = guess + (guess - old) / (2 * r)  # culprit
        return after / now * x - T.expm1(-h) * blend, guess

    x, sigmas = T.fvector("x"), T.fvector("sigmas")
    first = denoise(x, sigmas[0])
    start = first + sigmas[1] / sigmas[0] * (x - first)
    (xs, _), _ = symgraph.scan(step, sequences=[sigmas[:-2], sigmas[1:-1], sigmas[2:]], outputs_info=[start, first])
    f = symgraph.function([x, sigmas], xs[-1])
    return [f(np.array([14, -7, 3], "float32"), np.array([14.6, 6, 2.5, 1.2, 0.53, 0.32, 0], "float32"))]
