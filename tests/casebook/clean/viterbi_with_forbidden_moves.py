"""A Viterbi pass takes log(0) for forbidden moves, which then lose every max and argmax."""

import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-5, 1e-6
MOVES = np.array([[0.5, 0.5], [0, 1]], "float32")


def run():
    moves, start = T.fmatrix("moves"), T.fvector("start")

    def advance(best):
        scores = best.dimshuffle(0, "x") + T.log(moves)
        return scores.max(axis=0), scores.argmax(axis=0)

    (best, back), _ = symgraph.scan(advance, outputs_info=[T.log(start), None], n_steps=3)
    return symgraph.function([moves, start], [best[-1].max(), back[-1]])(MOVES, np.array([1, 0], "float32"))


def expected():
    return [np.array(np.log(0.5)), np.array([0, 1])]
