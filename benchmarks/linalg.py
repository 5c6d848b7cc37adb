"""Microseconds of CPU time for one call of a function that has linear algebra, on one thread.

Run it as `OPENBLAS_NUM_THREADS=1 python benchmarks/linalg.py`. Each function gives a cost and its gradient.
"""

import time
import timeit

import numpy as np
from models import build

import symgraph
import symgraph.tensor as T
from symgraph.tensor import nlinalg, slinalg


def by_cholesky(a, y):
    factor = slinalg.cholesky(a)
    diagonal = T.diagonal(factor, axis1=-2, axis2=-1)
    return (slinalg.solve_lower_triangular(factor, y) ** 2).sum() + 2 * T.log(diagonal).sum()


def by_lu(a, y):
    return (y * slinalg.solve(a, y)).sum() + T.log(nlinalg.det(a)).sum()


def in_a_scan(a, y):
    return symgraph.scan(lambda scale, a, y: by_cholesky(scale * a, y), T.arange(1, 101), None, [a, y])[0].sum()


def normal_density(formula, *shape):
    rng = np.random.default_rng(0)
    root = rng.normal(size=(*shape, shape[-1]))
    arrays = [root @ root.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1]), rng.normal(size=(*shape, 1))]
    a, y = (T.TensorType("float64", [False] * array.ndim)() for array in arrays)
    cost = formula(a, y)
    return symgraph.function([a, y], [cost, T.grad(cost, a)], mode="fast_run"), arrays


def report(name, function, arguments):
    function(*arguments)
    timer = timeit.Timer(lambda: function(*arguments), timer=time.process_time)
    calls = int(0.02 / timer.timeit(1)) + 1
    print(f"{name:28}{min(timer.repeat(5, calls)) / calls * 1e6:12,.1f}")


if __name__ == "__main__":
    symgraph.config.threads = 1
    for formula in (by_cholesky, by_lu):
        for shape in ((5,), (30,), (100,), (1000,), (1000, 4)):
            report(f"{formula.__name__} {shape}", *normal_density(formula, *shape))
    report("100 steps of (5,)", *normal_density(in_a_scan, 5))
    report("gaussian_process", *build("gaussian_process", "fast_run"))
