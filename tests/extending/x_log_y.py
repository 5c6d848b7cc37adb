"""A scalar function of two arguments, added in one file."""

import numpy as np

import symgraph.tensor as T
from symgraph import extend

x_log_y = extend.define(
    "x_log_y",
    2,
    lambda x, y: x * np.log(y),
    "$0 * sg_log$f($1)",
    derivative=lambda g, z, x, y: [g * T.log(y), g * x / y],
    arguments=[extend.Argument("piecewise"), extend.Argument("piecewise", domain=(0, np.inf), poles=(0,))],
    cost=21,
)


@extend.rule(x_log_y, phase="stabilize")
def show_the_logarithm(node):
    """Where y is computed, as by a softmax, the stability rules may know a better way to its logarithm."""
    x, y = node.inputs
    return x * T.log(y) if y.owner is not None else None
