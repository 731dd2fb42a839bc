"""Convolution and deconvolution: one matrix product, after unfolding or before folding."""

import math

import numpy

from catenary._autograd.type_check import invalid
from catenary._autograd.variable import Variable
from catenary.functions._casting import SINGLE, as_dtype
from catenary.functions._operands import Operand, check_groups, check_same_dtype, typed
from catenary.functions._products import MatMul
from catenary.functions._reduction import summed
from catenary.functions._shape import Transpose, reshaped
from catenary.functions._windows import (
    Fold,
    Lengths,
    OutSize,
    Packed,
    Unfold,
    channels_first,
    channels_last,
    images,
    settings,
    windows_from,
    windows_over,
)


def _weight(name: str, x: Variable, W: Operand) -> Variable:
    W = typed(name, W, role="W")
    if W.ndim != x.ndim:
        raise invalid(name, f"W, of shape {W.shape}, must have {x.ndim} axes, as x does")
    return W


def _check_channels(name: str, x: Variable, expected: int) -> None:
    if x.shape[1] != expected:
        raise invalid(name, f"x has {x.shape[1]} channels but W expects {expected}")


def _working(x: Variable, W: Variable) -> tuple[Variable, Variable]:
    """Both with their channels last, in one dtype of at least single precision."""
    dtype = numpy.result_type(SINGLE, x.dtype, W.dtype)
    return channels_last(as_dtype(x, dtype)), channels_last(as_dtype(W, dtype))


