"""One pixel is NaN, and it passes through a convolution, a rectifier and pooling before it shows."""

import numpy as np

import symgraph
import symgraph.tensor as T

PHASE = "input"
CULPRIT = "images"
CAUSE = "The argument images holds a NaN at [1, 0, 4, 3]."


def run():
    from symgraph.tensor.signal.pool import pool_2d

    filters = symgraph.shared(np.linspace(-1, 1, 18, dtype="float32").reshape(2, 1, 3, 3), name="filters")
    images = T.ftensor4("images")
    maps = T.nnet.relu(T.nnet.conv2d(images, filters, border_mode="half"))
    cost = pool_2d(maps, (2, 2), ignore_border=True).mean()
    step = symgraph.function([images], [], updates=[(filters, filters - 0.1 * T.grad(cost, filters))])
    batch = np.ones((2, 1, 6, 6), "float32")
    batch[1, 0, 4, 3] = np.nan
    return step(batch)
