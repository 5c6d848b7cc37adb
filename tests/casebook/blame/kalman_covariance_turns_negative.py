"""A float32 Kalman filter starts from a vague prior and gets precise measurements. It updates
the covariance by subtraction."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The covariance update cancels, a variance comes out negative, and a later step takes the log of it."
FIX = "Update the covariance in Joseph's form, or in float64. A floor under the variance leaves the filter wrong."
TRUTH = [26.2765]
SAYS = r"cancel"
NEVER_SAYS = r"cannot hold 0\.000"
RANGES = {"readings": (-100, 100)}


def run():
    move = np.array([[1, 0.1], [0, 1]], "float32")
    look, noise = np.array([1, 0], "float32"), np.float32(1e-4)

    def step(reading, mean, covariance):
        mean, covariance = T.dot(move, mean), T.dot(T.dot(move, covariance), move.T)
        variance = T.dot(look, T.dot(covariance, look)) + noise
        gain, surprise = T.dot(covariance, look) / variance, reading - T.dot(look, mean)
        covariance = covariance - T.outer(gain, T.dot(look, covariance))  # culprit
        score = -0.5 * (T.log(variance) + surprise**2 / variance)  # culprit
        return mean + gain * surprise, covariance, score

    readings = T.fvector("readings")
    start = [T.zeros(2, dtype="float32"), T.constant(np.eye(2, dtype="float32") * np.float32(1e6)), None]
    (_, _, scores), _ = symgraph.scan(step, sequences=readings, outputs_info=start)
    data = 0.3 * np.arange(12) + 0.01 * np.random.RandomState(0).randn(12)
    return [symgraph.function([readings], scores.sum())(data.astype("float32"))]
