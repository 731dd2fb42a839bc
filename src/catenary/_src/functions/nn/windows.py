"""Sliding windows for convolution and pooling: unfold and fold nodes, size checks, and `im2col`."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy

from catenary._src.autograd.families import Linear
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape
from catenary._src.base.dtypes import SINGLE, is_half
from catenary._src.base.primitives.sums import is_long
from catenary._src.base.primitives.windows import (
    Windows,
    fold,
    get_conv_outsize,
    get_deconv_outsize,
    unfold,
)
from catenary._src.base.tracing_hooks import native
from catenary._src.functions.array.shape import Transpose, reshaped
from catenary._src.functions.operands import Operand, integers, typed, variable

#: One integer for all spatial axes, or one for each.
Lengths: TypeAlias = int | Sequence[int]
#: The spatial shape of an output. None, for the whole shape or for one axis, selects the default.
OutSize: TypeAlias = int | Sequence[int | None] | None

_unfold = native.kernel(unfold)


class Unfold(Linear):
    _makes_zeros = True

    def __init__(self, windows: Windows) -> None:
        self.windows = windows

    def compute(self, x: Array) -> Array:
        return _unfold(x, self.windows)

    def transpose(self, gy: Variable) -> Variable:
        return Fold(self.windows)(gy)


class Fold(Linear):
    _makes_zeros = True

    def __init__(self, windows: Windows) -> None:
        self.windows = windows

    def compute(self, values: Array) -> Array:
        if is_long(self.windows.overlap, values.dtype):
            return fold(values.astype(numpy.float64), self.windows).astype(values.dtype)
        if is_half(values.dtype):
            return self.compute(values.astype(SINGLE)).astype(values.dtype)
        return fold(values, self.windows)

    def transpose(self, gy: Variable) -> Variable:
        return Unfold(self.windows)(gy)


class Contiguous(Linear):
    """An identity that copies a transposed view into row-major order, for values and gradients.

    A loop that reads the result many times then avoids a strided gather on each read.
    """

    def compute(self, x: Array) -> Array:
        size, ones = x.shape[1:-1], (1,) * (x.ndim - 2)
        points = Windows(size, size, ones, ones, (0,) * len(size), ones)
        return unfold(x, points).reshape(x.shape)

    def transpose(self, gy: Variable) -> Variable:
        return Contiguous()(gy)


def channels_last(x: Variable) -> Variable:
    return Transpose((0, *range(2, x.ndim), 1))(x)


def channels_first(x: Variable) -> Variable:
    return Transpose((0, x.ndim - 1, *range(1, x.ndim - 1)))(x)


def check_rank(name: str, shape: Shape, ndim: int | None) -> None:
    """Require a batch axis, a channel axis and `ndim` spatial axes (at least one for None)."""
    if len(shape) < 3 or ndim not in (None, len(shape) - 2):
        wanted = "at least 1" if ndim is None else ndim
        problem = f"x, of shape {shape}, must have a batch axis, a channel axis and {wanted} more"
        raise invalid(name, problem)


def spatial_input(name: str, x: Operand, ndim: int | None) -> Variable:
    """Convert the input to a floating-point Variable, and check its rank with `check_rank`."""
    x = typed(name, x)
    check_rank(name, x.shape, ndim)
    return x


def per_axis(name: str, role: str, value: Lengths, ndim: int, least: float = 1) -> Shape:
    """Expand a setting to one integer for each spatial axis. Each must be at least `least`."""
    try:
        lengths = integers(value)
    except TypeError:
        raise TypeError(f"{name}: {role} must be one integer or {ndim}, not {value!r}") from None
    if not hasattr(value, "__len__"):
        lengths *= ndim
    if len(lengths) != ndim:
        raise ValueError(f"{name}: {role} must be one integer or {ndim}, not {value!r}")
    if min(lengths) < least:
        raise ValueError(f"{name}: {role} must be at least {least}, not {value!r}")
    return lengths


def window_settings(
    name: str, ndim: int, ksize: Lengths, stride: Lengths, pad: Lengths, dilate: Lengths = 1
) -> tuple[Shape, Shape, Shape, Shape]:
    """Return the kernel size, stride, padding and dilation, each expanded by `per_axis`."""
    return (
        per_axis(name, "the kernel's size", ksize, ndim),
        per_axis(name, "stride", stride, ndim),
        per_axis(name, "pad", pad, ndim, least=0),
        per_axis(name, "dilate", dilate, ndim),
    )


def window_counts(size: Shape, given: tuple[Shape, ...], cover_all: bool) -> Shape:
    """Return the number of windows along each axis. `given` is the result of `window_settings`."""
    axes = zip(size, *given, strict=True)
    return tuple([get_conv_outsize(n, k, s, p, cover_all, d) for n, k, s, p, d in axes])


def windows_over(
    name: str,
    x: Variable,
    given: tuple[Shape, Shape, Shape, Shape],
    cover_all: bool,
    taps_first: bool = False,
) -> Windows:
    """Return the windows that slide over the input `x` of a convolution or pooling."""
    count = window_counts(x.shape[2:], given, cover_all)
    if min(count) < 1:
        raise invalid(name, f"x, of shape {x.shape}, is too small for {_described(given)}")
    return Windows(x.shape[2:], count, *given, taps_first)


def windows_from(
    name: str,
    x: Variable,
    given: tuple[Shape, Shape, Shape, Shape],
    outsize: OutSize,
    cover_all: bool,
    allowed: Sequence[bool],
    taps_first: bool = False,
) -> Windows:
    """Return the windows of a deconvolution or unpooling: one for each position of `x`.

    Args:
        name: The calling function, for error messages.
        x: Input of shape `(batch, channels, *space)`.
        given: The result of `window_settings`.
        outsize: Spatial shape of the output that the windows lie in.
        cover_all: Decides the lengths that `outsize` leaves as None.
        allowed: Values of `cover_all`. Along each axis, one of them must map `outsize` to `space`.
        taps_first: Passed on to `Windows`.
    """
    count = x.shape[2:]
    axes = zip(count, *given, strict=True)
    usual = [get_deconv_outsize(n, k, s, p, cover_all, d) for n, k, s, p, d in axes]
    asked: Lengths = usual
    if isinstance(outsize, Sequence) and len(outsize) == len(usual):
        asked = [n if m is None else m for n, m in zip(usual, outsize, strict=True)]
    elif outsize is not None:
        asked = outsize  # type: ignore[assignment]
    size = per_axis(name, "outsize", asked, len(count), least=-math.inf)
    if min(count + size) < 1:
        problem = f"x, of shape {x.shape}, with {_described(given)} and an outsize of {size}"
        raise invalid(name, f"{problem} leaves nothing")
    counts = [window_counts(size, given, option) for option in allowed]
    if any(n not in options for n, *options in zip(count, *counts, strict=True)):
        problem = f"an outsize of {size} with {_described(given)} needs an x of {counts[0]}"
        raise invalid(name, f"{problem}, not {count}")
    return Windows(size, count, *given, taps_first)


def _described(given: tuple[Shape, ...]) -> str:
    kernel, stride, pad, dilate = given
    dilation = f", dilate {dilate}" if max(dilate) > 1 else ""
    return f"a kernel of {kernel} (stride {stride}, pad {pad}{dilation})"


def im2col(
    x: Operand,
    ksize: Lengths,
    stride: Lengths = 1,
    pad: Lengths = 0,
    cover_all: bool = False,
    dilate: Lengths = 1,
) -> Variable:
    """Extract the patches that `F.convolution_2d` would see, and lay each along the channel axis.

    Args:
        x: Images of shape `(batch, channels, height, width)`.
        ksize: Size of a patch: one integer or a pair `(kh, kw)`, as for `stride`, `pad` and
            `dilate`.
        stride: Step between patches.
        pad: Number of zeros added on each side of `x`.
        cover_all: Add a last patch that extends past the padded input, if the other patches would
            leave its end uncovered.
        dilate: Spacing between the elements of a patch.

    Returns:
        A Variable of shape `(batch, channels * kh * kw, out_height, out_width)`.

    Example:
        >>> F.im2col(numpy.arange(6.0).reshape(1, 1, 2, 3), 2).array[0, :, 0, 1]
        array([1., 2., 4., 5.])
    """
    x = variable("im2col", x)
    check_rank("im2col", x.shape, 2)
    given = window_settings("im2col", 2, ksize, stride, pad, dilate)
    windows = windows_over("im2col", x, given, cover_all, taps_first=True)
    batch, channels = x.shape[:2]
    patches = Unfold(windows)(reshaped(x, (batch * channels, *windows.size, 1)))
    return reshaped(patches, (batch, channels * math.prod(windows.kernel), *windows.count))
