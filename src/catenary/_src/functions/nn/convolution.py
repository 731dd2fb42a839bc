"""Convolution and transposed convolution, each computed as one matrix product.

A convolution unfolds its input into patches (im2col) before the product. A transposed convolution
folds the patches back (col2im) after it. A tap is one position within a kernel.
"""

import math

import numpy

from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.dtypes import SINGLE
from catenary._src.functions.array.shape import Transpose, reshaped
from catenary._src.functions.linalg.products import MatMul
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.nn.windows import (
    Contiguous,
    Fold,
    Lengths,
    OutSize,
    Unfold,
    channels_first,
    channels_last,
    spatial_input,
    window_settings,
    windows_from,
    windows_over,
)
from catenary._src.functions.operands import Operand, check_groups, check_same_dtype, typed
from catenary._src.functions.reductions.reduction import summed


def _weight(name: str, x: Variable, W: Operand) -> Variable:
    W = typed(name, W, role="W")
    if W.ndim != x.ndim:
        raise invalid(name, f"W, of shape {W.shape}, must have {x.ndim} axes, as x does")
    return W


def _check_channels(name: str, x: Variable, expected: int) -> None:
    if x.shape[1] != expected:
        raise invalid(name, f"x has {x.shape[1]} channels but W expects {expected}")


def _to_compute_layout(x: Variable, W: Variable) -> tuple[Variable, Variable]:
    """Return `x` and `W` in channels-last layout, and in a common dtype of at least float32."""
    dtype = numpy.result_type(SINGLE, x.dtype, W.dtype)
    return channels_last(as_dtype(x, dtype)), channels_last(as_dtype(W, dtype))


