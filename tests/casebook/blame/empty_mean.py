"""A visit-embedding cost averages over pairs of codes that occur together.
One batch holds only single-code visits, so its list of pairs is empty."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = "The mean is taken over zero code pairs, which is 0/0."


def run():
    rng = np.random.RandomState(0)
    emb = symgraph.shared(rng.uniform(0.1, 0.5, (5, 3)).astype("float32"), name="emb")
    out = symgraph.shared(rng.uniform(-0.5, 0.5, (3, 5)).astype("float32"), name="out")
    visits = T.fmatrix("visits")
    left, right = T.ivector("left"), T.ivector("right")
    codes = T.maximum(emb, 0)
    guess = T.nnet.softmax(T.dot(T.dot(visits, codes), out))
    visit_cost = -(visits[1:] * T.log(guess[:-1] + 1e-8)).sum() / 2
    partition = T.exp(T.dot(codes, codes.T)).sum(axis=1)
    affinity = T.exp((codes[left] * codes[right]).sum(axis=1))
    pair_loss = -T.log(affinity / partition[left] + 1e-8)
    pair_cost = pair_loss.mean()  # culprit
    decay = 0.001 * (emb**2).sum()
    cost = visit_cost + pair_cost + decay
    step = symgraph.function([visits, left, right], cost, updates=[(out, out - 0.1 * T.grad(cost, out))])
    single = np.eye(3, 5, dtype="float32")
    double = single + np.eye(3, 5, 1, dtype="float32")
    pairs, none = np.array([0, 1, 2], "int32"), np.zeros(0, "int32")
    return [step(double, pairs, pairs + 1), step(single, none, none)]
