"""Theano's interface to convolution. Shapes that are passed as hints are not needed, and are ignored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from symgraph.graph import Variable
from symgraph.tensor.nnet.convolution import Convolution
from symgraph.tensor.nnet.upsampling import bilinear_kernel_1D, bilinear_kernel_2D, bilinear_upsampling

__all__ = [
    "conv2d", "conv2d_transpose", "conv2d_grad_wrt_inputs", "conv2d_grad_wrt_weights", "separable_conv2d",
    "conv3d", "conv3d_grad_wrt_inputs", "conv3d_grad_wrt_weights", "separable_conv3d", "causal_conv1d",
    "AbstractConv2d", "AbstractConv2d_gradInputs", "AbstractConv2d_gradWeights",
    "AbstractConv3d", "AbstractConv3d_gradInputs", "AbstractConv3d_gradWeights",
    "get_conv_output_shape", "get_conv_shape_1axis", "bilinear_upsampling", "bilinear_kernel_1D", "bilinear_kernel_2D",
]  # fmt: skip


class _Configured:
    """A convolution's options, to be called on tensors."""

    convdim: int

    def __init__(
        self,
        imshp: Any = None,
        kshp: Any = None,
        border_mode: Any = "valid",
        subsample: Any = None,
        filter_flip: bool = True,
        filter_dilation: Any = None,
        num_groups: int = 1,
        unshared: bool = False,
    ) -> None:
        self.imshp, self.kshp, self.unshared = imshp, kshp, unshared
        self.convolution = Convolution(self.convdim, border_mode, subsample, filter_dilation, filter_flip, num_groups)

    def _require_shared(self) -> None:
        if self.unshared:
            raise NotImplementedError("For the gradient of an unshared convolution, use grad on conv2d.")


class _Forward(_Configured):
    def __call__(self, img: Any, kern: Any) -> Variable:
        return self.convolution.forward_unshared(img, kern) if self.unshared else self.convolution.forward(img, kern)


class _GradInputs(_Configured):
    def __call__(self, kern: Any, topgrad: Any, shape: Any, add_assert_shape: bool = True) -> Variable:
        self._require_shared()
        return self.convolution.to_images(kern, topgrad, shape)


class _GradWeights(_Configured):
    def __call__(self, img: Any, topgrad: Any, shape: Any, add_assert_shape: bool = True) -> Variable:
        self._require_shared()
        return self.convolution.to_filters(img, topgrad, shape)


class AbstractConv2d(_Forward):
    """Called with (images, filters).

    Parameters
    ----------
    imshp, kshp
        Hints for Theano, which are ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    unshared
        Whether each position has filters of its own.
    """

    convdim = 2


class AbstractConv2d_gradInputs(_GradInputs):
    """Called with (filters, output gradient, the images' last 2 lengths).

    Parameters
    ----------
    imshp, kshp
        Hints for Theano, which are ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    unshared
        Whether each position has filters of its own.
    """

    convdim = 2


class AbstractConv2d_gradWeights(_GradWeights):
    """Called with (images, output gradient, the filters' last 2 lengths).

    Parameters
    ----------
    imshp, kshp
        Hints for Theano, which are ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    unshared
        Whether each position has filters of its own.
    """

    convdim = 2


class AbstractConv3d(_Forward):
    """Called with (images, filters).

    Parameters
    ----------
    imshp, kshp
        Hints for Theano, which are ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    unshared
        Whether each position has filters of its own.
    """

    convdim = 3


class AbstractConv3d_gradInputs(_GradInputs):
    """Called with (filters, output gradient, the images' last 3 lengths).

    Parameters
    ----------
    imshp, kshp
        Hints for Theano, which are ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    unshared
        Whether each position has filters of its own.
    """

    convdim = 3


class AbstractConv3d_gradWeights(_GradWeights):
    """Called with (images, output gradient, the filters' last 3 lengths).

    Parameters
    ----------
    imshp, kshp
        Hints for Theano, which are ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    unshared
        Whether each position has filters of its own.
    """

    convdim = 3


def conv2d(
    input: Any,
    filters: Any,
    input_shape: Any = None,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    filter_flip: bool = True,
    image_shape: Any = None,
    filter_dilation: Any = (1, 1),
    num_groups: int = 1,
    unshared: bool = False,
) -> Variable:
    """Convolves (batch, channels, rows, columns) with (output channels, channels / num_groups, rows, columns).

    `border_mode` is "valid", "full", "half", or the padding: one integer, or an integer or a pair for each axis.
    With `filter_flip=False` this is a cross-correlation.

    Parameters
    ----------
    input
        The batch of inputs, laid out as (batch, channels, ...).
    filters
        The filters, laid out as (output channels, input channels / num_groups, ...).
    input_shape, filter_shape, image_shape
        Hints for Theano, which are ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    unshared
        Whether each position has filters of its own.

    Examples
    --------
    >>> T.nnet.conv2d(np.ones((1, 3, 8, 8)), np.ones((5, 3, 3, 3))).eval().shape
    (1, 5, 6, 6)
    """
    options = (border_mode, subsample, filter_flip, filter_dilation, num_groups, unshared)
    return AbstractConv2d(input_shape, filter_shape, *options)(input, filters)