def _split_groups(pixels: Variable, groups: int) -> Variable:
    """Move the channel groups into the batch axis, so each group is a batch of its own."""
    if groups == 1:
        return pixels
    batch, *space, channels = pixels.shape
    split = reshaped(pixels, (batch * math.prod(space), groups, channels // groups))
    return reshaped(Transpose((1, 0, 2))(split), (groups * batch, *space, channels // groups))


def _merge_groups(pixels: Variable, groups: int) -> Variable:
    """The inverse of `_split_groups`."""
    if groups == 1:
        return pixels
    count, *space, channels = pixels.shape
    split = reshaped(pixels, (groups, count // groups * math.prod(space), channels))
    return reshaped(Transpose((1, 0, 2))(split), (count // groups, *space, groups * channels))


def _matrices(x: Variable, groups: int, rows: int, columns: int) -> Variable:
    return reshaped(x, (rows, columns) if groups == 1 else (groups, rows, columns))


def _to_output(name: str, x: Variable, y: Variable, b: Operand | None) -> Variable:
    """Add the bias to the channels-last `y`, and convert it to the layout and dtype of `x`."""
    if b is not None:
        b = typed(name, b, role="b")
        if b.shape != y.shape[-1:]:
            raise invalid(name, f"W has {y.shape[-1]} outputs but b has the shape {b.shape}")
        if name.lower().endswith("2d"):  # as in Chainer, only the 2-D functions check the dtype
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
    """Run a convolution over `ndim` spatial axes (None for any). `name` is for error messages."""
    x = spatial_input(name, x, ndim)
    W = _weight(name, x, W)
    outputs, inputs, *kernel = W.shape
    groups = check_groups(name, groups, output=outputs)
    _check_channels(name, x, inputs * groups)
    given = window_settings(name, len(kernel), kernel, stride, pad, dilate)
    by_channel = inputs == 1 and outputs == groups > 1
    windows = windows_over(name, x, given, cover_all, taps_first=by_channel)
    batch, taps, places = len(x), math.prod(kernel), math.prod(windows.count)

    pixels, W = _to_compute_layout(x, W)
    if by_channel:  # depthwise: a matrix product for each group would have only one column
        W = Contiguous()(Transpose((1, 2, 0))(reshaped(W, (groups, taps, 1))))
        W = reshaped(W, (*kernel, *[1] * len(kernel), groups))
        y = summed(Unfold(windows)(pixels) * W, tuple(range(1, 1 + len(kernel))))
        return _to_output(name, x, Contiguous()(y), b)
    patches = Unfold(windows)(_split_groups(pixels, groups))
    patches = _matrices(patches, groups, batch * places, taps * inputs)
    y = MatMul(False, True)(patches, _matrices(W, groups, outputs // groups, taps * inputs))
    y = reshaped(y, (groups * batch, *windows.count, outputs // groups))
    return _to_output(name, x, _merge_groups(y, groups), b)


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
    """Run a deconvolution over `ndim` spatial axes (None for any). `name` is for error messages."""
    x = spatial_input(name, x, ndim)
    W = _weight(name, x, W)
    inputs, outputs, *kernel = W.shape
    _check_channels(name, x, inputs)
    groups = check_groups(name, groups, input=inputs)
    given = window_settings(name, len(kernel), kernel, stride, pad, dilate)
    windows = windows_from(name, x, given, outsize, False, allowed=(False, True))
    rows, taps = len(x) * math.prod(windows.count), math.prod(kernel)

    pixels, W = _to_compute_layout(x, W)
    pixels = _matrices(_split_groups(pixels, groups), groups, rows, inputs // groups)
    patches = MatMul(False, False)(pixels, _matrices(W, groups, inputs // groups, taps * outputs))
    patches = reshaped(patches, (groups * len(x), *windows.count, *kernel, outputs))
    return _to_output(name, x, _merge_groups(Fold(windows)(patches), groups), b)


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
    """Convolve over any number of spatial axes. Kernels are not flipped (cross-correlation).

    With one spatial axis and one group, `y[n, o, i]` is `b[o]` plus the sum over `c` and `j` of
    `W[o, c, j] * x[n, c, i * stride + j * dilate - pad]`.

    Along each axis, an input of length `size` and a kernel of length `k` give an output of length
    `(size + 2 * pad - dilate * (k - 1) - 1) // stride + 1`. With `cover_all`, the division rounds
    up. `utils.get_conv_outsize` computes this length.

    Args:
        x: Input of shape `(batch, channels, *space)`.
        W: Kernels of shape `(outputs, channels / groups, *kernel)`.
        b: Optional bias, of shape `(outputs,)`.
        stride: Step between windows: one integer, or one for each spatial axis, as for `pad` and
            `dilate`.
        pad: Number of zeros added on each side of `x`.
        cover_all: Add a last window that extends past the padded input, if the other windows would
            leave its end uncovered.
        dilate: Spacing between the elements of a kernel.
        groups: Split the input and output channels into this many independent groups.

    Returns:
        A Variable of shape `(batch, outputs, *out_space)`, with the dtype of `x`.

    Example:
        >>> F.convolution_nd(numpy.array([[[1.0, 4.0, 9.0]]]), numpy.array([[[-1.0, 1.0]]]))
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
    """Convolve a batch of sequences. `F.convolution_nd` gives the formula and the output size.

    Args:
        x: Input of shape `(batch, channels, length)`.
        W: Kernels of shape `(outputs, channels / groups, k)`.
        b: Optional bias, of shape `(outputs,)`.
        stride: Step between windows: one integer, or one for each spatial axis, as for `pad` and
            `dilate`.
        pad: Number of zeros added on each side of `x`.
        cover_all: Add a last window that extends past the padded input, if the other windows would
            leave its end uncovered.
        dilate: Spacing between the elements of a kernel.
        groups: Split the input and output channels into this many independent groups.

    Returns:
        A Variable of shape `(batch, outputs, out_length)`, with the dtype of `x`.
    """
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
    """Convolve a batch of images. `F.convolution_nd` gives the formula and the output size.

    Args:
        x: Input of shape `(batch, channels, height, width)`.
        W: Kernels of shape `(outputs, channels / groups, kh, kw)`.
        b: Optional bias, of shape `(outputs,)` and with the dtype of `x`.
        stride: Step between windows: one integer, or one for each spatial axis, as for `pad` and
            `dilate`.
        pad: Number of zeros added on each side of `x`.
        cover_all: Add a last window that extends past the padded input, if the other windows would
            leave its end uncovered.
        dilate: Spacing between the elements of a kernel.
        groups: Split the input and output channels into this many independent groups.

    Returns:
        A Variable of shape `(batch, outputs, out_height, out_width)`, with the dtype of `x`.

    Example:
        >>> x, W = numpy.ones((8, 3, 32, 32)), numpy.ones((16, 3, 3, 3))
        >>> F.convolution_2d(x, W, stride=2, pad=1).shape
        (8, 16, 16, 16)
    """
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
    """Convolve a batch of volumes. `F.convolution_nd` gives the formula and the output size.

    Args:
        x: Input of shape `(batch, channels, depth, height, width)`.
        W: Kernels of shape `(outputs, channels / groups, kd, kh, kw)`.
        b: Optional bias, of shape `(outputs,)`.
        stride: Step between windows: one integer, or one for each spatial axis, as for `pad` and
            `dilate`.
        pad: Number of zeros added on each side of `x`.
        cover_all: Add a last window that extends past the padded input, if the other windows would
            leave its end uncovered.
        dilate: Spacing between the elements of a kernel.
        groups: Split the input and output channels into this many independent groups.

    Returns:
        A Variable of shape `(batch, outputs, out_depth, out_height, out_width)`, with the dtype of
        `x`.
    """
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
    """Apply `F.convolution_2d` with one group, taking `dilate` as a positional argument.

    Args:
        x: Input of shape `(batch, channels, height, width)`.
        W: Kernels of shape `(outputs, channels, kh, kw)`.
        b: Optional bias, of shape `(outputs,)` and with the dtype of `x`.
        stride: Step between windows: one integer, or one for each spatial axis, as for `pad` and
            `dilate`.
        pad: Number of zeros added on each side of `x`.
        dilate: Spacing between the elements of a kernel.
        cover_all: Add a last window that extends past the padded input, if the other windows would
            leave its end uncovered.

    Returns:
        A Variable of shape `(batch, outputs, out_height, out_width)`, with the dtype of `x`.
    """
    return convolve("dilated_convolution_2d", 2, x, W, b, stride, pad, cover_all, dilate, 1)


def depthwise_convolution_2d(
    x: Operand, W: Operand, b: Operand | None = None, stride: Lengths = 1, pad: Lengths = 0
) -> Variable:
    """Convolve each channel of a batch of images separately, with its own kernels.

    Args:
        x: Input of shape `(batch, channels, height, width)`.
        W: Kernels of shape `(multiplier, channels, kh, kw)`. `W[m, c]` produces the output channel
            `c * multiplier + m`.
        b: Optional bias, of shape `(channels * multiplier,)` and with the dtype of `x`.
        stride: Step between windows: one integer or a pair, as for `pad`.
        pad: Number of zeros added on each side of `x`.

    Returns:
        A Variable of shape `(batch, channels * multiplier, out_height, out_width)`.
    """
    name = "depthwise_convolution_2d"
    x = spatial_input(name, x, 2)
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
    """Apply a transposed convolution, the adjoint of `F.convolution_nd`.

    Each input element adds a multiple of a kernel to the output. With one spatial axis and one
    group, `W[c, o, j] * x[n, c, i]` is added to `y[n, o, i * stride + j * dilate - pad]`.
    `utils.get_deconv_outsize` computes the default output length.

    Args:
        x: Input of shape `(batch, channels, *space)`.
        W: Kernels of shape `(channels, outputs / groups, *kernel)`.
        b: Optional bias, of shape `(outputs,)`.
        stride: Step in the output between neighbouring inputs: one integer, or one for each spatial
            axis, as for `pad` and `dilate`.
        pad: Number of elements cropped from each side of the output.
        outsize: Spatial shape of the output. Any shape is allowed that the matching convolution,
            with or without `cover_all`, maps to that of `x`. The default is
            `stride * (size - 1) + dilate * (k - 1) + 1 - 2 * pad` along each axis.
        dilate: Spacing between the elements of a kernel.
        groups: Split the input and output channels into this many independent groups.

    Returns:
        A Variable of shape `(batch, outputs, *outsize)`, with the dtype of `x`.

    Example:
        >>> F.deconvolution_nd(numpy.array([[[1.0, 5.0]]]), numpy.ones((1, 1, 3)), stride=2)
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
    """Apply a transposed convolution to a batch of sequences. See `F.deconvolution_nd`.

    Args:
        x: Input of shape `(batch, channels, length)`.
        W: Kernels of shape `(channels, outputs / groups, k)`.
        b: Optional bias, of shape `(outputs,)`.
        stride: Step in the output between neighbouring inputs: one integer, or one for each spatial
            axis, as for `pad` and `dilate`.
        pad: Number of elements cropped from each side of the output.
        outsize: Spatial shape of the output. Any shape is allowed that the matching convolution,
            with or without `cover_all`, maps to that of `x`. The default is
            `stride * (size - 1) + dilate * (k - 1) + 1 - 2 * pad` along each axis.
        dilate: Spacing between the elements of a kernel.
        groups: Split the input and output channels into this many independent groups.

    Returns:
        A Variable of shape `(batch, outputs, *outsize)`, with the dtype of `x`.
    """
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
    """Apply a transposed convolution to a batch of images. See `F.deconvolution_nd`.

    Args:
        x: Input of shape `(batch, channels, height, width)`.
        W: Kernels of shape `(channels, outputs / groups, kh, kw)`.
        b: Optional bias, of shape `(outputs,)` and with the dtype of `x`.
        stride: Step in the output between neighbouring inputs: one integer, or one for each spatial
            axis, as for `pad` and `dilate`.
        pad: Number of elements cropped from each side of the output.
        outsize: Spatial shape of the output. Any shape is allowed that the matching convolution,
            with or without `cover_all`, maps to that of `x`. The default is
            `stride * (size - 1) + dilate * (k - 1) + 1 - 2 * pad` along each axis.
        dilate: Spacing between the elements of a kernel.
        groups: Split the input and output channels into this many independent groups.

    Returns:
        A Variable of shape `(batch, outputs, out_height, out_width)`, with the dtype of `x`.

    Example:
        >>> x, W = numpy.ones((1, 3, 8, 8)), numpy.ones((3, 5, 4, 4))
        >>> F.deconvolution_2d(x, W, stride=2, pad=1).shape
        (1, 5, 16, 16)
    """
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
    """Apply a transposed convolution to a batch of volumes. See `F.deconvolution_nd`.

    Args:
        x: Input of shape `(batch, channels, depth, height, width)`.
        W: Kernels of shape `(channels, outputs / groups, kd, kh, kw)`.
        b: Optional bias, of shape `(outputs,)`.
        stride: Step in the output between neighbouring inputs: one integer, or one for each spatial
            axis, as for `pad` and `dilate`.
        pad: Number of elements cropped from each side of the output.
        outsize: Spatial shape of the output. Any shape is allowed that the matching convolution,
            with or without `cover_all`, maps to that of `x`. The default is
            `stride * (size - 1) + dilate * (k - 1) + 1 - 2 * pad` along each axis.
        dilate: Spacing between the elements of a kernel.
        groups: Split the input and output channels into this many independent groups.

    Returns:
        A Variable of shape `(batch, outputs, *outsize)`, with the dtype of `x`.
    """
    return deconvolve("deconvolution_3d", 3, x, W, b, stride, pad, outsize, dilate, groups)
