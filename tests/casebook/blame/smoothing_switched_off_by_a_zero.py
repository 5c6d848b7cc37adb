"""A decoder forbids some tokens with -inf. Its loss blends the likelihood with a label-smoothing term over
the whole vocabulary, and smoothing has been turned off by setting its weight to 0."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The smoothing term averages log-probabilities that include -inf, and the weight 0 times that is NaN."
FIX = "Do not compute the smoothing term when its weight is 0."
SOURCE = "https://github.com/facebookresearch/pytext/pull/1698"
TRUTH = [1.2735]
RANGES = {"hidden": (-4, 4), "token": (2, 5), "smoothing": (0, 0.3), "w": (-1, 1)}


def run():
    def decode(hidden, w, reserved=2):
        return T.set_subtensor(T.dot(hidden, w)[:, :reserved], -np.inf)

    def smoothed_loss(logits, token, smoothing):
        logp = T.nnet.logsoftmax(logits)
        likelihood = -logp[T.arange(token.shape[0]), token].mean()
        uniform = -logp.mean()  # culprit
        return (1 - smoothing) * likelihood + smoothing * uniform  # culprit

    rng = np.random.RandomState(0)
    w = symgraph.shared(rng.uniform(-1, 1, (4, 6)).astype("float32"), name="w")
    hidden, token, smoothing = T.fmatrix("hidden"), T.ivector("token"), T.fscalar("smoothing")
    cost = smoothed_loss(decode(hidden, w), token, smoothing)
    train = symgraph.function([hidden, token, smoothing], cost, updates=[(w, w - 0.1 * T.grad(cost, w))])
    return [train(rng.randn(3, 4).astype("float32"), np.array([2, 5, 3], "int32"), np.float32(0)), w.get_value()]
