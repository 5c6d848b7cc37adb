"""A marketing model carries advertising spend over from week to week at a learned rate, and raises it to a
learned power below 1. The campaign starts in the third week."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "gradient"
CAUSE = (
    "The carried spend is exactly 0 in the first weeks, where a power below 1 has an infinite slope, and that meets"
    " a factor of 0."
)
FIX = "Keep the base of the power away from 0, by adding 1e-6 to it."
SOURCE = "https://github.com/pymc-labs/pymc-marketing/pull/2640"
TRUTH = [-3.6839, 1.0193, -15.5238]
RANGES = {"free": (-4, 4), "spend": (0, 1), "sales": (0, 3)}


def run():
    def carry_over(spend, rate):
        stock, _ = symgraph.scan(
            lambda now, before: now + rate * before, sequences=spend, outputs_info=T.zeros_like(spend[0])
        )
        return stock

    def saturate(stock, power):
        return stock**power  # culprit

    free, spend, sales = T.dvector("free"), T.dvector("spend"), T.dvector("sales")
    rate, power, effect = T.nnet.sigmoid(free[0]), T.nnet.sigmoid(free[1]), T.exp(free[2])
    expected = 0.5 + effect * saturate(carry_over(spend, rate), power)
    logp = -0.5 * (free**2).sum() - 0.5 * (((sales - expected) / 0.2) ** 2).sum()
    f = symgraph.function([free, spend, sales], [T.grad(logp, free), logp])
    return f(
        np.array([-0.2, 0.4, 0.1]), np.array([0, 0, 0.6, 1, 0, 0.3, 0]), np.array([0.45, 0.58, 1.2, 1.6, 1.1, 1.2, 0.8])
    )
