"""The forward pass of a hidden Markov chain uses log(sum(exp)) inside scan, and the
message sinks below what exp can represent."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([[-400, -401], [-402, -400], [-3, -1]], "float32")


def run():
    emit = T.fmatrix("emit")
    moves = np.array([[-0.25, -1.5], [-1, -0.5]], "float32")

    def advance(e, message):
        return T.log(T.exp(message.dimshuffle(0, "x") + moves).sum(axis=0)) + e

    messages, _ = symgraph.scan(advance, sequences=emit[1:], outputs_info=emit[0])
    loglik = T.log(T.exp(messages[-1]).sum())
    return symgraph.function([emit], [loglik, T.grad(loglik, emit)])(DATA)


def expected():
    def exact(*e):
        m = [[-0.25, -1.5], [-1, -0.5]]
        return mp.log(sum(mp.exp(e[a] + m[a][b] + e[2 + b] + m[b][c] + e[4 + c]) for a, b, c in np.ndindex(2, 2, 2)))

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA.ravel()]
        slopes = [float(mp.diff(exact, at, order)) for order in np.eye(len(at), dtype=int).tolist()]
        return [np.array(float(exact(*at))), np.reshape(slopes, DATA.shape)]
