"""A policy rules out illegal actions by adding -inf to their logits, and its loss has an
entropy bonus."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "An illegal action has probability 0 and log-probability -inf, and the entropy multiplies them."
FIX = "Leave illegal actions out of the entropy's sum."
TRUTH = [0.4097]
RANGES = {"state": (-3, 3), "w": (-1, 1), "legal": (0, 1), "action": (0, 3), "advantage": (-5, 5)}


def run():
    class Categorical:
        def __init__(self, logits, legal):
            masked = logits + T.switch(legal, np.float32(0), np.float32(-np.inf))
            self.p, self.logp = T.nnet.softmax(masked), T.nnet.logsoftmax(masked)

        def log_prob(self, action):
            return self.logp[T.arange(action.shape[0]), action]

        def entropy(self):
            return -(self.p * self.logp).sum(axis=1)  # culprit

    rng = np.random.RandomState(0)
    w = symgraph.shared(rng.uniform(-1, 1, (3, 4)).astype("float32"), name="w")
    state, legal, action, advantage = (
        T.fmatrix("state"),
        T.bmatrix("legal"),
        T.ivector("action"),
        T.fvector("advantage"),
    )
    policy = Categorical(T.dot(state, w), legal)
    cost = -(policy.log_prob(action) * advantage).mean() - 0.01 * policy.entropy().mean()
    train = symgraph.function([state, legal, action, advantage], cost, updates=[(w, w - 0.1 * T.grad(cost, w))])
    mask = np.array([[1, 1, 1, 1], [1, 0, 1, 0]], "int8")
    return [
        train(rng.randn(2, 3).astype("float32"), mask, np.array([1, 2], "int32"), np.array([1, -1], "float32")),
        w.get_value(),
    ]
