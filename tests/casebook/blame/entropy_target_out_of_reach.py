"""A discrete soft actor-critic tunes its temperature towards a target entropy. The target is that of the
uniform policy, which a policy that is still learning never attains."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "The entropy is always below its target, so log_alpha rises on every call, until the policy's squared gradient "
    "overflows in Adam."
)
FIX = "Choose a target entropy below the logarithm of the number of actions."
SOURCE = "https://github.com/rail-berkeley/rlkit/issues/75"
RANGES = {"state": (-5, 5), "q": (-10, 10), "w": (-3, 3), "log_alpha": (-10, 100)}


def run():
    def adam(cost, p, rate, b1=0.9, b2=0.99):
        m, v = (symgraph.shared(np.zeros_like(p.get_value()), name=f"{p.name}_{s}") for s in "mv")
        g = T.grad(cost, p)
        new_m = b1 * m + (1 - b1) * g
        new_v = b2 * v + (1 - b2) * g**2  # culprit
        return [(m, new_m), (v, new_v), (p, p - rate * new_m / (T.sqrt(new_v) + 1e-8))]

    rng = np.random.RandomState(0)
    w = symgraph.shared(rng.uniform(-0.1, 0.1, (4, 3)).astype("float32"), name="w")
    log_alpha = symgraph.shared(np.float32(0), name="log_alpha")
    state, q = T.fmatrix("state"), T.fmatrix("q")
    logp = T.nnet.logsoftmax(T.dot(state, w))
    entropy = -(T.exp(logp) * logp).sum(axis=1).mean()
    alpha = T.exp(log_alpha)  # culprit
    policy_cost = -alpha * entropy - (T.exp(logp) * q).sum(axis=1).mean()
    alpha_cost = log_alpha * (entropy - np.float32(np.log(3)))  # culprit
    train = symgraph.function(
        [state, q], policy_cost, updates=adam(policy_cost, w, 0.05) + adam(alpha_cost, log_alpha, 0.1)
    )
    values = rng.uniform(-0.5, 0.5, (4, 3)).astype("float32")
    for _ in range(1500):
        states = rng.randn(8, 4).astype("float32")
        cost = train(states, states.dot(values))
    return [cost, w.get_value(), log_alpha.get_value()]
