"""Teach an LSTM to add. It reads two numbers digit by digit, lowest first, and has to remember the carry."""

import argparse

import numpy as np

import symgraph
import symgraph.tensor as T

BATCH = 64


def problems(length, count, rng):
    """Digits of two numbers, as (place, problem, 2), and of their sums, as (place, problem)."""
    digits = rng.integers(10, size=(length + 1, count, 2), dtype="int32")
    digits[-1] = 0  # room for the last carry
    sums = digits.sum(axis=2, dtype="int32")
    for place in range(length):
        sums[place + 1] += sums[place] // 10
    return digits, sums % 10


def lstm(digits, width, rng):
    """The scores of each digit of the sum, as (place, problem, 10), and the parameters."""

    def weights(name, rows, columns, scale):
        return symgraph.shared(rng.normal(0, scale, (rows, columns)).astype("float32"), name)

    embedding = weights("embedding", 10, 4 * width, 0.5)
    recurrent = weights("recurrent", width, 4 * width, width**-0.5)
    readout = weights("readout", width, 10, width**-0.5)

    def step(given, hidden, cell):
        gates = given + T.dot(hidden, recurrent)
        write, keep, show, candidate = (gates[:, n * width : (n + 1) * width] for n in range(4))
        cell = T.nnet.sigmoid(keep) * cell + T.nnet.sigmoid(write) * T.tanh(candidate)
        return T.nnet.sigmoid(show) * T.tanh(cell), cell

    start = T.zeros((digits.shape[1], width))
    (hidden, _), _ = symgraph.scan(step, sequences=embedding[digits].sum(axis=2), outputs_info=[start, start])
    return T.dot(hidden, readout), [embedding, recurrent, readout]


def adam(loss, parameters, rate=0.02):
    steps = symgraph.shared(np.float32(1), "steps")
    updates = {steps: steps + 1}
    for parameter, gradient in zip(parameters, T.grad(loss, parameters), strict=True):
        mean, square = (symgraph.shared(np.zeros_like(parameter.get_value())) for _ in range(2))
        updates[mean] = 0.9 * mean + 0.1 * gradient
        updates[square] = 0.99 * square + 0.01 * gradient**2
        spread = T.sqrt(updates[square] / (1 - 0.99**steps)) + 1e-8
        updates[parameter] = parameter - rate * updates[mean] / (1 - 0.9**steps) / spread
    return updates


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--digits", type=int, default=5, help="in training; the test has numbers twice as long")
    parser.add_argument("--width", type=int, default=64, help="the number of hidden units")
    args = parser.parse_args()

    symgraph.config.floatX = "float32"
    rng = np.random.default_rng(0)
    digits, sums = T.itensor3("digits"), T.imatrix("sums")
    scores, parameters = lstm(digits, args.width, rng)
    loss = T.nnet.categorical_crossentropy(T.nnet.softmax(scores.reshape((-1, 10))), sums.flatten()).mean()
    train = symgraph.function([digits, sums], loss, updates=adam(loss, parameters), name="train")
    add = symgraph.function([digits], scores.argmax(axis=2), name="add")

    for step in range(1, args.steps + 1):
        cost = train(*problems(args.digits, BATCH, rng))
        if step % 100 == 0:
            print(f"step {step}: loss {cost:.4f}")

    questions, truth = problems(2 * args.digits, 1000, rng)
    answers = add(questions)
    a, b, total = (int("".join(map(str, places[::-1]))) for places in (*questions[:, 0].T, answers[:, 0]))
    print(f"The network says that {a} + {b} = {total}.")
    print(f"Exactly right: {(answers == truth).all(axis=0).mean():.1%} of 1000 sums of {2 * args.digits} digits.")


if __name__ == "__main__":
    main()
