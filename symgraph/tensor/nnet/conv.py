"""Theano's older interface to convolution."""

from __future__ import annotations

from typing import Any

from symgraph.graph import Variable
from symgraph.tensor.nnet import abstract_conv

__all__ = ["conv2d"]


def conv2d(
    input: Any,
    filters: Any,
    image_shape: Any = None,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    **tuning: Any,
) -> Variable:
    """`nnet.conv2d`. Options that tuned Theano's code, such as `unroll_batch`, are ignored."""
    unknown = set(tuning) - {
        "unroll_batch",
        "unroll_kern",
        "unroll_patch",
        "version",
        "direction_hint",
        "openmp",
        "verbose",
    }
    if unknown:
        raise TypeError(f"nnet.conv.conv2d does not take {sorted(unknown)}. Use nnet.conv2d.")
    return abstract_conv.conv2d(input, filters, border_mode=border_mode, subsample=subsample)
