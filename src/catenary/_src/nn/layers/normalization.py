"""Layers that normalise each example by its own statistics."""

from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array
from catenary._src.functions.nn.normalization import (
    check_has_channels,
    check_is_matrix,
    group_normalization,
    layer_normalization,
)
from catenary._src.functions.operands import check_groups
from catenary._src.nn.initializers.fixed import One, Zero, as_initializer
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter


class _ScaleAndShift(Link):
    def __init__(self, size: int | None, eps: float, initial_gamma: Any, initial_beta: Any) -> None:
        super().__init__()
        self.eps = eps
        with self.init_scope():
            self.gamma = Parameter(as_initializer(initial_gamma, One()), size)
            self.beta = Parameter(as_initializer(initial_beta, Zero()), size)

    def _initialize(self, size: int) -> None:
        self.gamma.initialize(size)
        self.beta.initialize(size)


class LayerNormalization(_ScaleAndShift):
    """Layer normalisation: `gamma * (x - mean) / sqrt(var + eps) + beta`.

    The layer applies `F.layer_normalization`, with the mean and variance of each row.

    Args:
        size: The number of features, or None to infer it from the first input.
        eps: Added to the variance to avoid division by zero.
        initial_gamma: An initializer, a number or an array for `gamma`. The default is 1.
        initial_beta: An initializer, a number or an array for `beta`. The default is 0.

    Attributes:
        gamma: The scale, of shape `(size,)`.
        beta: The shift, of shape `(size,)`.

    Example:
        >>> LayerNormalization(eps=0)(numpy.array([[1, 5]], "f"))
        variable([[-1.,  1.]])
    """

    def __init__(
        self,
        size: int | None = None,
        eps: float = 1e-6,
        initial_gamma: Any = None,
        initial_beta: Any = None,
    ) -> None:
        super().__init__(size, eps, initial_gamma, initial_beta)

    def forward(self, x: Variable | Array) -> Variable:
        """Normalise each row of `x`, of shape `(batch, size)`, and return the rows."""
        if self.gamma.array is None:
            check_is_matrix("LayerNormalization", x)  # check before the size becomes permanent
            self._initialize(x.shape[1])
        return layer_normalization(x, self.gamma, self.beta, self.eps)


class GroupNormalization(_ScaleAndShift):
    """Group normalisation: `gamma * (x - mean) / sqrt(var + eps) + beta`.

    The layer applies `F.group_normalization`. The mean and variance are taken for each example,
    over each group of adjacent channels and all spatial positions.

    Args:
        groups: The number of groups, which must divide the number of channels.
        size: The number of channels, or None to infer it from the first input.
        eps: Added to the variance to avoid division by zero.
        initial_gamma: An initializer, a number or an array for `gamma`. The default is 1.
        initial_beta: An initializer, a number or an array for `beta`. The default is 0.

    Attributes:
        gamma: The scale, of shape `(size,)`.
        beta: The shift, of shape `(size,)`.

    Example:
        >>> layer = GroupNormalization(2)
        >>> layer(numpy.ones((5, 6, 4, 4), "f")).shape, layer.gamma.shape
        ((5, 6, 4, 4), (6,))
    """

    def __init__(
        self,
        groups: int,
        size: int | None = None,
        eps: float = 1e-5,
        initial_gamma: Any = None,
        initial_beta: Any = None,
    ) -> None:
        super().__init__(size, eps, initial_gamma, initial_beta)
        self.groups = check_groups("GroupNormalization", groups, input=size or 0)

    def forward(self, x: Variable | Array) -> Variable:
        """Normalise `x`, of shape `(batch, size, ...)`, and return a result of that shape."""
        if self.gamma.array is None:
            check_has_channels("GroupNormalization", x)
            check_groups("GroupNormalization", self.groups, input=x.shape[1])
            self._initialize(x.shape[1])
        return group_normalization(x, self.groups, self.gamma, self.beta, self.eps)