def _groups_apart(pixels: Variable, groups: int) -> Variable:
    """Each group of channels as a batch of its own, one batch after another."""
    if groups == 1:
        return pixels
    batch, *space, channels = pixels.shape
    split = reshaped(pixels, (batch * math.prod(space), groups, channels // groups))
    return reshaped(Transpose((1, 0, 2))(split), (groups * batch, *space, channels // groups))


def _groups_together(pixels: Variable, groups: int) -> Variable:
    """The inverse of `_groups_apart`."""
    if groups == 1:
        return pixels
    count, *space, channels = pixels.shape
    split = reshaped(pixels, (groups, count // groups * math.prod(space), channels))
    return reshaped(Transpose((1, 0, 2))(split), (count // groups, *space, groups * channels))


def _matrices(x: Variable, groups: int, rows: int, columns: int) -> Variable:
    return reshaped(x, (rows, columns) if groups == 1 else (groups, rows, columns))


def _finished(name: str, x: Variable, y: Variable, b: Operand | None) -> Variable:
    """`y`, which has its channels last, with the bias, and in the layout and dtype of `x`."""
    if b is not None:
        b = typed(name, b, role="b")
        if b.shape != y.shape[-1:]:
            raise invalid(name, f"W has {y.shape[-1]} outputs but b has the shape {b.shape}")
        if name.lower().endswith("2d"):  # as in Chainer, whose other ranks take any float
            check_same_dtype(name, x, b)
        y = y + as_dtype(b, y.dtype)
    return channels_first(as_dtype(y, x.dtype))


def convolve(
    name: str,
    ndim: int | None,
    x: Operand,
    W: Operand,
    b: Operand | None,
    stride: Lengths,
    pad: Lengths,
    cover_all: bool,
    dilate: Lengths,
    groups: int,
) -> Variable:
    """`convolution_nd`, as the function `name` of `ndim` axes of space."""
    x = images(name, x, ndim)
    W = _weight(name, x, W)
    outputs, inputs, *kernel = W.shape
    groups = check_groups(name, groups, output=outputs)
    _check_channels(name, x, inputs * groups)
    given = settings(name, len(kernel), kernel, stride, pad, dilate)
    by_channel = inputs == 1 and outputs == groups > 1
    windows = windows_over(name, x, given, cover_all, taps_first=by_channel)
    batch, taps, places = len(x), math.prod(kernel), math.prod(windows.count)

    pixels, W = _working(x, W)
    if by_channel:  # the products would each have one column
        W = Packed()(Transpose((1, 2, 0))(reshaped(W, (groups, taps, 1))))
        W = reshaped(W, (*kernel, *[1] * len(kernel), groups))
        y = summed(Unfold(windows)(pixels) * W, tuple(range(1, 1 + len(kernel))))
        return _finished(name, x, Packed()(y), b)
    patches = Unfold(windows)(_groups_apart(pixels, groups))
    patches = _matrices(patches, groups, batch * places, taps * inputs)
    y = MatMul(False, True)(patches, _matrices(W, groups, outputs // groups, taps * inputs))
    y = reshaped(y, (groups * batch, *windows.count, outputs // groups))
    return _finished(name, x, _groups_together(y, groups), b)


def deconvolve(
    name: str,
    ndim: int | None,
    x: Operand,
    W: Operand,
    b: Operand | None,
    stride: Lengths,
    pad: Lengths,
    outsize: OutSize,
    dilate: Lengths,
    groups: int,
) -> Variable:
    """`deconvolution_nd`, as the function `name` of `ndim` axes of space."""
    x = images(name, x, ndim)
    W = _weight(name, x, W)
    inputs, outputs, *kernel = W.shape
    _check_channels(name, x, inputs)
    groups = check_groups(name, groups, input=inputs)
    given = settings(name, len(kernel), kernel, stride, pad, dilate)
    windows = windows_from(name, x, given, outsize, False, allowed=(False, True))
    rows, taps = len(x) * math.prod(windows.count), math.prod(kernel)

    pixels, W = _working(x, W)
    pixels = _matrices(_groups_apart(pixels, groups), groups, rows, inputs // groups)
    patches = MatMul(False, False)(pixels, _matrices(W, groups, inputs // groups, taps * outputs))
    patches = reshaped(patches, (groups * len(x), *windows.count, *kernel, outputs))
    return _finished(name, x, _groups_together(Fold(windows)(patches), groups), b)


def convolution_nd(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: Lengths = 1,
    pad: Lengths = 0,
    cover_all: bool = False,
    dilate: Lengths = 1,
    groups: int = 1,
) -> Variable:
    """Slide kernels over `x`, without flipping them. The result has the dtype of `x`.

    With one axis of space and one group, `y[n, o, i]` is `b[o]` plus the sum over `c` and `j` of
    `W[o, c, j] * x[n, c, i * stride + j * dilate - pad]`. `utils.get_conv_outsize` counts the `i`.

    Args:
        x: The inputs, of shape (batch, channels, *space).
        W: The kernels, of shape (outputs, channels / groups, *kernel).
        b: The bias, of shape (outputs,).
        stride: The step between windows. It, `pad` and `dilate` may each differ by axis.
        pad: The zeros on each side of `x`.
        cover_all: Add a last window that sticks out, if the others leave something uncovered.
        dilate: The step between the taps of a kernel.
        groups: Split the channels and the outputs into this many groups that do not mix.

    >>> convolution_nd(numpy.array([[[1.0, 4.0, 9.0]]]), numpy.array([[[-1.0, 1.0]]]))
    variable([[[3., 5.]]])
    """
    return convolve("convolution_nd", None, x, W, b, stride, pad, cover_all, dilate, groups)


def convolution_1d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: Lengths = 1,
    pad: Lengths = 0,
    cover_all: bool = False,
    dilate: Lengths = 1,
    groups: int = 1,
) -> Variable:
    """`convolution_nd` of an `x` of shape (batch, channels, length)."""
    return convolve("convolution_1d", 1, x, W, b, stride, pad, cover_all, dilate, groups)


def convolution_2d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: Lengths = 1,
    pad: Lengths = 0,
    cover_all: bool = False,
    *,
    dilate: Lengths = 1,
    groups: int = 1,
) -> Variable:
    """`convolution_nd` of an `x` of shape (batch, channels, height, width)."""
    return convolve("convolution_2d", 2, x, W, b, stride, pad, cover_all, dilate, groups)


def convolution_3d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: Lengths = 1,
    pad: Lengths = 0,
    cover_all: bool = False,
    dilate: Lengths = 1,
    groups: int = 1,
) -> Variable:
    """`convolution_nd` of an `x` of shape (batch, channels, depth, height, width)."""
    return convolve("convolution_3d", 3, x, W, b, stride, pad, cover_all, dilate, groups)


def dilated_convolution_2d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: Lengths = 1,
    pad: Lengths = 0,
    dilate: Lengths = 1,
    cover_all: bool = False,
) -> Variable:
    """`convolution_2d` with one group, and with `dilate` among the positional arguments."""
    return convolve("dilated_convolution_2d", 2, x, W, b, stride, pad, cover_all, dilate, 1)


def depthwise_convolution_2d(
    x: Operand, W: Operand, b: Operand | None = None, stride: Lengths = 1, pad: Lengths = 0
) -> Variable:
    """`convolution_2d` of each channel by itself.

    `W` has the shape (multiplier, channels, height, width), and `W[m, c]` makes the output channel
    `c * multiplier + m`.
    """
    name = "depthwise_convolution_2d"
    x = images(name, x, 2)
    W = _weight(name, x, W)
    multiplier, channels, *kernel = W.shape
    _check_channels(name, x, channels)
    W = reshaped(Transpose((1, 0, 2, 3))(W), (channels * multiplier, 1, *kernel))
    return convolve(name, 2, x, W, b, stride, pad, False, 1, channels)


def deconvolution_nd(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: Lengths = 1,
    pad: Lengths = 0,
    outsize: OutSize = None,
    dilate: Lengths = 1,
    groups: int = 1,
) -> Variable:
    """The transpose of `convolution_nd`: each input adds a multiple of a kernel to the result.

    Args:
        x: The inputs, of shape (batch, channels, *space).
        W: The kernels, of shape (channels, outputs / groups, *kernel).
        b: The bias, of shape (outputs,).
        stride: The step in the result between neighbouring inputs.
        pad: How much is cut from each side of the result.
        outsize: The lengths of the result: any that the convolution, with or without `cover_all`,
            takes to those of `x`. By default `utils.get_deconv_outsize` gives them.
        dilate: The step between the taps of a kernel.
        groups: Split the channels and the outputs into this many groups that do not mix.

    >>> deconvolution_nd(numpy.array([[[1.0, 5.0]]]), numpy.ones((1, 1, 3)), stride=2)
    variable([[[1., 1., 6., 5., 5.]]])
    """
    return deconvolve("deconvolution_nd", None, x, W, b, stride, pad, outsize, dilate, groups)


def deconvolution_1d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: Lengths = 1,
    pad: Lengths = 0,
    outsize: OutSize = None,
    dilate: Lengths = 1,
    groups: int = 1,
) -> Variable:
    """`deconvolution_nd` of an `x` of shape (batch, channels, length)."""
    return deconvolve("deconvolution_1d", 1, x, W, b, stride, pad, outsize, dilate, groups)


def deconvolution_2d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: Lengths = 1,
    pad: Lengths = 0,
    outsize: OutSize = None,
    *,
    dilate: Lengths = 1,
    groups: int = 1,
) -> Variable:
    """`deconvolution_nd` of an `x` of shape (batch, channels, height, width)."""
    return deconvolve("deconvolution_2d", 2, x, W, b, stride, pad, outsize, dilate, groups)


def deconvolution_3d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: Lengths = 1,
    pad: Lengths = 0,
    outsize: OutSize = None,
    dilate: Lengths = 1,
    groups: int = 1,
) -> Variable:
    """`deconvolution_nd` of an `x` of shape (batch, channels, depth, height, width)."""
    return deconvolve("deconvolution_3d", 3, x, W, b, stride, pad, outsize, dilate, groups)
