"""A preference loss takes the log-odds of each answer's mean token probability. The model has
memorised the rejected answer, so its log-probability rounds to 0."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
RANGES = {"logits": (-30, 30), "labels": (0, 2)}
DATA = np.array([[[2, 0, -1], [0.5, 1, 0]], [[22, 0, 1], [0, 23, -1]]], "float32")
LABELS = np.array([[0, 1], [0, 1]], "int32")


def run():
    def mean_log_probability(logits, labels):
        return T.nnet.logsoftmax(logits)[T.arange(labels.shape[0]), labels].mean()

    def log_odds(logp):
        return logp - T.log1p(-T.exp(logp))  # fault

    logits, labels = T.ftensor3("logits"), T.imatrix("labels")
    chosen, rejected = (mean_log_probability(logits[n], labels[n]) for n in range(2))
    cost = -chosen - 0.1 * T.log(T.nnet.sigmoid(log_odds(chosen) - log_odds(rejected)))
    return symgraph.function([logits, labels], [cost, T.grad(cost, logits)])(DATA, LABELS)


def precise(data):
    return np.vectorize(mp.mpf, otypes=[object])(np.asarray(data, "float64"))


def value_and_slopes(exact, data):
    with mp.workdps(80):
        at, h, slopes = precise(data), mp.mpf(10) ** -25, np.zeros(np.shape(data))
        for index in np.ndindex(at.shape):
            step = np.zeros(at.shape, object)
            step[index] = h
            slopes[index] = (exact(at + step) - exact(at - step)) / (2 * h)
        return [np.array(float(exact(at))), slopes]


def expected():
    def exact(logits):
        logp = [
            sum(row[n] - mp.log(sum(map(mp.exp, row))) for row, n in zip(rows, ns, strict=False)) / 2
            for rows, ns in zip(logits, LABELS, strict=False)
        ]
        odds = [p - mp.log(1 - mp.exp(p)) for p in logp]
        return -logp[0] + mp.log(1 + mp.exp(odds[1] - odds[0])) / 10

    return value_and_slopes(exact, DATA)
