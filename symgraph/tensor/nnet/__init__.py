"""Building blocks of neural networks."""

# ruff: noqa: F403
from symgraph.tensor.nnet import nnet
from symgraph.tensor.nnet.nnet import *

__all__ = [*nnet.__all__]
