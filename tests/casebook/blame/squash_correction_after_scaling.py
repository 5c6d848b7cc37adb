"""A soft actor-critic policy squashes a Gaussian draw with tanh and stretches it to the torque limit of 2.
The change-of-variables term is computed from the stretched action."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "The correction uses the action after scaling, which can exceed 1, so 1 - action ** 2 is negative under the log."
)
FIX = "Compute the correction from tanh of the draw, before scaling."
SOURCE = "https://github.com/cpnota/autonomous-learning-library/issues/139"
TRUTH = [4.4532]
RANGES = {"state": (-3, 3), "noise": (-5, 5), "w_mean": (-1, 1), "log_std": (-5, 2)}


def run():
    def sample(mean, log_std, noise, limit=2.0):
        draw = mean + T.exp(log_std) * noise
        action = limit * T.tanh(draw)
        logp = -0.5 * noise**2 - log_std - 0.9189385
        logp = logp - T.log(1 - action**2 + 1e-6)  # culprit
        return action, logp.sum(axis=1)

    def critic(state, action):
        return -((action - state[:, :1]) ** 2).sum(axis=1)

    rng = np.random.RandomState(1)
    w = symgraph.shared(rng.uniform(-0.3, 0.3, (3, 1)).astype("float32"), name="w_mean")
    log_std = symgraph.shared(np.array([-0.7], "float32"), name="log_std")
    state, noise = T.fmatrix("state"), T.fmatrix("noise")
    action, logp = sample(T.dot(state, w), log_std, noise)
    cost = (0.2 * logp - critic(state, action)).mean()
    train = symgraph.function([state, noise], cost, updates=[(p, p - 0.01 * T.grad(cost, p)) for p in (w, log_std)])
    return [train(rng.randn(6, 3).astype("float32"), rng.randn(6, 1).astype("float32")), w.get_value()]
