"""The Variables that an optimizer trains."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy

from catenary._autograd.variable import Variable, Writer
from catenary._backend import tracing
from catenary._backend.arrays import Array, is_array
from catenary._backend.devices import CPU, Device
from catenary.initializers._base import generate_array, own_dtype
from catenary.initializers._fixed import NaN, as_initializer


class Parameter(Variable):
    """A Variable that a link owns and an optimizer updates. Its shape may be left for later.

    The gradient of a newly filled parameter is NaN, so that a forgotten `cleargrads` shows.

    Args:
        initializer: A callable that fills an array, a number, or None for NaN. An array is taken
            as the value itself, with no copy, unless `shape` is given too.
        shape: The shape. Without it there is no array until `initialize` is called.
        name: A name for error messages.
        layout: The order of the axes in memory. Only None, the standard order, is offered.

    Attributes:
        initializer: What `initialize` fills the array with.
        update_rule: What `update` applies. An optimizer's `setup` sets it.

    >>> p = Parameter(1.5)
    >>> p.is_initialized
    False
    >>> p.initialize((2,))
    >>> p
    variable([1.5, 1.5])
    """

    initializer: Any = None
    _writer = Writer.LIBRARY
    _first_device: Device = CPU  # where its array is made, if it has none

    def __init__(
        self,
        initializer: Any = None,
        shape: int | Sequence[int] | None = None,
        name: str | None = None,
        *,
        layout: None = None,
    ) -> None:
        if layout is not None:
            raise ValueError(f"parameters have the standard layout only, not {layout!r}")
        is_value = shape is None and is_array(initializer)
        super().__init__(initializer if is_value else None, name=name)
        self.initializer = initializer if is_value else as_initializer(initializer, NaN())
        self.update_rule: Any = None
        self._first_gradient: float | None = numpy.nan
        # Until there is an array: all the parameters that are to share it.
        self._sharers: list[Parameter] = []
        if shape is not None:
            self.initialize(shape)

    @property
    def is_initialized(self) -> bool:
        """Whether there is an array yet."""
        return self._array is not None

    @property
    def dtype(self) -> numpy.dtype[Any]:
        """The dtype of the array, or the one that it would get now."""
        return own_dtype(self.initializer, None) if self._array is None else self._array.dtype

    @property
    def device(self) -> Device:
        """The device that holds the value, or that will."""
        return self._first_device if self._array is None else super().device

    def _arrays(self) -> list[Array]:
        rule = self.update_rule
        return super()._arrays() + (rule._arrays() if hasattr(rule, "_arrays") else [])

    def _arrive(self, device: Device, sent: Callable[[Array], Array]) -> None:
        super()._arrive(device, sent)
        if self._first_device != device:
            self._first_device = device
        if hasattr(self.update_rule, "_arrive"):
            self.update_rule._arrive(sent)

    def initialize(self, shape: int | Sequence[int]) -> None:
        """Make a new array of this shape, and fill it with the initializer."""
        tracing.abandon()
        initializer = as_initializer(self.initializer, NaN())
        self._adopt(generate_array(initializer, shape, numpy, own_dtype(initializer, self.dtype)))

    def _adopt(self, array: Array) -> None:
        """Start afresh with `array`, as do those that were waiting to share it."""
        array = self.device.send(array)
        waiting = [other for other in self._sharers if other is not self and other._array is None]
        for parameter in (self, *waiting):
            fill = parameter._first_gradient
            parameter.array = array
            parameter.grad = None if fill is None else numpy.full_like(array, fill)
            parameter._first_gradient, parameter._sharers = numpy.nan, []

    def _share(self) -> Self:
        """A parameter with the same array, now or once there is one, and no gradient."""
        twin = copy.copy(self)
        twin.cleargrad()
        if self._array is None:
            twin._sharers = self._sharers = self._sharers or [self]
            self._sharers.append(twin)
        return twin

    def cleargrad(self) -> None:
        """Set the gradient to None. Before `initialize`, this decides the first gradient."""
        super().cleargrad()
        if self._array is None:
            self._first_gradient = None

    def zerograd(self) -> None:
        """Set the gradient to zeros. Before `initialize`, this decides the first gradient."""
        if self._array is None:
            self._first_gradient = 0.0
        else:
            super().zerograd()

    def update(self) -> None:
        """Take one step by the update rule, if there is one."""
        if self.update_rule is not None:
            self.update_rule.update(self)
