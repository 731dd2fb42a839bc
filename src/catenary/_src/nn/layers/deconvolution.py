"""Transposed convolution (deconvolution) layers."""

from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape
from catenary._src.functions.nn.convolution import deconvolve
from catenary._src.functions.nn.windows import Lengths, OutSize
from catenary._src.nn.layers.convolution_base import GroupedConvolution


class DeconvolutionND(GroupedConvolution):
    """A transposed convolution layer with any number of spatial axes.

    The layer applies `F.deconvolution_nd`: each input element adds a multiple of a kernel to the
    output. A spatial axis of length `n` gives
    `stride * (n - 1) + dilate * (ksize - 1) + 1 - 2 * pad` outputs. `ksize`, `stride`, `pad` and
    `dilate` each take one int for all spatial axes, or a tuple with an int for each axis.

    Args:
        ndim: The number of spatial axes.
        in_channels: The number of input channels. If it is None or omitted, it is inferred from the
            first input.
        out_channels: The number of output channels.
        ksize: The size of the kernel.
        stride: The step in the output between neighbouring inputs, which is the upsampling factor.
        pad: The number of elements cropped from both sides of each spatial axis of the output.
        nobias: Omit the bias, so that `b` is None.
        outsize: The spatial shape of the output. It must be one that the matching convolution maps
            to the input's. The default is given by the formula above.
        initialW: An initializer, a number or an array for `W`. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for `b`. The default is 0.
        dilate: The spacing between the elements of the kernel.
        groups: The number of groups of channels that are convolved separately. It must divide both
            `in_channels` and `out_channels`.

    Attributes:
        W: The kernels, of shape `(in_channels, out_channels // groups, *ksize)`.
        b: The bias, of shape `(out_channels,)`, or None.

    Example:
        >>> layer = DeconvolutionND(2, 8, 4, stride=2, pad=1)
        >>> layer(numpy.ones((5, 3, 7, 7), "f")).shape, layer.W.shape
        ((5, 8, 14, 14), (3, 8, 4, 4))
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
        outsize: OutSize = None,
        initialW: Any = None,
        initial_bias: Any = None,
        dilate: Lengths = 1,
        groups: int = 1,
    ) -> None:
        sizes, geometry = (in_channels, out_channels, ksize), (stride, pad, dilate)
        super().__init__(ndim, sizes, geometry, groups, nobias, initialW, initial_bias)
        self.outsize = outsize

    def _channel_axes(self, in_channels: int) -> Shape:
        return in_channels, self.out_channels // self.groups

    def forward(self, x: Variable | Array) -> Variable:
        """Apply the transposed convolution.

        Args:
            x: The input, of shape `(batch, in_channels, *spatial)`.

        Returns:
            The output, of shape `(batch, out_channels, *out_spatial)`.
        """
        self._prepare(x)
        options = self.stride, self.pad, self.outsize, self.dilate, self.groups
        return deconvolve(self._label, self.ndim, x, self.W, self.b, *options)


class _FixedRank(DeconvolutionND):
    """The base class of the layers whose class attribute `ndim` gives the spatial axes."""

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        ksize: Lengths,
        stride: Lengths = 1,
        pad: Lengths = 0,
        nobias: bool = False,
        outsize: OutSize = None,
        initialW: Any = None,
        initial_bias: Any = None,
        dilate: Lengths = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(
            self.ndim, in_channels, out_channels, ksize, stride, pad, nobias, outsize, initialW,
            initial_bias, dilate, groups,
        )  # fmt: skip


class Deconvolution1D(_FixedRank):
    """A transposed convolution layer for sequences, of shape `(batch, in_channels, length)`.

    The layer applies `F.deconvolution_nd`. A spatial axis of length `n` gives
    `stride * (n - 1) + dilate * (ksize - 1) + 1 - 2 * pad` outputs.

    Args:
        in_channels: The number of input channels, or None to infer it from the first input.
        out_channels: The number of output channels.
        ksize: The size of the kernel.
        stride: The step in the output between neighbouring inputs, which is the upsampling factor.
        pad: The number of elements cropped from both sides of each spatial axis of the output.
        nobias: Omit the bias, so that `b` is None.
        outsize: The spatial shape of the output. It must be one that the matching convolution maps
            to the input's. The default is given by the formula above.
        initialW: An initializer, a number or an array for `W`. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for `b`. The default is 0.
        dilate: The spacing between the elements of the kernel.
        groups: The number of groups of channels that are convolved separately. It must divide both
            `in_channels` and `out_channels`.

    Attributes:
        W: The kernels, of shape `(in_channels, out_channels // groups, *ksize)`.
        b: The bias, of shape `(out_channels,)`, or None.

    Example:
        >>> Deconvolution1D(1, 1, 2, stride=2, initialW=1)(numpy.array([[[1, 2]]], "f")).array
        array([[[1., 1., 2., 2.]]], dtype=float32)
    """

    ndim = 1


class Deconvolution2D(DeconvolutionND):
    """A transposed convolution layer for images, of shape `(batch, in_channels, height, width)`.

    The layer applies `F.deconvolution_nd`, and corresponds to PyTorch's `ConvTranspose2d`. A
    spatial axis of length `n` gives `stride * (n - 1) + dilate * (ksize - 1) + 1 - 2 * pad`
    outputs. `ksize`, `stride`, `pad` and `dilate` each take one int for all spatial axes, or a
    tuple with an int for each axis.

    Args:
        in_channels: The number of input channels. If it is None or omitted, it is inferred from the
            first input.
        out_channels: The number of output channels.
        ksize: The size of the kernel.
        stride: The step in the output between neighbouring inputs, which is the upsampling factor.
        pad: The number of elements cropped from both sides of each spatial axis of the output.
        nobias: Omit the bias, so that `b` is None.
        outsize: The spatial shape of the output. It must be one that the matching convolution maps
            to the input's. The default is given by the formula above.
        initialW: An initializer, a number or an array for `W`. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for `b`. The default is 0.
        dilate: The spacing between the elements of the kernel.
        groups: The number of groups of channels that are convolved separately. It must divide both
            `in_channels` and `out_channels`.

    Attributes:
        W: The kernels, of shape `(in_channels, out_channels // groups, *ksize)`.
        b: The bias, of shape `(out_channels,)`, or None.

    Example:
        >>> Deconvolution2D(8, 3, ksize=4, stride=2, pad=1)(numpy.ones((5, 8, 7, 7), "f")).shape
        (5, 3, 14, 14)
    """

    def __init__(
        self,
        in_channels: int | None,
        out_channels: Lengths,
        ksize: Lengths | None = None,
        stride: Lengths = 1,
        pad: Lengths = 0,
        nobias: bool = False,
        outsize: OutSize = None,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        dilate: Lengths = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(
            2, in_channels, out_channels, ksize, stride, pad, nobias, outsize, initialW,
            initial_bias, dilate, groups,
        )  # fmt: skip


class Deconvolution3D(_FixedRank):
    """A transposed convolution layer for volumes.

    The layer applies `F.deconvolution_nd` to inputs of shape
    `(batch, in_channels, depth, height, width)`. A spatial axis of length `n` gives
    `stride * (n - 1) + dilate * (ksize - 1) + 1 - 2 * pad` outputs. `ksize`, `stride`, `pad` and
    `dilate` each take one int for all spatial axes, or a tuple with an int for each axis.

    Args:
        in_channels: The number of input channels, or None to infer it from the first input.
        out_channels: The number of output channels.
        ksize: The size of the kernel.
        stride: The step in the output between neighbouring inputs, which is the upsampling factor.
        pad: The number of elements cropped from both sides of each spatial axis of the output.
        nobias: Omit the bias, so that `b` is None.
        outsize: The spatial shape of the output. It must be one that the matching convolution maps
            to the input's. The default is given by the formula above.
        initialW: An initializer, a number or an array for `W`. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for `b`. The default is 0.
        dilate: The spacing between the elements of the kernel.
        groups: The number of groups of channels that are convolved separately. It must divide both
            `in_channels` and `out_channels`.

    Attributes:
        W: The kernels, of shape `(in_channels, out_channels // groups, *ksize)`.
        b: The bias, of shape `(out_channels,)`, or None.
    """

    ndim = 3
