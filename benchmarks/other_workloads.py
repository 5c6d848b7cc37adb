"""Shapes and access patterns that the ten main workloads lack. Run with `run.py --module other_workloads`."""

import numpy as np
from workloads import Workload, cross_entropy, normal, weights, zeros


def gelu_float64(rng):
    def formula(m, x, y):
        return 0.5 * x * (1 + m.tanh(0.75 * (x + 0.0625 * x * x * x))) * m.sigmoid(y) + m.log(1 + y * y)

    return Workload("value", formula, data={name: normal(rng, 1000, 1001, dtype="float64") for name in "xy"})


def column_sums(rng):
    return Workload("value", lambda m, x: m.sum(x * x, 0), data=dict(x=normal(rng, 5000, 999)))


def batch_norm(rng):
    def formula(m, x, gain, target):
        centred = x - m.mean(x, 0, True)
        return m.mean((centred / m.sqrt(m.mean(centred * centred, 0, True) + 1e-5) * gain - target) ** 2)

    params = dict(x=normal(rng, 2048, 500), gain=normal(rng, 500))
    return Workload("grad", formula, params, dict(target=normal(rng, 2048, 500)))


def stencil(rng):
    def formula(m, u):
        return u[1:-1, 1:-1] + 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])

    return Workload("value", formula, data=dict(u=normal(rng, 1500, 1500)))


def total_variation(rng):
    def formula(m, u):
        down, across = u[1:, :-1] - u[:-1, :-1], u[:-1, 1:] - u[:-1, :-1]
        return m.sum(m.sqrt(down * down + across * across + 1e-3))

    return Workload("grad", formula, dict(u=normal(rng, 1000, 1200)))


def transposed(rng):
    data = dict(x=normal(rng, 2048, 1024), y=normal(rng, 1024, 2048))
    return Workload("value", lambda m, x, y: m.tanh(x + y.T) * x, data=data)


def unit_vectors(rng):
    return Workload("value", lambda m, x: x / m.sqrt(m.sum(x * x, 1, True)), data=dict(x=normal(rng, 500_000, 3)))


def narrow_softmax(rng):
    labels = rng.integers(0, 10, 100_000)
    return Workload("grad", cross_entropy, dict(logits=normal(rng, 100_000, 10)), dict(labels=labels))


def ragged_softmax(rng):
    return Workload("value", lambda m, x: m.softmax(x), data=dict(x=normal(rng, 30_001, 37)))


def tiny_recurrence(rng):
    def formula(m, w, xs, start):
        (h,) = m.fold(lambda x, h: [m.tanh(m.dot(h, w) + x)], xs, [start])
        return m.sum(h * h)

    return Workload("grad", formula, dict(w=weights(rng, 8, 8)), dict(xs=normal(rng, 2000, 8), start=zeros(8)))


def logistic(rng):
    def formula(m, w, x, y):
        p = m.sigmoid(m.dot(x, w))
        return -m.mean(y * m.log(p) + (1 - y) * m.log(1 - p))

    data = dict(x=normal(rng, 20_000, 100), y=(rng.random(20_000) < 0.5).astype("float32"))
    return Workload("grad", formula, dict(w=normal(rng, 100, scale=0.1)), data)


def attention(rng):
    def formula(m, q, k, v):
        return m.sum(m.dot(m.softmax(m.dot(q, k.T) * 0.125), v) ** 2)

    return Workload("grad", formula, {name: normal(rng, 1000, 64) for name in "qkv"})


def embedding(rng):
    def formula(m, table, i, j):
        return m.mean(m.log(1 + m.exp(-m.sum(table[i] * table[j], 1))))

    data = {name: np.asarray(rng.integers(0, 5000, 20_000)) for name in "ij"}
    return Workload("grad", formula, dict(table=normal(rng, 5000, 50, scale=0.3)), data)


WORKLOADS = {
    workload.__name__: workload
    for workload in (
        gelu_float64,
        column_sums,
        batch_norm,
        stencil,
        total_variation,
        transposed,
        unit_vectors,
        narrow_softmax,
        ragged_softmax,
        tiny_recurrence,
        logistic,
        attention,
        embedding,
    )
}
