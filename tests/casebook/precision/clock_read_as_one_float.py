"""A robot controller turns its clock's seconds and nanoseconds into one float32 number, and follows a
trajectory by the time that has passed since it started. The arm never moves, and nothing is ever NaN."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "Float32 values near 1.6e9 are 128 seconds apart, so the readings are equal and the elapsed time is 0."
FIX = "Keep seconds and nanoseconds as integers, and subtract them before converting."
SOURCE = "https://github.com/facebookresearch/fairo/pull/537"
TRUTH = [1.25]
RANGES = {"now": (0, 2e9), "began": (0, 2e9), "angles": (-3, 3), "goal": (-3, 3)}


def run():
    def seconds(clock):
        return clock[0].astype("float32") + 1e-9 * clock[1].astype("float32")  # culprit

    def minimum_jerk(elapsed, duration=4.0):
        s = T.clip(elapsed / duration, 0, 1)
        return s**3 * (10 - 15 * s + 6 * s**2)

    now, began, angles, goal = T.ivector("now"), T.ivector("began"), T.fvector("angles"), T.fvector("goal")
    elapsed = seconds(now) - seconds(began)  # culprit
    control = symgraph.function([now, began, angles, goal], [elapsed, 40 * (minimum_jerk(elapsed) * goal - angles)])
    clocks = np.array([[1625071234, 600000000], [1625071233, 350000000]], "int32")
    return control(*clocks, np.zeros(3, "float32"), np.array([0.5, -1.2, 0.8], "float32"))
