"""Pooling, and convolution without channels."""

from symgraph.tensor.signal import conv, downsample, pool

__all__ = ["conv", "downsample", "pool"]
