"""Train a classifier on handwritten digits, then watch the guard explain an optimiser that makes NaN.

The data is the copy of "Optical Recognition of Handwritten Digits" that ships with scikit-learn: 1,797 images of
8 by 8 pixels, by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository, under CC BY 4.0.
"""

import argparse
import sys

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import symgraph
import symgraph.tensor as T

BATCH = 32


def load(count, rng):
    """Images and labels: four fifths to train on, and one fifth held out."""
    images, labels = load_digits(return_X_y=True)
    order = rng.permutation(len(labels))[:count]
    images, labels = (images[order] / 16).astype("float32"), labels[order].astype("int32")
    cut = len(labels) * 4 // 5
    return (images[:cut], labels[:cut]), (images[cut:], labels[cut:])


def layer(x, inputs, outputs, name, rng):
    weights = symgraph.shared(rng.normal(0, np.sqrt(2 / inputs), (inputs, outputs)).astype("float32"), f"{name}.w")
    bias = symgraph.shared(np.zeros(outputs, "float32"), f"{name}.b")
    return T.dot(x, weights) + bias, [weights, bias]


def network(x, y, width, rng):
    hidden, first = layer(x, 64, width, "hidden", rng)
    scores, second = layer(T.nnet.relu(hidden), width, 10, "output", rng)
    # Computed as typed, this is infinite once the network is confidently wrong. symgraph rewrites it.
    loss = -T.log(T.nnet.softmax(scores))[T.arange(y.shape[0]), y].mean()
    return loss, scores.argmax(axis=1), first + second


def adadelta(loss, parameters):
    updates = {}
    for parameter, gradient in zip(parameters, T.grad(loss, parameters), strict=True):
        gradients, steps = accumulators(parameter)
        updates[gradients] = 0.95 * gradients + 0.05 * gradient**2
        step = T.sqrt((steps + 1e-6) / (updates[gradients] + 1e-6)) * gradient
        updates[steps] = 0.95 * steps + 0.05 * step**2
        updates[parameter] = parameter - step
    return updates


def adadelta_without_epsilon(loss, parameters):
    updates = {}
    for parameter, gradient in zip(parameters, T.grad(loss, parameters), strict=True):
        gradients, steps = accumulators(parameter)
        updates[gradients] = 0.95 * gradients + 0.05 * gradient**2
        step = T.sqrt(steps / updates[gradients]) * gradient
        updates[steps] = 0.95 * steps + 0.05 * step**2
        updates[parameter] = parameter - step
    return updates


def accumulators(parameter):
    """Running means of the squared gradient and of the squared step."""
    zeros = np.zeros_like(parameter.get_value())
    return [symgraph.shared(zeros, f"{parameter.name}.{name}") for name in ("gradients", "steps")]


def fit(train, images, labels, epochs, rng):
    progress = trange(epochs, desc="training", unit="epoch", file=sys.stdout)
    for _ in progress:
        order = rng.permutation(len(labels))
        batches = [order[start : start + BATCH] for start in range(0, len(order) - BATCH + 1, BATCH)]
        losses = [train(images[batch], labels[batch]) for batch in batches]
        progress.set_postfix(loss=f"{np.mean(losses):.4f}", refresh=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--images", type=int, default=1797, help="how many of the 1,797 to use")
    parser.add_argument("--width", type=int, default=256, help="the number of hidden units")
    args = parser.parse_args()
    if args.images < 2 * BATCH or args.width < 1:
        parser.error(f"--images must be at least {2 * BATCH}, and --width at least 1")

    symgraph.config.floatX = "float32"
    rng = np.random.default_rng(0)
    (images, labels), (test_images, test_labels) = load(args.images, rng)
    x, y = T.matrix("images"), T.ivector("labels")
    loss, prediction, parameters = network(x, y, args.width, rng)
    train = symgraph.function([x, y], loss, updates=adadelta(loss, parameters), name="train")
    predict = symgraph.function([x], prediction, name="predict")

    print(f"1. Training on {len(labels)} handwritten digits (Alpaydin and Kaynak, UCI, through scikit-learn).")
    for rule, origin in train.rewrites(only_stabilizing=True):
        print(f"Rewritten by {rule}: {origin.location.text.strip()}")
    fit(train, images, labels, args.epochs, rng)
    print(f"Back end: {train.target.upper() if train.source() else 'NumPy'}, {len(train.kernels())} kernels a step.")
    print(f"Held-out accuracy: {np.mean(predict(test_images) == test_labels):.1%} of {len(test_labels)} digits.")

    print("\n2. The same network under the guard, with Adadelta written without its epsilon.\n")
    updates = adadelta_without_epsilon(loss, parameters)
    broken = symgraph.function([x, y], loss, updates=updates, mode="nanguard", name="train")
    try:
        broken(images[:BATCH], labels[:BATCH])
    except symgraph.NanGuardError as error:
        print(f"NanGuardError: {error}")


if __name__ == "__main__":
    main()
