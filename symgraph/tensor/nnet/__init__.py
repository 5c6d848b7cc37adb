"""Building blocks of neural networks."""

# ruff: noqa: F403
from symgraph.tensor.nnet import abstract_conv, bn, conv, conv3d2d, neighbours, nnet
from symgraph.tensor.nnet.abstract_conv import conv2d, conv2d_transpose, conv3d, separable_conv2d
from symgraph.tensor.nnet.bn import batch_normalization
from symgraph.tensor.nnet.nnet import *

__all__ = [
    "abstract_conv", "bn", "conv", "conv3d2d", "neighbours", "nnet",
    "batch_normalization", "conv2d", "conv2d_transpose", "conv3d", "separable_conv2d",
]  # fmt: skip
__all__ += nnet.__all__
