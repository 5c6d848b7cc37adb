"""Train a convolutional network on handwritten digits.

The data is the copy of "Optical Recognition of Handwritten Digits" that ships with scikit-learn: 1,797 images of
8 by 8 pixels, by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository, under CC BY 4.0.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

import symgraph
import symgraph.tensor as T
from symgraph.tensor.signal.pool import pool_2d

BATCH = 32


def weights(shape, fan_in, name, rng):
    return symgraph.shared(rng.normal(0, np.sqrt(2 / fan_in), shape).astype("float32"), name)


def network(images, channels, rng):
    """Two rounds of convolution and pooling take 8 by 8 pixels to 2 by 2. Gives probabilities and parameters."""
    x, parameters = images, []
    for depth, (before, after) in enumerate([(1, channels), (channels, 2 * channels)]):
        filters = weights((after, before, 3, 3), 9 * before, f"filters{depth}", rng)
        bias = symgraph.shared(np.zeros(after, "float32"), f"bias{depth}")
        x = T.nnet.conv2d(x, filters, border_mode="half") + bias.dimshuffle("x", 0, "x", "x")
        x = pool_2d(T.nnet.relu(x), (2, 2), ignore_border=True)
        parameters += [filters, bias]
    readout = weights((8 * channels, 10), 8 * channels, "readout", rng)
    return T.nnet.softmax(T.dot(x.flatten(2), readout)), [*parameters, readout]


def momentum(loss, parameters, rate=0.03):
    updates = {}
    for parameter, gradient in zip(parameters, T.grad(loss, parameters), strict=True):
        velocity = symgraph.shared(np.zeros_like(parameter.get_value()))
        updates[velocity] = 0.9 * velocity - rate * gradient
        updates[parameter] = parameter + updates[velocity]
    return updates


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--channels", type=int, default=16, help="of the first convolution")
    args = parser.parse_args()

    symgraph.config.floatX = "float32"
    rng = np.random.default_rng(0)
    pixels, digits = load_digits(return_X_y=True)
    pixels, digits = (pixels / 16).reshape(-1, 1, 8, 8).astype("float32"), digits.astype("int32")
    held_out, training = np.split(rng.permutation(len(digits)), [len(digits) // 5])

    images, labels = T.tensor4("images"), T.ivector("labels")
    probabilities, parameters = network(images, args.channels, rng)
    loss = T.nnet.categorical_crossentropy(probabilities, labels).mean()
    train = symgraph.function([images, labels], loss, updates=momentum(loss, parameters), name="train")
    accuracy = symgraph.function([images, labels], T.eq(probabilities.argmax(axis=1), labels).mean())

    for epoch in range(1, args.epochs + 1):
        batches = rng.permutation(training)[: len(training) // BATCH * BATCH].reshape(-1, BATCH)
        print(f"epoch {epoch}: loss {np.mean([train(pixels[rows], digits[rows]) for rows in batches]):.4f}")
    print(f"Held-out accuracy: {accuracy(pixels[held_out], digits[held_out]):.1%} of {len(held_out)} digits.")


if __name__ == "__main__":
    main()
