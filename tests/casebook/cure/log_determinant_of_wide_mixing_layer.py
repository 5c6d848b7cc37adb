"""A flow's channel-mixing layer adds log(abs(det(w))) to the likelihood. With 96 channels and
singular values near 0.25, the determinant is below the range of float32."""

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

RTOL, ATOL = 1e-3, 1e-3
RANGES = {"x": (-3, 3), "w": (-1, 1)}
W = (0.25 * np.linalg.qr(np.random.RandomState(0).randn(96, 96))[0]).astype("float32")
X = np.random.RandomState(1).randn(2, 96).astype("float32")


def run():
    def mix(x, w):
        return T.dot(x, w), T.log(abs(T.nlinalg.det(w)))  # fault

    x, w = T.fmatrix("x"), symgraph.shared(W, name="w")
    z, log_volume = mix(x, w)
    cost = 0.5 * (z**2).sum(axis=1).mean() - log_volume
    return symgraph.function([x], [cost, T.grad(cost, w)])(X)


def expected():
    x, w = X.astype("float64"), W.astype("float64")
    return [np.array(((x @ w) ** 2).sum() / 4 - 96 * float(mp.log(0.25))), x.T @ x @ w / 2 - np.linalg.inv(w).T]
