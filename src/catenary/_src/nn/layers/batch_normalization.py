"""The batch normalisation layer."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from numpy.typing import DTypeLike

from catenary._src.autograd.variable import Variable, as_array
from catenary._src.base.arrays import Array, Shape
from catenary._src.base.config import config, get_dtype
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.nn.batch_normalization import (
    batch_normalization,
    channel_shape,
    fixed_batch_normalization,
)
from catenary._src.functions.operands import Axes, integers
from catenary._src.nn.initializers.base import CastingInitializer, generate_array
from catenary._src.nn.initializers.fixed import One, Zero, as_initializer
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Copies, Parameter


class BatchNormalization(Link):
    """Batch normalisation: `gamma * (x - mean) / sqrt(var + eps) + beta`.

    While `config.train` is true, the layer applies `F.batch_normalization`: `mean` and `var` are
    those of the batch, and each running statistic becomes `decay * old + (1 - decay) * new`.
    Otherwise `mean` and `var` are the running statistics. If a batch's statistics are not finite in
    some channel, that channel's running statistics are not updated.

    Args:
        size: The number of channels, or the shape of `gamma` and `beta`. If it is None, it is
            inferred from `axis` and the first input. Give at least one of `size` and `axis`.
        decay: The weight of the old value in the running statistics. It equals PyTorch's
            `1 - momentum`.
        eps: Added to the variance to avoid division by zero.
        dtype: The dtype of the parameters and the running statistics. The default is
            `config.dtype`, or float32 if that is `ct.mixed16`.
        use_gamma: Learn a scale. Otherwise `gamma` is None.
        use_beta: Learn a shift. Otherwise `beta` is None.
        initial_gamma: An initializer, a number or an array for `gamma`. The default is 1.
        initial_beta: An initializer, a number or an array for `beta`. The default is 0.
        axis: The axes to average over. By default `size` describes the axes from axis 1 on, and all
            other axes are averaged over.
        initial_avg_mean: An initializer, a number or an array for `avg_mean`. The default is 0.
        initial_avg_var: An initializer, a number or an array for `avg_var`. The default is 1.

    Attributes:
        gamma: The scale, of shape `size`, or None.
        beta: The shift, of shape `size`, or None.
        avg_mean: The running mean, an array of shape `size`.
        avg_var: The running unbiased variance, an array of shape `size`.
        N: The number of training calls with `finetune=True` since `start_finetuning`.

    Example:
        >>> layer = BatchNormalization(1, decay=0.5)
        >>> y = layer(numpy.array([[1], [5]], "f"))
        >>> layer.avg_mean, layer.avg_var
        (array([1.5], dtype=float32), array([4.5], dtype=float32))
    """

    _dynamic_scalars = True
    avg_mean: Array
    avg_var: Array
    N: int

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        decay: float = 0.9,
        eps: float = 2e-5,
        dtype: DTypeLike | None = None,
        use_gamma: bool = True,
        use_beta: bool = True,
        initial_gamma: Any = None,
        initial_beta: Any = None,
        axis: Axes = None,
        initial_avg_mean: Any = None,
        initial_avg_var: Any = None,
    ) -> None:
        super().__init__()
        if size is None and axis is None:
            raise RuntimeError("BatchNormalization needs a size or an axis")
        self.decay, self.eps = decay, eps
        self.axis = None if axis is None else integers(axis)
        self._dtype = get_dtype(dtype, map_mixed16="float32")
        self._initial_mean = CastingInitializer(
            as_initializer(initial_avg_mean, Zero()), self._dtype
        )
        self._initial_var = CastingInitializer(as_initializer(initial_avg_var, One()), self._dtype)
        gamma = Parameter(CastingInitializer(as_initializer(initial_gamma, One()), self._dtype))
        beta = Parameter(CastingInitializer(as_initializer(initial_beta, Zero()), self._dtype))
        with self.init_scope():
            self.gamma = gamma if use_gamma else None
            self.beta = beta if use_beta else None
        self.add_persistent("avg_mean", None)
        self.add_persistent("avg_var", None)
        self.add_persistent("N", 0)
        if size is None:
            self._lazy_copies = Copies([self])
        else:
            self._initialize(integers(size))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_lazy_copies" in state:
            self._lazy_copies.add(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute, and share the first running statistics with shallow copies.

        The statistics may come from the first call or from a file.
        """
        if name in ("avg_mean", "avg_var") and value is not None:
            for clone in list(vars(self).get("_lazy_copies", ())):
                if getattr(clone, name) is None:
                    vars(clone)[name] = value
                if clone.avg_mean is not None and clone.avg_var is not None:
                    vars(clone).pop("_lazy_copies", None)
        super().__setattr__(name, value)

    def _initialize(self, shape: Shape) -> None:
        tracing.abandon()
        for parameter in (self.gamma, self.beta):
            if parameter is not None and parameter.array is None:
                parameter.initialize(shape)
        self.avg_var = self.device.send(generate_array(self._initial_var, shape, numpy))
        self.avg_mean = self.device.send(generate_array(self._initial_mean, shape, numpy))

    def _lazy_persistent(self, name: str, stored: Array) -> tuple[Shape, numpy.dtype[Any]]:
        if name not in ("avg_mean", "avg_var"):
            return super()._lazy_persistent(name, stored)
        known = [x for x in map(as_array, (self.gamma, self.beta, self.avg_mean)) if x is not None]
        return (known[0] if known else stored).shape, self._dtype

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        shape = getattr(self.avg_mean, "shape", None)
        yield "size", shape[0] if shape is not None and len(shape) == 1 else shape
        yield "decay", self.decay
        yield "eps", self.eps
        yield "dtype", self._dtype
        yield "use_gamma", self.gamma is not None
        yield "use_beta", self.beta is not None

    def forward(self, x: Variable | Array, *, finetune: bool = False) -> Variable:
        """Normalise a batch.

        Args:
            x: The batch, usually of shape `(batch, channels, ...)`.
            finetune: In training mode, make the running statistics the plain mean over the batches
                since `start_finetuning`, instead of a moving average.

        Returns:
            The normalised batch, with the shape and dtype of `x`.
        """
        if self.avg_mean is None:
            self._initialize(channel_shape(x.shape, self.axis))
        mean, var = self.avg_mean, self.avg_var
        gamma = self.xp.ones(mean.shape, mean.dtype) if self.gamma is None else self.gamma
        beta = self.xp.zeros(mean.shape, mean.dtype) if self.beta is None else self.beta
        if not config.train:
            return fixed_batch_normalization(x, gamma, beta, mean, var, self.eps, self.axis)
        decay = 1 - 1 / (self.N + 1) if finetune else self.decay
        y = batch_normalization(
            x, gamma, beta, eps=self.eps, running_mean=mean, running_var=var, decay=decay,
            axis=self.axis,
        )  # fmt: skip
        if finetune and not config.in_recomputing:
            self.N += 1
        return y

    def start_finetuning(self) -> None:
        """Make the next call with `finetune=True` replace the running statistics."""
        self.N = 0
