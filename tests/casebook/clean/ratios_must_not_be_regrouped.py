"""Two ratios of tiny likelihoods are each ordinary. Gathering them into one fraction
makes 0/0."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
DATA = np.array([[2e-30, 0.5], [1e-30, 0.25], [3e-30, 0.75], [1e-30, 0.5]], "float32")


def run():
    a, b, c, d = [T.fvector(name) for name in "abcd"]
    likelihood_ratio = a / b
    proposal_ratio = c / d
    accept = likelihood_ratio * proposal_ratio
    return [symgraph.function([a, b, c, d], accept)(*DATA)]


def expected():
    return [np.array([6.0, 3.0])]
