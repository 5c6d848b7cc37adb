"""A log partition function is typed as log(sum(exp)), with one very high row and
one very low row."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-6
DATA = np.array([[1000, 1001, 990], [-800, -802, -801]], "float32")


def run():
    energy = T.fmatrix("energy")
    mass = T.exp(energy).sum(axis=1)
    cost = T.log(mass).sum()
    return symgraph.function([energy], [cost, T.grad(cost, energy)])(DATA)


def expected():
    def exact(*z):
        return mp.log(sum(map(mp.exp, z[:3]))) + mp.log(sum(map(mp.exp, z[3:])))

    with mp.workdps(500):
        at = [mp.mpf(float(v)) for v in DATA.ravel()]
        slopes = [float(mp.diff(exact, at, order)) for order in np.eye(len(at), dtype=int).tolist()]
        return [np.array(float(exact(*at))), np.reshape(slopes, DATA.shape)]
