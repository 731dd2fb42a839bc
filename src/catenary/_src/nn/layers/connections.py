"""The fully connected layer and the embedding layer."""

import math
from collections.abc import Iterator
from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape
from catenary._src.functions.array.indexing import embed_id
from catenary._src.functions.linalg.products import linear
from catenary._src.nn.initializers.fixed import Zero, as_initializer
from catenary._src.nn.initializers.random import LeCunNormal, Normal
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter


class Linear(Link):
    """A fully connected layer: `x @ W.T + b`.

    Args:
        in_size: The number of input features. If it is None or omitted, as in `Linear(10)`, it is
            inferred from the first input.
        out_size: The number of output features.
        nobias: Omit the bias, so that `b` is None.
        initialW: An initializer, a number or an array for `W`. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for `b`. The default is 0.

    Attributes:
        W: The weights, of shape `(out_size, in_size)`.
        b: The bias, of shape `(out_size,)`, or None.

    Example:
        >>> layer = Linear(3)
        >>> layer(numpy.ones((5, 2, 4), "f")).shape, layer.W.shape
        ((5, 3), (3, 8))
    """

    def __init__(
        self,
        in_size: int | None,
        out_size: int | None = None,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        super().__init__()
        if out_size is None:
            in_size, out_size = None, in_size
        if out_size is None:
            raise TypeError("Linear needs an out_size")
        self.in_size, self.out_size = in_size, out_size
        shape = None if in_size is None else (out_size, in_size)
        with self.init_scope():
            self.W = Parameter(as_initializer(initialW, LeCunNormal()), shape)
            self.b = None if nobias else Parameter(as_initializer(initial_bias, Zero()), out_size)

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        yield "in_size", self.in_size
        yield "out_size", self.out_size
        yield "nobias", self.b is None

    def _lazy_shape(self, name: str, stored: Shape) -> Shape:
        """Take only the input size of `W` from the file, so that the output size is checked."""
        return (self.out_size, stored[-1] if stored else 1) if name == "W" else stored

    def forward(self, x: Variable | Array, n_batch_axes: int = 1) -> Variable:
        """Apply the layer.

        Args:
            x: The input. The axes after the batch axes are flattened into `in_size` features.
            n_batch_axes: The number of leading axes that are batch axes. Use `x.ndim - 1` to
                transform only the last axis, as PyTorch does.

        Returns:
            The output, with the batch axes of `x` followed by one axis of length `out_size`.
        """
        if self.W.array is None:
            if not 0 < n_batch_axes < x.ndim:  # check before the shape of W becomes permanent
                raise ValueError(
                    f"Linear: x of shape {x.shape} has no features after {n_batch_axes} batch axes"
                )
            self.W.initialize((self.out_size, math.prod(x.shape[n_batch_axes:])))
        return linear(x, self.W, self.b, n_batch_axes=n_batch_axes)


class EmbedID(Link):
    """An embedding layer: a table with one learned vector for each integer id.

    Args:
        in_size: The number of ids, such as the size of a vocabulary.
        out_size: The length of each vector.
        initialW: An initializer, a number or an array for `W`. The default is standard normal.
        ignore_label: An id, such as that of padding, which gives zeros and gets no gradient.

    Attributes:
        W: The table, of shape `(in_size, out_size)`.

    Example:
        >>> EmbedID(10, 4)(numpy.array([[1, 2, 9]], "i")).shape
        (1, 3, 4)
    """

    def __init__(
        self, in_size: int, out_size: int, initialW: Any = None, ignore_label: int | None = None
    ) -> None:
        super().__init__()
        self.ignore_label = ignore_label
        with self.init_scope():
            self.W = Parameter(as_initializer(initialW, Normal(1.0)), (in_size, out_size))

    def forward(self, x: Variable | Array) -> Variable:
        """Look up the vector of each id.

        Args:
            x: Integer ids, of any shape.

        Returns:
            The vectors, of shape `(*x.shape, out_size)`.
        """
        return embed_id(x, self.W, ignore_label=self.ignore_label)
