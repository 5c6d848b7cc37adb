"""A sodium channel's gate is integrated under a staircase of clamped voltages. One stair is at -40 mV."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "At -40 mV the opening rate is 0 / (1 - exp(0)), which is 0 / 0 with a limit of 1."
FIX = "Write the rate with exprel, (exp(x) - 1) / x, which is defined to be 1 at 0."
SOURCE = "https://github.com/brian-team/brian2/issues/1117"
TRUTH = [-0.38065, -7.654, -98.955, -672.59, -2357.6, -4550.3]
RANGES = {"clamp": (-100, 60)}


def run():
    def opening(v):
        return 0.1 * (v + 40) / (1 - T.exp(-(v + 40) / 10))  # culprit

    def closing(v):
        return 4 * T.exp(-(v + 65) / 18)

    def step(v, gate, dt=0.05):
        return gate + dt * (opening(v) * (1 - gate) - closing(v) * gate)

    clamp = T.fvector("clamp")
    gates, _ = symgraph.scan(step, sequences=clamp, outputs_info=T.constant(np.float32(0.05)))
    current = 120 * gates**3 * (clamp - 50)
    return [symgraph.function([clamp], current[9::10])(np.repeat(np.arange(-70, -10, 10), 10).astype("float32"))]
