"""Bilinear enlargement of images. `abstract_conv` exports it, since that is where Theano has it."""

from __future__ import annotations

from typing import Any

from symgraph.graph import Variable
from symgraph.ops.scalar.casts import cast
from symgraph.ops.views import iota, length_of
from symgraph.tensor.creation import arange
from symgraph.tensor.elemwise import abs_, as_float, clip
from symgraph.tensor.nnet.sliding import with_rank
from symgraph.tensor.products import outer
from symgraph.tensor.shapes import shape_padright
from symgraph.tensor.subtensor import take

__all__: list[str] = []


def bilinear_kernel_1D(ratio: Any, normalize: bool = True) -> Variable:
    """1, 2, ..., ratio, ..., 2, 1, divided by `ratio` if `normalize`.

    Parameters
    ----------
    ratio
        The whole factor of enlargement.
    normalize
        Whether the largest value is 1.
    """
    kernel = cast(ratio - abs_(arange(1 - ratio, ratio)), "floatX")
    return kernel / cast(ratio, "floatX") if normalize else kernel


def bilinear_kernel_2D(ratio: Any, normalize: bool = True) -> Variable:
    """The outer product of `bilinear_kernel_1D` with itself.

    Parameters
    ----------
    ratio
        The whole factor of enlargement.
    normalize
        Whether the largest value is 1.
    """
    kernel = bilinear_kernel_1D(ratio, normalize)
    return outer(kernel, kernel)


def bilinear_upsampling(
    input: Any,
    ratio: Any = None,
    frac_ratio: Any = None,
    batch_size: Any = None,
    num_input_channels: Any = None,
    use_1D_kernel: bool = True,
) -> Variable:
    """Images enlarged by a whole `ratio`, by linear interpolation between pixels. The edges are repeated.

    Parameters
    ----------
    input
        The batch of inputs, laid out as (batch, channels, ...).
    ratio
        The whole factor of enlargement.
    frac_ratio
        Not supported, and must be None.
    batch_size, num_input_channels, use_1D_kernel
        Hints for Theano, which are ignored.
    """
    if ratio is None or frac_ratio is not None:
        raise NotImplementedError("bilinear_upsampling needs a whole `ratio`. For p / q, upsample by p and slice by q.")
    x = as_float(with_rank(input, 4, "batch, channels, rows, columns"))
    for axis in (2, 3):
        length = length_of(x, axis)
        # Each output's distance from the first pixel, in steps of the output.
        distance = clip(iota(length * ratio) - (ratio - 1) // 2, 0, (length - 1) * ratio)
        share = shape_padright(cast(distance % ratio, x.dtype) / cast(ratio, x.dtype), 3 - axis)
        x = take(x, distance // ratio, axis) * (1 - share) + take(x, -(-distance // ratio), axis) * share
    return x
