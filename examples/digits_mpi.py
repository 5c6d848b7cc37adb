"""Train the network of digits.py on several ranks: mpiexec -n 2 python examples/digits_mpi.py

Each rank takes a part of every batch, so the result is that of one process, up to rounding. With --spoil and
SYMGRAPH_FLAGS=mode=nanguard, the last rank is given a NaN, and every rank reports it.

The data is by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository, under CC BY 4.0.
"""

import argparse

import numpy as np
from digits import load, network

import symgraph
import symgraph.tensor as T
from symgraph.distributed import all_reduce, broadcast, rank, size

BATCH = 64  # over all ranks


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--width", type=int, default=256, help="the number of hidden units")
    parser.add_argument("--spoil", action="store_true", help="put a NaN in the last rank's images")
    args = parser.parse_args()
    if size() > BATCH or args.width < 1:
        parser.error(f"there can be at most {BATCH} ranks, and --width must be at least 1")

    symgraph.config.floatX = "float32"
    rng = np.random.default_rng(0)  # the same on every rank, so that all shuffle alike
    (images, labels), (test_images, test_labels) = load(1797, rng)
    if args.spoil and rank() == size() - 1:
        images[:, 20] = np.nan

    x, y = T.matrix("images"), T.ivector("labels")
    loss, prediction, parameters = network(x, y, args.width, rng)
    broadcast(parameters)
    # Weighted by the part's size, since the ranks may not divide the batch evenly.
    part = loss * y.shape[0].astype("float32") / BATCH
    total, *gradients = all_reduce([part, *T.grad(part, parameters)])
    updates = [(p, p - 0.3 * gradient) for p, gradient in zip(parameters, gradients, strict=True)]
    train = symgraph.function([x, y], total, updates=updates, name="train")

    for epoch in range(1, args.epochs + 1):
        batches = rng.permutation(len(labels))[: len(labels) // BATCH * BATCH].reshape(-1, BATCH)
        losses = [train(images[own], labels[own]) for own in batches[:, rank() :: size()]]
        if rank() == 0 and epoch % 5 == 0:
            print(f"Epoch {epoch}: loss {np.mean(losses):.4f}")

    if rank() == 0:  # a function without all_reduce may be called by one rank alone
        predict = symgraph.function([x], prediction, name="predict")
        accuracy = np.mean(predict(test_images) == test_labels)
        print(f"Ranks: {size()}. Held-out accuracy: {accuracy:.1%} of {len(test_labels)} digits.")


if __name__ == "__main__":
    main()
