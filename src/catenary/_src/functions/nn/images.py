"""Image functions: pixel shuffling, resizing and local response normalisation."""

import functools
import operator
from collections.abc import Sequence

import numpy

from catenary._src.autograd.families import Fixed
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array
from catenary._src.base.checks import check_choice
from catenary._src.functions.array.indexing import along
from catenary._src.functions.array.padding import zero_padded
from catenary._src.functions.array.shape import Transpose, reshaped
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.power import square
from catenary._src.functions.operands import (
    Operand,
    constant,
    integers,
    plain_number,
    typed,
    variable,
    with_ndim,
)


def _images(name: str, x: Operand) -> Variable:
    return with_ndim(name, variable(name, x), 4, 4)


def depth2space(X: Operand, r: int) -> Variable:
    """Rearrange channels into blocks of `r` by `r` pixels (pixel shuffle, Shi et al. 2016).

    Input channel `(i * r + j) * c + k` goes to row `i` and column `j` of each block in output
    channel `k`.

    Args:
        X: Images of shape `(batch, r * r * c, height, width)`.
        r: Upscaling factor.

    Returns:
        Images of shape `(batch, c, height * r, width * r)`.
    """
    X = _images("depth2space", X)
    batch, depth, height, width = X.shape
    if r < 1 or depth % (r * r):
        raise ValueError(f"depth2space: {depth} channels do not fill blocks of {r} by {r}")
    channels = depth // (r * r)
    blocks = Transpose((0, 3, 4, 1, 5, 2))(reshaped(X, (batch, r, r, channels, height, width)))
    return reshaped(blocks, (batch, channels, height * r, width * r))


def space2depth(X: Operand, r: int) -> Variable:
    """Rearrange blocks of `r` by `r` pixels into channels: the inverse of `F.depth2space`.

    Args:
        X: Images of shape `(batch, c, height * r, width * r)`.
        r: Downscaling factor.

    Returns:
        Images of shape `(batch, r * r * c, height, width)`.
    """
    X = _images("space2depth", X)
    batch, channels, height, width = X.shape
    if r < 1 or height % r or width % r:
        raise ValueError(f"space2depth: {height} by {width} pixels make no blocks of {r} by {r}")
    blocks = reshaped(X, (batch, channels, height // r, r, width // r, r))
    shape = (batch, channels * r * r, height // r, width // r)
    return reshaped(Transpose((0, 3, 5, 1, 2, 4))(blocks), shape)


def resize_images(
    x: Operand, output_shape: Sequence[int], *, mode: str = "bilinear", align_corners: bool = True
) -> Variable:
    """Resize a batch of images.

    Args:
        x: Images of shape `(batch, channels, height, width)`.
        output_shape: The new `(height, width)`.
        mode: "bilinear" (the default) to interpolate, or "nearest" to copy input pixel
            `i * old // new` to output pixel `i`.
        align_corners: In bilinear mode, align the centres of the corner pixels of input and output
            (the default). If false, align the outer edges of the images.

    Returns:
        Images of shape `(batch, channels, *output_shape)`.

    Example:
        >>> F.resize_images(numpy.array([[[[0.0, 4.0]]]]), (1, 5))
        variable([[[[0., 1., 2., 3., 4.]]]])
    """
    x, sizes = _images("resize_images", typed("resize_images", x)), integers(output_shape)
    check_choice("resize_images: mode", mode, "bilinear", "nearest")
    if len(sizes) != 2 or min(*sizes, *x.shape[2:]) < 1:
        raise ValueError(f"resize_images: cannot resize {x.shape[2:]} pixels to {output_shape}")
    y = widened(x)
    for axis, old, new in zip((2, 3), x.shape[2:], sizes, strict=True):
        pixels = numpy.arange(new)
        if mode == "nearest":
            y = along(y, axis, pixels * old // new)
            continue
        if align_corners:
            places = pixels * (old - 1) / max(new - 1, 1)
        else:
            places = numpy.clip((pixels + 0.5) * old / new - 0.5, 0, old - 1)
        below, above = numpy.floor(places).astype(int), numpy.ceil(places).astype(int)
        # Where both neighbours are the same pixel, use weights of 0.5: a weight of zero would turn
        # infinity into NaN.
        share = numpy.where(below == above, 0.5, places - below).reshape(-1, *[1] * (3 - axis))
        y = along(y, axis, below) * constant(1 - share, y) + along(y, axis, above) * constant(
            share, y
        )
    return as_dtype(y, x.dtype)


def local_response_normalization(
    x: Operand, n: int = 5, k: float = 2, alpha: float = 0.0001, beta: float = 0.75
) -> Variable:
    """Normalise each element by its neighbouring channels (Krizhevsky, Sutskever and Hinton 2012).

    The result is `x / (k + alpha * s)**beta`, where `s` is the sum of `x**2` over the channels at a
    distance of at most `n // 2`.

    Args:
        x: Input of shape `(batch, channels, ...)`.
        n: Width of the window of channels.
        k: Constant added in the divisor.
        alpha: Factor on the sum of squares. It is not divided by `n`.
        beta: Exponent of the divisor.

    Returns:
        A Variable with the shape and dtype of `x`.
    """
    name = "local_response_normalization"
    x = with_ndim(name, typed(name, x), 2)
    if n < 1:
        raise ValueError(f"{name}: n must be positive, not {n}")
    wide, channels = as_dtype(x, numpy.float64), x.shape[1]
    reach = min(n // 2, channels)
    k, alpha, beta = map(plain_number, (k, alpha, beta))

    def neighbours(v: Variable) -> list[Variable]:
        padded = zero_padded(v, [[reach * (axis == 1)] * 2 for axis in range(x.ndim)])
        return [padded[:, start : start + channels] for start in range(2 * reach + 1)]

    def find_scale(*window: Array) -> Array:
        limits, largest = numpy.finfo(float), functools.reduce(numpy.maximum, map(abs, window))
        return largest.clip(max(abs(k) ** 0.5, float(limits.tiny)), float(limits.max))

    if x.dtype != numpy.float64:
        divisor = functools.reduce(operator.add, neighbours(square(wide))) * alpha + k
        return as_dtype(wide * divisor**-beta, x.dtype)
    # No dtype is wide enough for these squares, so each window is rescaled first.
    window = neighbours(x * abs(alpha) ** 0.5)
    scale = Fixed(find_scale)(*window)
    total = functools.reduce(operator.add, [square(v / scale) for v in window])
    divisor = (total if alpha >= 0 else -total) + k / scale / scale
    return x / scale * divisor**-beta * scale ** (1 - 2 * beta)
