"""A Gaussian process on points in the plane has a periodic kernel that takes the sine of the Euclidean
distance, as the one-dimensional formula suggests. The noise term is of ordinary size."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "forward"
CAUSE = (
    "In two dimensions that kernel is not positive semidefinite: the matrix has large negative eigenvalues, which "
    "are not rounding errors."
)
FIX = "Sum the squared sines over the dimensions. Jitter or more precision does not mend it."
SOURCE = "https://github.com/cornellius-gp/gpytorch/issues/1615"
TRUTH = [0.601]
RANGES = {"x": (0, 3), "y": (-3, 3), "log_length": (-2, 2), "log_noise": (-5, 1)}


def run():
    def periodic(x, length, period=1.0):
        distance = T.sqrt(((x[:, None, :] - x[None, :, :]) ** 2).sum(axis=2))
        return T.exp(-2 * T.sin(np.pi * distance / period) ** 2 / length**2)  # culprit

    def negative_evidence(covariance, y):
        factor = T.slinalg.cholesky(covariance)  # culprit
        white = T.slinalg.solve_lower_triangular(factor, y)
        return 0.5 * (white**2).sum() + T.log(T.diagonal(factor)).sum()

    params = [symgraph.shared(np.float64(0), name="log_length"), symgraph.shared(np.float64(-2), name="log_noise")]
    x, y = T.dmatrix("x"), T.dvector("y")
    cost = negative_evidence(periodic(x, T.exp(params[0])) + T.exp(params[1]) * T.eye(x.shape[0]), y)
    train = symgraph.function([x, y], cost, updates=[(p, p - 0.01 * T.grad(cost, p)) for p in params])
    points = np.random.RandomState(0).uniform(0, 3, (20, 2))
    return [train(points, np.sin(2 * np.pi * points).sum(axis=1)), params[0].get_value()]
