"""Convolution layers."""

from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape
from catenary._src.functions.nn.convolution import convolve, depthwise_convolution_2d
from catenary._src.functions.nn.windows import Lengths
from catenary._src.nn.layers.convolution_base import ConvolutionBase, GroupedConvolution


class ConvolutionND(GroupedConvolution):
    """A convolution layer with any number of spatial axes. It applies `F.convolution_nd`.

    A spatial axis of length `n` gives `(n + 2 * pad - dilate * (ksize - 1) - 1) // stride + 1`
    outputs. `ksize`, `stride`, `pad` and `dilate` each take one int for all spatial axes, or a
    tuple with an int for each axis.

    Args:
        ndim: The number of spatial axes.
        in_channels: The number of input channels. If it is None or omitted, it is inferred from the
            first input.
        out_channels: The number of output channels.
        ksize: The size of the kernel.
        stride: The step between windows.
        pad: The number of zeros added on both sides of each spatial axis.
        nobias: Omit the bias, so that `b` is None.
        initialW: An initializer, a number or an array for `W`. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for `b`. The default is 0.
        cover_all: Add a last window that extends past the padding, if the other windows leave part
            of the input uncovered.
        dilate: The spacing between the elements of the kernel.
        groups: The number of groups of channels that are convolved separately. It must divide both
            `in_channels` and `out_channels`.

    Attributes:
        W: The kernels, of shape `(out_channels, in_channels // groups, *ksize)`.
        b: The bias, of shape `(out_channels,)`, or None.

    Example:
        >>> layer = ConvolutionND(2, 8, 3, stride=2, pad=1)
        >>> layer(numpy.ones((5, 4, 10, 10), "f")).shape, layer.W.shape
        ((5, 8, 5, 5), (8, 4, 3, 3))
    """

    def __init__(
        self,
        ndim: int,
        in_channels: int | None,
        out_channels: Lengths,
        ksize: Lengths | None = None,
        stride: Lengths = 1,
        pad: Lengths = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        cover_all: bool = False,
        dilate: Lengths = 1,
        groups: int = 1,
    ) -> None:
        sizes, geometry = (in_channels, out_channels, ksize), (stride, pad, dilate)
        super().__init__(ndim, sizes, geometry, groups, nobias, initialW, initial_bias)
        self.cover_all = cover_all

    def _channel_axes(self, in_channels: int) -> Shape:
        return self.out_channels, in_channels // self.groups

    def forward(self, x: Variable | Array) -> Variable:
        """Apply the convolution.

        Args:
            x: The input, of shape `(batch, in_channels, *spatial)`.

        Returns:
            The output, of shape `(batch, out_channels, *out_spatial)`.
        """
        self._prepare(x)
        options = self.stride, self.pad, self.cover_all, self.dilate, self.groups
        return convolve(self._label, self.ndim, x, self.W, self.b, *options)


class _FixedRank(ConvolutionND):
    """The base class of the layers whose class attribute `ndim` gives the spatial axes."""

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        ksize: Lengths,
        stride: Lengths = 1,
        pad: Lengths = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        cover_all: bool = False,
        dilate: Lengths = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(
            self.ndim, in_channels, out_channels, ksize, stride, pad, nobias, initialW,
            initial_bias, cover_all, dilate, groups,
        )  # fmt: skip


class Convolution1D(_FixedRank):
    """A convolution layer for sequences, of shape `(batch, in_channels, length)`.

    With one group, and with the input taken as zero outside its bounds:

        y[n, o, i] = b[o] + sum over c, k of W[o, c, k] * x[n, c, i * stride + k * dilate - pad]

    A spatial axis of length `n` gives `(n + 2 * pad - dilate * (ksize - 1) - 1) // stride + 1`
    outputs.

    Args:
        in_channels: The number of input channels, or None to infer it from the first input.
        out_channels: The number of output channels.
        ksize: The size of the kernel.
        stride: The step between windows.
        pad: The number of zeros added on both sides of each spatial axis.
        nobias: Omit the bias, so that `b` is None.
        initialW: An initializer, a number or an array for `W`. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for `b`. The default is 0.
        cover_all: Add a last window that extends past the padding, if the other windows leave part
            of the input uncovered.
        dilate: The spacing between the elements of the kernel.
        groups: The number of groups of channels that are convolved separately. It must divide both
            `in_channels` and `out_channels`.

    Attributes:
        W: The kernels, of shape `(out_channels, in_channels // groups, ksize)`.
        b: The bias, of shape `(out_channels,)`, or None.

    Example:
        >>> Convolution1D(1, 1, 2, initialW=1)(numpy.array([[[1, 2, 3, 4]]], "f")).array
        array([[[3., 5., 7.]]], dtype=float32)
    """

    ndim = 1


