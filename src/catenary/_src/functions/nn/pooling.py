"""Max pooling, average pooling and unpooling. Each channel is processed separately.

Pooling unfolds the input into windows and reduces each one. A tap is one position in a window.
"""

import math
from typing import Any

import numpy

from catenary._src.autograd.families import Fixed, Select
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base.arrays import Array, force_array, get_array_module
from catenary._src.base.primitives.windows import Windows, unfold
from catenary._src.base.tracing_hooks import native
from catenary._src.functions.array.shape import BroadcastTo, broadcast_for_grad, reshaped
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.selection import keep
from catenary._src.functions.nn.windows import (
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
from catenary._src.functions.operands import Operand, constant
from catenary._src.functions.reductions.reduction import Mean


class WindowMax(Select):
    """The maximum of each unfolded window, ignoring padding. The tap axes keep length 1."""

    _output_indexes = (0,)

    def __init__(self, windows: Windows) -> None:
        self.windows = windows

    def compute(self, taps: Array) -> Array:
        return _largest(self.windows, taps)

    def gate(self, index: int, v: Variable) -> Variable:
        (taps,), (y,) = self.get_retained_inputs(), self.get_retained_outputs()
        windows = self.windows
        winners = Fixed(lambda taps, y: _winners(windows, taps, y))(taps, y)
        return keep(winners, broadcast_for_grad(v, taps.shape))


@native.kernel
def _largest(windows: Windows, taps: Array) -> Array:
    inside = _inside(windows, taps)
    if inside is not None:
        taps = get_array_module(taps).where(inside, taps, -numpy.inf)
    return taps.max(_tap_axes(windows), keepdims=True)


@native.kernel
def _winners(windows: Windows, taps: Array, y: Array) -> Array:
    return _ranks(windows, taps) == _best_rank(windows, taps, y)


def _tap_axes(windows: Windows) -> tuple[int, ...]:
    return tuple(range(1, 1 + len(windows.kernel)))


def _inside(windows: Windows, like: Array) -> Array | None:
    """Return the mask of the taps that are not padding, or None if there is no padding."""
    if windows.padded == windows.size:
        return None
    return force_array(unfold(numpy.ones((1, *windows.size, 1), bool), windows), like=like)


def _ranks(windows: Windows, like: Array) -> Array:
    """Number the taps in descending order, down to 1 for the last, so the first wins a tie."""
    count = math.prod(windows.kernel)
    ranks = numpy.arange(count, 0, -1, dtype=numpy.min_scalar_type(count))
    return force_array(ranks.reshape(windows.kernel + (1,) * (len(windows.count) + 1)), like=like)


def _best_rank(windows: Windows, taps: Array, y: Array) -> Array:
    """Return the rank of the first tap that equals `y`, or 0 for a window of only padding."""
    inside, ranks = _inside(windows, taps), _ranks(windows, taps)
    ranks = ranks if inside is None else ranks * inside
    return (((taps == y) | (taps != taps)) * ranks).max(_tap_axes(windows), keepdims=True)


def _pooling_windows(
    name: str, x: Variable, ksize: Lengths, stride: Lengths | None, pad: Lengths, cover_all: bool
) -> Windows:
    given = window_settings(name, x.ndim - 2, ksize, ksize if stride is None else stride, pad)
    return windows_over(name, x, given, cover_all, taps_first=True)


def _max_pooling(
    name: str,
    ndim: int | None,
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None,
    pad: Lengths,
    cover_all: bool,
    return_indices: bool,
) -> Any:
    x = spatial_input(name, x, ndim)
    windows = _pooling_windows(name, x, ksize, stride, pad, cover_all)
    taps = Unfold(windows)(channels_last(x))
    largest = WindowMax(windows)(taps)
    shape = (len(x), *windows.count, x.shape[1])
    y = channels_first(reshaped(largest, shape))
    if not return_indices:
        return y
    ranks = _best_rank(windows, taps.array, largest.array).reshape(shape).astype(numpy.int64)
    indices = get_array_module(ranks).where(ranks > 0, math.prod(windows.kernel) - ranks, 0)
    return y, channels_first(wrap(indices)).array


def _average_pooling(
    name: str,
    ndim: int | None,
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None,
    pad: Lengths,
    pad_value: float | None,
) -> Variable:
    if pad_value is not None and pad_value != 0:
        raise ValueError(f"{name}: pad_value must be 0 or None, not {pad_value!r}")
    x = spatial_input(name, x, ndim)
    windows = _pooling_windows(name, x, ksize, stride, pad, cover_all=False)
    axes = _tap_axes(windows)
    y = Mean(axes, False)(Unfold(windows)(channels_last(widened(x))))
    if pad_value is None and (inside := _inside(windows, None)) is not None:
        y = y / constant(inside.mean(axes), y)
    return channels_first(as_dtype(y, x.dtype))


def _unpooling(
    name: str,
    ndim: int | None,
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None,
    pad: Lengths,
    outsize: OutSize,
    cover_all: bool,
) -> Variable:
    x = spatial_input(name, x, ndim)
    given = window_settings(name, x.ndim - 2, ksize, ksize if stride is None else stride, pad)
    windows = windows_from(name, x, given, outsize, cover_all, (cover_all,), taps_first=True)
    batch, *rest = (pixels := channels_last(x)).shape
    pixels = reshaped(pixels, (batch, *[1] * len(windows.kernel), *rest))
    return channels_first(Fold(windows)(BroadcastTo((batch, *windows.kernel, *rest))(pixels)))


def max_pooling_nd(
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None = None,
    pad: Lengths = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """Take the maximum of each window, over any number of spatial axes.

    A tie sends the gradient to the first maximum, and NaN counts as the largest value. Padding is
    ignored, and a window of only padding gives `-inf`.

    Along each axis, the output length is `(size + 2 * pad - ksize) / stride + 1`, rounded up with
    `cover_all` and down without.

    Args:
        x: Input of shape `(batch, channels, *space)`.
        ksize: Size of a window: one integer, or one for each spatial axis, as for `stride` and
            `pad`.
        stride: Step between windows. The default is `ksize`.
        pad: Amount of padding on each side of `x`.
        cover_all: Add a last window that extends past the padded input, if the other windows would
            leave its end uncovered. This is on by default.
        return_indices: Also return an int64 array with the shape of the output, which holds the
            index of each maximum within its flattened window.

    Returns:
        A Variable of shape `(batch, channels, *out_space)`, or `(y, indices)` with
        `return_indices`.

    Example:
        >>> F.max_pooling_nd(numpy.array([[[1.0, 4.0, 3.0, 2.0, 0.0]]]), 2)
        variable([[[4., 3., 0.]]])
        >>> F.max_pooling_nd(numpy.array([[[1.0, 4.0, 3.0, 2.0, 0.0]]]), 2, return_indices=True)[1]
        array([[[1, 0, 0]]])
    """
    return _max_pooling("max_pooling_nd", None, x, ksize, stride, pad, cover_all, return_indices)


def max_pooling_1d(
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None = None,
    pad: Lengths = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """Apply max pooling to a batch of sequences. See `F.max_pooling_nd` for the details.

    Args:
        x: Input of shape `(batch, channels, length)`.
        ksize: Size of a window: one integer, or one for each spatial axis, as for `stride` and
            `pad`.
        stride: Step between windows. The default is `ksize`.
        pad: Amount of padding on each side of `x`.
        cover_all: Add a last window that extends past the padded input, if the other windows would
            leave its end uncovered. This is on by default.
        return_indices: Also return an int64 array with the shape of the output, which holds the
            index of each maximum within its flattened window.

    Returns:
        A Variable of shape `(batch, channels, out_length)`, or `(y, indices)` with
        `return_indices`.
    """
    return _max_pooling("max_pooling_1d", 1, x, ksize, stride, pad, cover_all, return_indices)


def max_pooling_2d(
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None = None,
    pad: Lengths = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """Apply max pooling to a batch of images. See `F.max_pooling_nd` for the details.

    Args:
        x: Input of shape `(batch, channels, height, width)`.
        ksize: Size of a window: one integer, or one for each spatial axis, as for `stride` and
            `pad`.
        stride: Step between windows. The default is `ksize`.
        pad: Amount of padding on each side of `x`.
        cover_all: Add a last window that extends past the padded input, if the other windows would
            leave its end uncovered. This is on by default.
        return_indices: Also return an int64 array with the shape of the output, which holds the
            index of each maximum within its flattened window.

    Returns:
        A Variable of shape `(batch, channels, out_height, out_width)`, or `(y, indices)` with
        `return_indices`.

    Example:
        >>> x = numpy.ones((8, 3, 5, 5))
        >>> F.max_pooling_2d(x, 2).shape, F.max_pooling_2d(x, 2, cover_all=False).shape
        ((8, 3, 3, 3), (8, 3, 2, 2))
    """
    return _max_pooling("max_pooling_2d", 2, x, ksize, stride, pad, cover_all, return_indices)


def max_pooling_3d(
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None = None,
    pad: Lengths = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """Apply max pooling to a batch of volumes. See `F.max_pooling_nd` for the details.

    Args:
        x: Input of shape `(batch, channels, depth, height, width)`.
        ksize: Size of a window: one integer, or one for each spatial axis, as for `stride` and
            `pad`.
        stride: Step between windows. The default is `ksize`.
        pad: Amount of padding on each side of `x`.
        cover_all: Add a last window that extends past the padded input, if the other windows would
            leave its end uncovered. This is on by default.
        return_indices: Also return an int64 array with the shape of the output, which holds the
            index of each maximum within its flattened window.

    Returns:
        A Variable of shape `(batch, channels, out_depth, out_height, out_width)`, or `(y, indices)`
        with `return_indices`.
    """
    return _max_pooling("max_pooling_3d", 3, x, ksize, stride, pad, cover_all, return_indices)


def average_pooling_nd(
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None = None,
    pad: Lengths = 0,
    pad_value: float | None = 0,
) -> Variable:
    """Take the mean of each window, over any number of spatial axes.

    Along each axis, the output length is `(size + 2 * pad - ksize) // stride + 1`. Elements that no
    whole window covers are dropped.

    Args:
        x: Input of shape `(batch, channels, *space)`.
        ksize: Size of a window: one integer, or one for each spatial axis, as for `stride` and
            `pad`.
        stride: Step between windows. The default is `ksize`.
        pad: Amount of padding on each side of `x`.
        pad_value: With 0 (the default), padding counts as zeros in the mean. With None, padding is
            left out, so a window of only padding gives NaN.

    Returns:
        A Variable of shape `(batch, channels, *out_space)`.

    Example:
        >>> x = numpy.array([[[2.0, 4.0, 8.0]]])
        >>> F.average_pooling_nd(x, 2, pad=1), F.average_pooling_nd(x, 2, pad=1, pad_value=None)
        (variable([[[1., 6.]]]), variable([[[2., 6.]]]))
    """
    return _average_pooling("average_pooling_nd", None, x, ksize, stride, pad, pad_value)


def average_pooling_1d(
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None = None,
    pad: Lengths = 0,
    pad_value: float | None = 0,
) -> Variable:
    """Apply average pooling to a batch of sequences. See `F.average_pooling_nd`.

    Args:
        x: Input of shape `(batch, channels, length)`.
        ksize: Size of a window: one integer, or one for each spatial axis, as for `stride` and
            `pad`.
        stride: Step between windows. The default is `ksize`.
        pad: Amount of padding on each side of `x`.
        pad_value: With 0 (the default), padding counts as zeros in the mean. With None, padding is
            left out, so a window of only padding gives NaN.

    Returns:
        A Variable of shape `(batch, channels, out_length)`.
    """
    return _average_pooling("average_pooling_1d", 1, x, ksize, stride, pad, pad_value)


def average_pooling_2d(
    x: Operand, ksize: Lengths, stride: Lengths | None = None, pad: Lengths = 0
) -> Variable:
    """Apply average pooling to a batch of images. See `F.average_pooling_nd`.

    Args:
        x: Input of shape `(batch, channels, height, width)`.
        ksize: Size of a window: one integer, or one for each spatial axis, as for `stride` and
            `pad`.
        stride: Step between windows. The default is `ksize`.
        pad: Number of zeros added on each side of `x`. They count in the mean.

    Returns:
        A Variable of shape `(batch, channels, out_height, out_width)`.
    """
    return _average_pooling("average_pooling_2d", 2, x, ksize, stride, pad, 0)


def average_pooling_3d(
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None = None,
    pad: Lengths = 0,
    pad_value: float | None = 0,
) -> Variable:
    """Apply average pooling to a batch of volumes. See `F.average_pooling_nd`.

    Args:
        x: Input of shape `(batch, channels, depth, height, width)`.
        ksize: Size of a window: one integer, or one for each spatial axis, as for `stride` and
            `pad`.
        stride: Step between windows. The default is `ksize`.
        pad: Amount of padding on each side of `x`.
        pad_value: With 0 (the default), padding counts as zeros in the mean. With None, padding is
            left out, so a window of only padding gives NaN.

    Returns:
        A Variable of shape `(batch, channels, out_depth, out_height, out_width)`.
    """
    return _average_pooling("average_pooling_3d", 3, x, ksize, stride, pad, pad_value)


def unpooling_nd(
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None = None,
    pad: Lengths = 0,
    outsize: OutSize = None,
    cover_all: bool = True,
) -> Variable:
    """Upsample by copying each value to a window of the output. Overlapping windows add up.

    Args:
        x: Input of shape `(batch, channels, *space)`.
        ksize: Size of a window: one integer, or one for each spatial axis, as for `stride` and
            `pad`.
        stride: Step between windows. The default is `ksize`.
        pad: Number of elements cropped from each side of the output.
        outsize: Spatial shape of the output. Any shape is allowed that pooling with these settings
            maps to that of `x`. By default `utils.get_deconv_outsize` computes it.
        cover_all: The `cover_all` of the pooling that is being reversed, true by default. Pass
            False to enlarge each axis by exactly `ksize`, with the default stride and padding.

    Returns:
        A Variable of shape `(batch, channels, *outsize)`.

    Example:
        >>> x = numpy.array([[[1.0, 2.0]]])
        >>> F.unpooling_nd(x, 2), F.unpooling_nd(x, 2, cover_all=False)
        (variable([[[1., 1., 2.]]]), variable([[[1., 1., 2., 2.]]]))
    """
    return _unpooling("unpooling_nd", None, x, ksize, stride, pad, outsize, cover_all)


def unpooling_1d(
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None = None,
    pad: Lengths = 0,
    outsize: OutSize = None,
    cover_all: bool = True,
) -> Variable:
    """Upsample a batch of sequences by copying each value to a window. See `F.unpooling_nd`.

    Args:
        x: Input of shape `(batch, channels, length)`.
        ksize: Size of a window: one integer, or one for each spatial axis, as for `stride` and
            `pad`.
        stride: Step between windows. The default is `ksize`.
        pad: Number of elements cropped from each side of the output.
        outsize: Spatial shape of the output. Any shape is allowed that pooling with these settings
            maps to that of `x`. By default `utils.get_deconv_outsize` computes it.
        cover_all: The `cover_all` of the pooling that is being reversed, true by default. Pass
            False to enlarge each axis by exactly `ksize`, with the default stride and padding.

    Returns:
        A Variable of shape `(batch, channels, *outsize)`.
    """
    return _unpooling("unpooling_1d", 1, x, ksize, stride, pad, outsize, cover_all)


def unpooling_2d(
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None = None,
    pad: Lengths = 0,
    outsize: OutSize = None,
    cover_all: bool = True,
) -> Variable:
    """Upsample a batch of images by copying each value to a window. See `F.unpooling_nd`.

    Args:
        x: Input of shape `(batch, channels, height, width)`.
        ksize: Size of a window: one integer, or one for each spatial axis, as for `stride` and
            `pad`.
        stride: Step between windows. The default is `ksize`.
        pad: Number of elements cropped from each side of the output.
        outsize: Spatial shape of the output. Any shape is allowed that pooling with these settings
            maps to that of `x`. By default `utils.get_deconv_outsize` computes it.
        cover_all: The `cover_all` of the pooling that is being reversed, true by default. Pass
            False to enlarge each axis by exactly `ksize`, with the default stride and padding.

    Returns:
        A Variable of shape `(batch, channels, *outsize)`.
    """
    return _unpooling("unpooling_2d", 2, x, ksize, stride, pad, outsize, cover_all)


def unpooling_3d(
    x: Operand,
    ksize: Lengths,
    stride: Lengths | None = None,
    pad: Lengths = 0,
    outsize: OutSize = None,
    cover_all: bool = True,
) -> Variable:
    """Upsample a batch of volumes by copying each value to a window. See `F.unpooling_nd`.

    Args:
        x: Input of shape `(batch, channels, depth, height, width)`.
        ksize: Size of a window: one integer, or one for each spatial axis, as for `stride` and
            `pad`.
        stride: Step between windows. The default is `ksize`.
        pad: Number of elements cropped from each side of the output.
        outsize: Spatial shape of the output. Any shape is allowed that pooling with these settings
            maps to that of `x`. By default `utils.get_deconv_outsize` computes it.
        cover_all: The `cover_all` of the pooling that is being reversed, true by default. Pass
            False to enlarge each axis by exactly `ksize`, with the default stride and padding.

    Returns:
        A Variable of shape `(batch, channels, *outsize)`.
    """
    return _unpooling("unpooling_3d", 3, x, ksize, stride, pad, outsize, cover_all)
