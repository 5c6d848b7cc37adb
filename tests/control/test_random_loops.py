"""Random loops, their gradients and the rules for them, against the same steps unrolled."""

import random

import numpy as np
import pytest
from gradient.checking import normal, run

import symgraph
import symgraph.tensor as T

STEPS = 3
# Each makes a 2 by 2 matrix of two.
FORMS = [
    lambda a, b: a + b,
    lambda a, b: T.tanh(a * b),
    lambda a, b: T.dot(a, b) / 2,
    lambda a, b: T.dot(a.T, b) / 2,
    lambda a, b: T.nnet.softmax(a) - b[::-1],
    lambda a, b: T.nnet.sigmoid(a.sum(0) + b),
    lambda a, b: T.outer(T.dot(a[0], b), T.sin(b[:, 1])) / 2,
    lambda a, b: T.concatenate([a[:, :1], b[:, 1:]], axis=1),
    lambda a, b: T.exp(T.cos(a)).flatten().reshape(b.shape),
    lambda a, b: T.log(1 + a[[1, 1]] ** 2) * b.max(),
    lambda a, b: T.inc_subtensor(a[1], b[a[0].argmax()]),
    lambda a, b: T.switch(a > 0.1, T.sqrt(a), b.cumsum(0)),
    lambda a, b: symgraph.ifelse(a[0, 1] > 0.1, T.dot(b, b) / 2, a),
    lambda a, b: symgraph.scan(lambda row, s: T.tanh(row + T.dot(s, b)), a, b[0])[0],
]


def random_step(seed):
    def step(*arguments):
        rng, values = random.Random(seed), list(arguments)
        for _ in range(rng.randint(2, 7)):
            values.append(rng.choice(FORMS)(rng.choice(values), rng.choice(values)))
        return [rng.choice(values[-4:] if rng.random() < 0.8 else values) for _ in range(4)]

    return step


def check(seed):
    rng, step = random.Random(-seed), random_step(seed)
    x, y, p, q, u, w = inputs = [T.dtensor3(), T.dtensor3(), T.dmatrix(), T.dmatrix(), T.dmatrix(), T.dmatrix()]
    values = [normal(STEPS, 2, 2), normal(STEPS + 1, 2, 2), *normal(6, 2, 2)[:4]]
    sequences, backwards = [T.tanh(x), y], rng.random() < 0.3
    n_steps = rng.choice([None, STEPS])
    looped, _ = symgraph.scan(step, sequences, [p, q, None, None], [u, w], n_steps, go_backwards=backwards)
    steps = [[p, q]]
    for t in range(STEPS):
        steps.append(step(*(s[-1 - t if backwards else t] for s in sequences), *steps[-1][:2], u, w))
    unrolled = [T.stack(rows) for rows in zip(*steps[1:], strict=True)]

    read = [(position, rng.choice([-1, slice(None)])) for position in rng.sample(range(4), rng.randint(1, 3))]
    wrt, is_second_order = rng.sample(inputs, rng.randint(1, 6)), rng.random() < 0.3
    results = []
    for stacks in (looped, unrolled):
        cost = sum(T.sin(stacks[position][key]).sum() for position, key in read)
        gradients = T.grad(cost, wrt, disconnected_inputs="ignore")
        if is_second_order:
            gradients = T.grad(sum(T.sin(g).sum() for g in gradients), wrt, disconnected_inputs="ignore")
        results.append(run(inputs, [cost, *gradients], *values))
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("seed", range(25))
def test_random_loop(seed):
    check(seed)
