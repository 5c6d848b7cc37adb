"""A speech recogniser is trained with the CTC loss, in log space. One clip of the batch has too few frames
for its transcript, whose doubled letter needs a blank in between."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "Three frames cannot spell three labels with a repeat, so no path reaches either final state and that clip's "
    "loss is infinite."
)
FIX = "Count the loss and gradient of a clip that cannot be aligned as 0, or drop such clips from the data."
SOURCE = "https://github.com/wenet-e2e/wenet/pull/2299"
TRUTH = [2.8973]
RANGES = {"frames": (-4, 4), "labels": (1, 3), "lengths": (1, 6), "w": (-1, 1)}


def run():
    def ctc(logp, labels, lengths):
        rows, states = T.arange(labels.shape[0]), 2 * labels.shape[1] + 1
        spelled = T.set_subtensor(T.zeros((labels.shape[0], states), dtype="int32")[:, 1::2], labels)
        may_skip = T.set_subtensor(T.zeros_like(spelled)[:, 2:], T.neq(spelled[:, 2:], spelled[:, :-2]))
        emitted = logp[:, rows[:, None], spelled]
        never = T.full_like(emitted[0], -np.inf)

        def shifted(alpha, by):
            return T.concatenate([never[:, :by], alpha[:, :-by]], axis=1)

        def step(emit, alpha):
            ways = T.stack([alpha, shifted(alpha, 1), T.switch(may_skip, shifted(alpha, 2), never)])
            return emit + T.logsumexp(ways, axis=0)

        first = T.set_subtensor(never[:, :2], emitted[0, :, :2])
        alphas, _ = symgraph.scan(step, sequences=emitted[1:], outputs_info=first)
        last = T.concatenate([first[None], alphas])[lengths - 1, rows]  # culprit
        return -T.logsumexp(last[:, -2:], axis=1)  # culprit

    rng = np.random.RandomState(0)
    w = symgraph.shared(rng.uniform(-0.5, 0.5, (5, 4)).astype("float32"), name="w")
    frames, labels, lengths = T.ftensor3("frames"), T.imatrix("labels"), T.ivector("lengths")
    cost = ctc(T.nnet.logsoftmax(T.dot(frames, w), axis=-1), labels, lengths).mean()
    train = symgraph.function([frames, labels, lengths], cost, updates=[(w, w - 0.05 * T.grad(cost, w))])
    text = np.array([[1, 2, 3], [2, 2, 1], [3, 1, 3]], "int32")
    return [train(rng.randn(6, 3, 5).astype("float32"), text, np.array([6, 3, 5], "int32")), w.get_value()]
