"""The workloads, each written once against the small array vocabulary `m` of engines.py."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Workload:
    """`job` is "value" (return the formula), "grad" (value and its gradient with
    respect to `params`) or "train" (value, then one in-place Adam step on `params`)."""

    job: str
    formula: Callable
    params: dict[str, np.ndarray] = field(default_factory=dict)
    data: dict[str, np.ndarray] = field(default_factory=dict)


def normal(rng, *shape, scale=1.0, dtype="float32"):
    return (rng.standard_normal(shape) * scale).astype(dtype)


def weights(rng, *shape):
    fan_in = shape[0] if len(shape) == 2 else int(np.prod(shape[1:]))
    return normal(rng, *shape, scale=fan_in**-0.5)


def zeros(n):
    return np.zeros(n, "float32")


def cross_entropy(m, logits, labels):
    return -m.mean(m.pick(m.log_softmax(logits), labels))


def elementwise(rng):
    def formula(m, x, y):
        gelu = 0.5 * x * (1 + m.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))
        return gelu * m.sigmoid(y) + m.log(1 + y * y)

    return Workload("value", formula, data=dict(x=normal(rng, 2048, 1024), y=normal(rng, 2048, 1024)))


def pairwise(rng):
    def formula(m, a, b):
        d = a[:, None, :] - b[None, :, :]
        return m.sum(m.exp(-m.sum(d * d, 2)), 1)

    return Workload("value", formula, data=dict(a=normal(rng, 2000, 3), b=normal(rng, 3000, 3)))


def softmax_loss(rng):
    labels = rng.integers(0, 4000, 1024)
    return Workload("grad", cross_entropy, dict(logits=normal(rng, 1024, 4000, scale=3)), dict(labels=labels))


def layer_norm(rng):
    def formula(m, x, gain, bias, target):
        centred = x - m.mean(x, 1, True)
        y = centred / m.sqrt(m.mean(centred * centred, 1, True) + 1e-5) * gain + bias
        return m.mean((y - target) ** 2)

    params = dict(x=normal(rng, 4096, 768), gain=normal(rng, 768), bias=normal(rng, 768))
    return Workload("grad", formula, params, dict(target=normal(rng, 4096, 768)))


def adam(rng):
    def formula(m, w, target):
        return m.sum((w - target) ** 2)

    return Workload("train", formula, dict(w=normal(rng, 4_000_000)), dict(target=normal(rng, 4_000_000)))


def small_logp(rng):
    def formula(m, beta, log_scale, x, y):
        z = (y - m.dot(x, beta)) * m.exp(-log_scale)
        return m.sum(-2.5 * m.log(1 + z * z / 4) - log_scale) - 0.5 * m.sum(beta * beta)

    params = dict(beta=normal(rng, 5, dtype="float64"), log_scale=np.array(0.3))
    data = dict(x=normal(rng, 100, 5, dtype="float64"), y=normal(rng, 100, dtype="float64"))
    return Workload("grad", formula, params, data)


def mlp(rng):
    def formula(m, w1, b1, w2, b2, w3, b3, x, labels):
        h = m.relu(m.dot(x, w1) + b1)
        h = m.relu(m.dot(h, w2) + b2)
        return cross_entropy(m, m.dot(h, w3) + b3, labels)

    params = dict(
        w1=weights(rng, 784, 512),
        b1=zeros(512),
        w2=weights(rng, 512, 512),
        b2=zeros(512),
        w3=weights(rng, 512, 10),
        b3=zeros(10),
    )
    return Workload("train", formula, params, dict(x=normal(rng, 128, 784), labels=rng.integers(0, 10, 128)))


def med2vec(rng):
    codes, batch = 1500, 256

    def formula(m, w_emb, w_hid, w_out, b_out, x, i, j):
        visit = m.relu(m.dot(m.relu(m.dot(x, w_emb)), w_hid))
        p = m.softmax(m.dot(visit, w_out) + b_out)

        def surprise(p, t):
            return -m.sum(t * m.log(p + 1e-8) + (1 - t) * m.log(1 - p + 1e-8)) / batch

        emb = m.relu(w_emb)
        norms = m.sum(m.exp(m.dot(emb, emb.T)), 1)
        pairs = -m.log(m.exp(m.sum(emb[i] * emb[j], 1)) / norms[i] + 1e-8)
        return surprise(p[:-1], x[1:]) + surprise(p[1:], x[:-1]) + m.mean(pairs)

    params = dict(
        w_emb=weights(rng, codes, 128), w_hid=weights(rng, 128, 128), w_out=weights(rng, 128, codes), b_out=zeros(codes)
    )
    data = dict(
        x=(rng.random((batch, codes)) < 0.01).astype("float32"),
        i=rng.integers(0, codes, 8000),
        j=rng.integers(0, codes, 8000),
    )
    return Workload("train", formula, params, data)


def lstm_loss(n):
    def formula(m, w, u, b, w_out, xs, start, labels):
        def step(x, h, c):
            z = m.dot(x, w) + m.dot(h, u) + b
            c = m.sigmoid(z[:, :n]) * c + m.sigmoid(z[:, n : 2 * n]) * m.tanh(z[:, 2 * n : 3 * n])
            return [m.sigmoid(z[:, 3 * n :]) * m.tanh(c), c]

        h, _ = m.fold(step, xs, [start, start])
        return cross_entropy(m, m.dot(h, w_out), labels)

    return formula


def lstm(rng):
    steps, batch, n = 32, 32, 128

    params = dict(w=weights(rng, 64, 4 * n), u=weights(rng, n, 4 * n), b=zeros(4 * n), w_out=weights(rng, n, 10))
    data = dict(xs=normal(rng, steps, batch, 64), start=zeros((batch, n)), labels=rng.integers(0, 10, batch))
    return Workload("train", lstm_loss(n), params, data)


def cnn(rng):
    def formula(m, k1, k2, w, x, labels):
        h = m.max_pool(m.relu(m.conv(x, k1)))
        h = m.max_pool(m.relu(m.conv(h, k2)))
        return cross_entropy(m, m.dot(h.reshape((64, 64 * 5 * 5)), w), labels)

    params = dict(k1=weights(rng, 32, 1, 3, 3), k2=weights(rng, 64, 32, 3, 3), w=weights(rng, 1600, 10))
    return Workload("train", formula, params, dict(x=normal(rng, 64, 1, 28, 28), labels=rng.integers(0, 10, 64)))


WORKLOADS = {
    w.__name__: w for w in (elementwise, pairwise, softmax_loss, layer_norm, adam, small_logp, mlp, med2vec, lstm, cnn)
}