class Convolution2D(ConvolutionND):
    """A convolution layer for images, of shape `(batch, in_channels, height, width)`.

    As in PyTorch, the kernel is not flipped. With the default `stride`, `pad`, `dilate` and
    `groups`:

        y[n, o, i, j] = b[o] + sum over c, p, q of W[o, c, p, q] * x[n, c, i + p, j + q]

    A spatial axis of length `n` gives `(n + 2 * pad - dilate * (ksize - 1) - 1) // stride + 1`
    outputs. `ksize`, `stride`, `pad` and `dilate` each take an int or a pair
    `(vertical, horizontal)`.

    Args:
        in_channels: The number of input channels. If it is None or omitted, as in
            `Convolution2D(16, 3)`, it is inferred from the first input.
        out_channels: The number of output channels.
        ksize: The size of the kernel.
        stride: The step between windows.
        pad: The number of zeros added on both sides of each spatial axis.
        nobias: Omit the bias, so that `b` is None.
        initialW: An initializer, a number or an array for `W`. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for `b`. The default is 0.
        dilate: The spacing between the elements of the kernel.
        groups: The number of groups of channels that are convolved separately. It must divide both
            `in_channels` and `out_channels`.

    Attributes:
        W: The kernels, of shape `(out_channels, in_channels // groups, *ksize)`.
        b: The bias, of shape `(out_channels,)`, or None.

    Example:
        >>> layer = Convolution2D(3, 16, ksize=3, stride=2, pad=1)
        >>> layer(numpy.ones((5, 3, 8, 8), "f")).shape, layer.W.shape
        ((5, 16, 4, 4), (16, 3, 3, 3))
    """

    def __init__(
        self,
        in_channels: int | None,
        out_channels: Lengths,
        ksize: Lengths | None = None,
        stride: Lengths = 1,
        pad: Lengths = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        dilate: Lengths = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(
            2, in_channels, out_channels, ksize, stride, pad, nobias, initialW, initial_bias,
            False, dilate, groups,
        )  # fmt: skip


class Convolution3D(_FixedRank):
    """A convolution layer for volumes, of shape `(batch, in_channels, depth, height, width)`.

    The layer applies `F.convolution_nd`. A spatial axis of length `n` gives
    `(n + 2 * pad - dilate * (ksize - 1) - 1) // stride + 1` outputs. `ksize`, `stride`, `pad` and
    `dilate` each take one int for all spatial axes, or a tuple with an int for each axis.

    Args:
        in_channels: The number of input channels, or None to infer it from the first input.
        out_channels: The number of output channels.
        ksize: The size of the kernel.
        stride: The step between windows.
        pad: The number of zeros added on both sides of each spatial axis.
        nobias: Omit the bias, so that `b` is None.
        initialW: An initializer, a number or an array for `W`. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for `b`. The default is 0.
        cover_all: Add a last window that extends past the padding, if the other windows leave part
            of the input uncovered.
        dilate: The spacing between the elements of the kernel.
        groups: The number of groups of channels that are convolved separately. It must divide both
            `in_channels` and `out_channels`.

    Attributes:
        W: The kernels, of shape `(out_channels, in_channels // groups, *ksize)`.
        b: The bias, of shape `(out_channels,)`, or None.
    """

    ndim = 3


class DilatedConvolution2D(ConvolutionND):
    """A dilated convolution layer for images, of shape `(batch, in_channels, height, width)`.

    The layer computes the same as `Convolution2D` with one group, but takes `dilate` as a
    positional argument. `ksize`, `stride`, `pad` and `dilate` each take one int for all spatial
    axes, or a tuple with an int for each axis.

    Args:
        in_channels: The number of input channels. If it is None or omitted, it is inferred from the
            first input.
        out_channels: The number of output channels.
        ksize: The size of the kernel.
        stride: The step between windows.
        pad: The number of zeros added on both sides of each spatial axis.
        dilate: The spacing between the elements of the kernel.
        nobias: Omit the bias, so that `b` is None.
        initialW: An initializer, a number or an array for `W`. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for `b`. The default is 0.

    Attributes:
        W: The kernels, of shape `(out_channels, in_channels, *ksize)`.
        b: The bias, of shape `(out_channels,)`, or None.
    """

    def __init__(
        self,
        in_channels: int | None,
        out_channels: Lengths,
        ksize: Lengths | None = None,
        stride: Lengths = 1,
        pad: Lengths = 0,
        dilate: Lengths = 1,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        super().__init__(
            2, in_channels, out_channels, ksize, stride, pad, nobias, initialW, initial_bias,
            False, dilate,
        )  # fmt: skip


class DepthwiseConvolution2D(ConvolutionBase):
    """A layer that convolves each channel of an image separately.

    The layer applies `F.depthwise_convolution_2d`: the kernel `W[m, c]` maps input channel `c` to
    output channel `c * channel_multiplier + m`. `ksize`, `stride` and `pad` each take an int or a
    pair `(vertical, horizontal)`.

    Args:
        in_channels: The number of input channels, or None to infer it from the first input.
        channel_multiplier: The number of output channels for each input channel.
        ksize: The size of the kernel.
        stride: The step between windows.
        pad: The number of zeros added on both sides of each spatial axis.
        nobias: Omit the bias, so that `b` is None.
        initialW: An initializer, a number or an array for `W`. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for `b`. The default is 0.

    Attributes:
        W: The kernels, of shape `(channel_multiplier, in_channels, *ksize)`.
        b: The bias, of shape `(channel_multiplier * in_channels,)`, or None.

    Example:
        >>> DepthwiseConvolution2D(None, 2, 3)(numpy.ones((5, 4, 8, 8), "f")).shape
        (5, 8, 6, 6)
    """

    def __init__(
        self,
        in_channels: int | None,
        channel_multiplier: int,
        ksize: Lengths,
        stride: Lengths = 1,
        pad: Lengths = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        super().__init__(2, (ksize, stride, pad, 1), nobias, initialW, initial_bias)
        self.channel_multiplier = channel_multiplier
        if in_channels is not None:
            self._initialize(in_channels)

    def _initialize(self, in_channels: int) -> None:
        self.W.initialize((self.channel_multiplier, in_channels, *self._kernel))
        if self.b is not None:
            self.b.initialize(self.channel_multiplier * in_channels)

    def forward(self, x: Variable | Array) -> Variable:
        """Apply the convolution.

        Args:
            x: The input, of shape `(batch, in_channels, height, width)`.

        Returns:
            The output, of shape `(batch, in_channels * channel_multiplier, out_height, out_width)`.
        """
        self._prepare(x)
        return depthwise_convolution_2d(x, self.W, self.b, self.stride, self.pad)