def conv3d(
    input: Any,
    filters: Any,
    input_shape: Any = None,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1, 1),
    filter_flip: bool = True,
    filter_dilation: Any = (1, 1, 1),
    num_groups: int = 1,
) -> Variable:
    """`conv2d` with one more axis.

    Parameters
    ----------
    input
        The batch of inputs, laid out as (batch, channels, ...).
    filters
        The filters, laid out as (output channels, input channels / num_groups, ...).
    input_shape, filter_shape
        Hints for Theano, which are ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    """
    return Convolution(3, border_mode, subsample, filter_dilation, filter_flip, num_groups).forward(input, filters)


def conv2d_grad_wrt_inputs(
    output_grad: Any,
    filters: Any,
    input_shape: Any,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    filter_flip: bool = True,
    filter_dilation: Any = (1, 1),
    num_groups: int = 1,
) -> Variable:
    """The gradient of `conv2d` for an input of `input_shape`, of which only the last 2 lengths are read.

    Parameters
    ----------
    output_grad
        The gradient for the convolution's output.
    filters
        The filters, laid out as (output channels, input channels / num_groups, ...).
    input_shape
        The shape of the result.
    filter_shape
        A hint for Theano, which is ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    """
    convolution = Convolution(2, border_mode, subsample, filter_dilation, filter_flip, num_groups)
    return convolution.to_images(filters, output_grad, input_shape[-2:])


def conv2d_grad_wrt_weights(
    input: Any,
    output_grad: Any,
    filter_shape: Any,
    input_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    filter_flip: bool = True,
    filter_dilation: Any = (1, 1),
    num_groups: int = 1,
) -> Variable:
    """The gradient of `conv2d` for filters of `filter_shape`, of which only the last 2 lengths are read.

    Parameters
    ----------
    input
        The batch of inputs, laid out as (batch, channels, ...).
    output_grad
        The gradient for the convolution's output.
    filter_shape
        The shape of the result.
    input_shape
        A hint for Theano, which is ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    """
    convolution = Convolution(2, border_mode, subsample, filter_dilation, filter_flip, num_groups)
    return convolution.to_filters(input, output_grad, filter_shape[-2:])


def separable_conv2d(
    input: Any,
    depthwise_filters: Any,
    pointwise_filters: Any,
    num_channels: int,
    input_shape: Any = None,
    depthwise_filter_shape: Any = None,
    pointwise_filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    filter_flip: bool = True,
    filter_dilation: Any = (1, 1),
) -> Variable:
    """A convolution of each channel by itself, then one that mixes the channels.

    Parameters
    ----------
    input
        The batch of inputs, laid out as (batch, channels, ...).
    depthwise_filters
        Filters of shape (channels * multiplier, 1, ...).
    pointwise_filters
        Filters of shape (output channels, channels * multiplier, 1, ...).
    num_channels
        The number of input channels.
    input_shape, depthwise_filter_shape, pointwise_filter_shape
        Hints for Theano, which are ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    """
    depthwise = Convolution(2, border_mode, subsample, filter_dilation, filter_flip, num_channels)
    return conv2d(depthwise.forward(input, depthwise_filters), pointwise_filters, filter_flip=filter_flip)


def conv3d_grad_wrt_inputs(
    output_grad: Any,
    filters: Any,
    input_shape: Any,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1, 1),
    filter_flip: bool = True,
    filter_dilation: Any = (1, 1, 1),
    num_groups: int = 1,
) -> Variable:
    """The gradient of `conv3d` for an input of `input_shape`, of which only the last 3 lengths are read.

    Parameters
    ----------
    output_grad
        The gradient for the convolution's output.
    filters
        The filters, laid out as (output channels, input channels / num_groups, ...).
    input_shape
        The shape of the result.
    filter_shape
        A hint for Theano, which is ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    """
    convolution = Convolution(3, border_mode, subsample, filter_dilation, filter_flip, num_groups)
    return convolution.to_images(filters, output_grad, input_shape[-3:])


def conv3d_grad_wrt_weights(
    input: Any,
    output_grad: Any,
    filter_shape: Any,
    input_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1, 1),
    filter_flip: bool = True,
    filter_dilation: Any = (1, 1, 1),
    num_groups: int = 1,
) -> Variable:
    """The gradient of `conv3d` for filters of `filter_shape`, of which only the last 3 lengths are read.

    Parameters
    ----------
    input
        The batch of inputs, laid out as (batch, channels, ...).
    output_grad
        The gradient for the convolution's output.
    filter_shape
        The shape of the result.
    input_shape
        A hint for Theano, which is ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    """
    convolution = Convolution(3, border_mode, subsample, filter_dilation, filter_flip, num_groups)
    return convolution.to_filters(input, output_grad, filter_shape[-3:])


