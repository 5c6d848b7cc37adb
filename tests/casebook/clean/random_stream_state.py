"""A latent sample is drawn from a random stream, whose state is arbitrary bits. Only
its mean and spread are compared, so any generator will do."""

import numpy as np

import symgraph
import symgraph.tensor as T
from symgraph.tensor.shared_randomstreams import RandomStreams

RTOL, ATOL = 0, 0.1


def run():
    mean = T.fvector("mean")
    noise = RandomStreams(seed=7).normal(size=(4000,), dtype="float32")
    sample = mean + 0.5 * noise
    return symgraph.function([mean], [sample.mean(), sample.std()])(np.full(4000, 3, "float32"))


def expected():
    return [np.array(3.0), np.array(0.5)]
