"""The base classes of the convolution and transposed convolution layers."""

from collections.abc import Iterator
from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape
from catenary._src.functions.nn.windows import Lengths, check_rank, window_settings
from catenary._src.functions.operands import check_groups
from catenary._src.nn.initializers.fixed import Zero, as_initializer
from catenary._src.nn.initializers.random import LeCunNormal
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter


class ConvolutionBase(Link):
    """A link with kernels `W` and a bias `b`, whose shapes may be inferred from the first input.

    `geometry` is `(ksize, stride, pad, dilate)`.
    """

    def __init__(
        self,
        ndim: int,
        geometry: tuple[Lengths, Lengths, Lengths, Lengths],
        nobias: bool,
        initialW: Any,
        initial_bias: Any,
    ) -> None:
        super().__init__()
        self.ndim = ndim
        self._kernel, self.stride, self.pad, self.dilate = window_settings(
            self._label, ndim, *geometry
        )
        self.ksize = geometry[0]
        with self.init_scope():
            self.W = Parameter(as_initializer(initialW, LeCunNormal()))
            self.b = None if nobias else Parameter(as_initializer(initial_bias, Zero()))

    @property
    def _label(self) -> str:
        return type(self).__name__

    def _initialize(self, in_channels: int) -> None:
        raise NotImplementedError

    def _prepare(self, x: Variable | Array) -> None:
        if self.W.array is None:
            check_rank(self._label, x.shape, self.ndim)  # check before W's shape is permanent
            self._initialize(x.shape[1])


class GroupedConvolution(ConvolutionBase):
    """The base class of grouped convolutions and transposed convolutions.

    `sizes` is `(in_channels, out_channels, ksize)`, and `geometry` is `(stride, pad, dilate)`.
    """

    def __init__(
        self,
        ndim: int,
        sizes: tuple[int | None, Any, Lengths | None],
        geometry: tuple[Lengths, Lengths, Lengths],
        groups: int,
        nobias: bool,
        initialW: Any,
        initial_bias: Any,
    ) -> None:
        if ndim < 1:
            raise ValueError(f"{self._label}: ndim must be at least 1, not {ndim}")
        in_channels, out_channels, ksize = sizes
        if ksize is None:
            in_channels, out_channels, ksize = None, in_channels, out_channels
        if out_channels is None or ksize is None:
            raise TypeError(f"{self._label} needs out_channels and a ksize")
        super().__init__(ndim, (ksize, *geometry), nobias, initialW, initial_bias)
        self.in_channels = in_channels
        self.out_channels: int = out_channels
        self.groups = check_groups(self._label, groups, output=out_channels)
        if in_channels is not None:
            self._initialize(in_channels)
        if self.b is not None:
            self.b.initialize(out_channels)

    def _channel_axes(self, in_channels: int) -> Shape:
        """Return the lengths of the first two axes of `W`."""
        raise NotImplementedError

    def _initialize(self, in_channels: int) -> None:
        check_groups(self._label, self.groups, input=in_channels)
        self.W.initialize(self._channel_axes(in_channels) + self._kernel)

    def _lazy_shape(self, name: str, stored: Shape) -> Shape:
        """Take only the input channels of `W` from the file, so that other axes are checked."""
        if name != "W":
            return stored
        one, two = (self._channel_axes(n * self.groups) + self._kernel for n in (1, 2))
        if len(stored) != len(one):
            return one
        return tuple(a if a == b else n for a, b, n in zip(one, two, stored, strict=True))

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        for name in "in_channels", "out_channels", "ksize", "stride", "pad":
            yield name, getattr(self, name)
        yield "nobias", self.b is None
        yield "dilate", self.dilate
        yield "groups", self.groups
