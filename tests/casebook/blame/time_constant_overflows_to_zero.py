"""An ion channel's gate relaxes exponentially after a voltage step, and is solved in closed form. A parameter
search tries a very steep time constant."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "An exponential overflows, so the time constant is 0, and at the first time the exponent is 0 / 0."
FIX = "Return the initial state at time 0."
SOURCE = "https://github.com/myokit/myokit/issues/1059"
TRUTH = [10.0, 7.5735, 7.5735, 7.5735, 7.5735]
RANGES = {"times": (0, 100), "voltage": (-120, 60), "p": (-100, 100)}


def run():
    def relax(initial, times, voltage, p):
        settled = T.nnet.sigmoid((voltage + p[0]) / p[1])
        tau = 5 / (1 + T.exp((voltage + p[2]) / p[3]))  # culprit
        return settled + (initial - settled) * T.exp(-times / tau)  # culprit

    times, voltage, p = T.dvector("times"), T.dscalar("voltage"), T.dvector("p")
    current = symgraph.function([times, voltage, p], relax(0.4, times, voltage, p) * (voltage + 85))
    return [current(np.arange(5.0), -60.0, np.array([50, 12, -40, -0.1]))]