def separable_conv3d(
    input: Any,
    depthwise_filters: Any,
    pointwise_filters: Any,
    num_channels: int,
    input_shape: Any = None,
    depthwise_filter_shape: Any = None,
    pointwise_filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1, 1),
    filter_flip: bool = True,
    filter_dilation: Any = (1, 1, 1),
) -> Variable:
    """A convolution of each channel by itself, then one that mixes the channels.

    Parameters
    ----------
    input
        The batch of inputs, laid out as (batch, channels, ...).
    depthwise_filters
        Filters of shape (channels * multiplier, 1, ...).
    pointwise_filters
        Filters of shape (output channels, channels * multiplier, 1, ...).
    num_channels
        The number of input channels.
    input_shape, depthwise_filter_shape, pointwise_filter_shape
        Hints for Theano, which are ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    """
    depthwise = Convolution(3, border_mode, subsample, filter_dilation, filter_flip, num_channels)
    return conv3d(depthwise.forward(input, depthwise_filters), pointwise_filters, filter_flip=filter_flip)


def conv2d_transpose(
    input: Any,
    filters: Any,
    output_shape: Any,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    input_dilation: Any = (1, 1),
    filter_flip: bool = True,
    filter_dilation: Any = (1, 1),
    num_groups: int = 1,
) -> Variable:
    """The transpose of the `conv2d` that takes `output_shape` to the shape of `input`, with stride `input_dilation`.

    Parameters
    ----------
    input
        The batch of inputs, laid out as (batch, channels, ...).
    filters
        The filters of the convolution that is transposed.
    output_shape
        The shape of the result.
    filter_shape
        A hint for Theano, which is ignored.
    border_mode
        "valid", "full", "half", or the amount of padding.
    input_dilation
        The strides of the convolution that is transposed.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    """
    convolution = Convolution(2, border_mode, input_dilation, filter_dilation, filter_flip, num_groups)
    return convolution.to_images(filters, input, output_shape[-2:])


def causal_conv1d(
    input: Any,
    filters: Any,
    filter_shape: Any,
    input_shape: Any = None,
    subsample: int = 1,
    filter_flip: bool = True,
    filter_dilation: int = 1,
    num_groups: int = 1,
) -> Variable:
    """A convolution of (batch, channels, time) in which no output depends on a later input.

    Parameters
    ----------
    input
        The batch of inputs, laid out as (batch, channels, ...).
    filters
        The filters, laid out as (output channels, input channels / num_groups, ...).
    filter_shape
        The shape of the filters, whose last length sets the padding.
    input_shape
        A hint for Theano, which is ignored.
    subsample
        The strides.
    filter_flip
        Whether the filters are reversed. False gives a cross-correlation, as in PyTorch.
    filter_dilation
        The spacing of the filters' cells.
    num_groups
        The number of groups of channels that are convolved apart.
    """
    border = [((filter_shape[2] - 1) * filter_dilation, 0)]
    return Convolution(1, border, subsample, filter_dilation, filter_flip, num_groups).forward(input, filters)


def get_conv_shape_1axis(
    image_shape: Any, kernel_shape: Any, border_mode: Any, subsample: int, dilation: int = 1
) -> Any:
    """The output's length along one axis, or None if the image's or the filter's is None.

    Parameters
    ----------
    image_shape, kernel_shape
        The lengths of the image and of the filter.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    dilation
        The spacing of the filters' cells.
    """
    convolution = Convolution(1, border_mode if isinstance(border_mode, str) else [border_mode], subsample, dilation)
    if image_shape is None or kernel_shape is None:
        return None
    ((before, after),) = convolution.margins([kernel_shape])
    return (image_shape + before + after - (kernel_shape - 1) * dilation - 1) // subsample + 1


def get_conv_output_shape(
    image_shape: Any, kernel_shape: Any, border_mode: Any, subsample: Sequence[int], filter_dilation: Any = None
) -> tuple[Any, ...]:
    """The shape of a convolution's output. Lengths may be ints, variables, or None for unknown.

    Parameters
    ----------
    image_shape, kernel_shape
        The shapes of the input and of the filters.
    border_mode
        "valid", "full", "half", or the amount of padding.
    subsample
        The strides.
    filter_dilation
        The spacing of the filters' cells.
    """
    rank = len(subsample)
    convolution = Convolution(rank, border_mode, subsample, filter_dilation)
    borders = [convolution.border] * rank if isinstance(convolution.border, str) else convolution.border
    lengths = [
        get_conv_shape_1axis(image_shape[2 + axis], kernel_shape[axis - rank], borders[axis], subsample[axis], dilation)
        for axis, dilation in enumerate(convolution.dilations)
    ]
    return (image_shape[0], kernel_shape[0], *lengths)
