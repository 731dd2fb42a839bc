"""`Parameter`, the Variable that a link owns and an optimizer trains."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy

from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.variable import Variable
from catenary._src.autograd.variable_node import Writer
from catenary._src.base.arrays import Array, is_array
from catenary._src.base.config import get_dtype
from catenary._src.base.copy_on_write import copy_if_result
from catenary._src.base.devices import CPU, Device
from catenary._src.base.provenance import picklable
from catenary._src.base.tracing_hooks import tracing
from catenary._src.nn.initializers.base import generate_array, initializer_dtype
from catenary._src.nn.initializers.fixed import NaN, as_initializer

_set_variable_array = vars(Variable)["array"].fset


@picklable
class RuleOwner:
    """A token that identifies the optimizer to which a parameter's `update_rule` belongs."""

    __slots__ = ()


@picklable
class Copies(weakref.WeakSet[Any]):
    """A weak set of an object and its shallow copies.

    The set is empty after a deep copy or unpickling, so each member adds itself in `__setstate__`.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return Copies, ()


class Parameter(Variable):
    """A trainable Variable, which a link owns and an optimizer updates.

    A parameter may start uninitialised, with no array, until its shape is known. The gradient of a
    newly initialised parameter is NaN, so that a forgotten `cleargrads` is noticed.

    Args:
        initializer: A callable that fills an array, a number, an array, or None for NaN. If an
            array is given without `shape`, it becomes the parameter's array. It is then copied only
            if it is the result of a function, which a graph may still need.
        shape: The shape. With None, the parameter has no array until `initialize` is called.
        name: A name for error messages.
        layout: The order of the axes in memory. Only None, the standard order, is supported.

    Attributes:
        initializer: The initializer that `initialize` uses.
        update_rule: The `ct.UpdateRule` that `update` applies, which an optimizer's `setup` sets.
            If several optimizers train the parameter, this is the rule of the one that is updating,
            or else of the one that was set up last.

    Example:
        >>> p = Parameter(1.5)
        >>> p.is_initialized
        False
        >>> p.initialize((2,))
        >>> p
        variable([1.5, 1.5])
    """

    # These matter only to initialisation. They are slots so that compiled steps do not guard them.
    __slots__ = ("_copies", "_first_dtype")

    initializer: Any = None
    _rule_owner: RuleOwner | None = None
    _starts_disabled = False  # set by `disable_update` while there is no update rule
    _writer = Writer.LIBRARY
    _first_device: Device = CPU  # the device on which `initialize` creates the array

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
        if is_value:
            initializer = copy_if_result(initializer)
        super().__init__(initializer if is_value else None, name=name)
        self.initializer = initializer if is_value else as_initializer(initializer, NaN())
        self.update_rule: Any = None
        self._first_gradient: float | None = numpy.nan
        self._first_dtype = get_dtype()
        self._copies = Copies([self])
        if shape is not None:
            self.initialize(shape)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"copies": self._copies, "dtype": self._first_dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "copies" not in state:
            state = self._upgraded_state()
        self._copies, self._first_dtype = state["copies"], state["dtype"]
        self._copies.add(self)

    def _upgraded_state(self) -> dict[str, Any]:
        """Build the state that a version 0.1 pickle lacks.

        That version listed a parameter's shallow copies only while they were uninitialised.
        """
        listed = vars(self).pop("_sharers", ())
        copies = next((x._copies for x in listed if hasattr(x, "_copies")), Copies())
        if self.update_rule is not None:
            self._rule_owner = RuleOwner()
        return {"copies": copies, "dtype": get_dtype()}

    def _set_array(self, array: Array | None) -> None:
        array = array if array is self._array else copy_if_result(array)
        for holder in (self,) if self._array is not None else self._holders():
            _set_variable_array(holder, array)

    array = data = property(vars(Variable)["array"].fget, _set_array, doc=Variable.array.__doc__)

    @property
    def is_initialized(self) -> bool:
        """Whether the parameter has an array yet."""
        return self._array is not None

    @property
    def dtype(self) -> numpy.dtype[Any]:
        """The dtype of the array, or of the array that `initialize` will create.

        An uninitialised parameter has its initializer's dtype, or else the `config.dtype` that was
        in effect when the parameter was created.
        """
        if self._array is None:
            return initializer_dtype(self.initializer, self._first_dtype)
        return self._array.dtype

    @property
    def device(self) -> Device:
        """The device that holds the array, or on which `initialize` will create it."""
        return self._first_device if self._array is None else super().device

    def _arrays(self) -> list[Array]:
        rule = self.update_rule
        return super()._arrays() + (rule._arrays() if hasattr(rule, "_arrays") else [])

    def _move_arrays(self, device: Device, sent: Callable[[Array], Array]) -> None:
        super()._move_arrays(device, sent)
        if self._first_device != device:
            self._first_device = device
        if hasattr(self.update_rule, "_move_arrays"):
            self.update_rule._move_arrays(sent)

    def initialize(self, shape: int | Sequence[int]) -> None:
        """Create a new array and fill it with the initializer.

        Shallow copies that shared the old array share the new one.

        Args:
            shape: The shape of the new array.
        """
        tracing.abandon()
        initializer = as_initializer(self.initializer, NaN())
        dtype = initializer_dtype(initializer, self.dtype)
        adopt_array(self, generate_array(initializer, shape, numpy, dtype))

    def _holders(self) -> list[Parameter]:
        """Return this parameter and the shallow copies that share its current or future array."""
        return [other for other in self._copies if raw_array(other) is self._array]

    def _share(self) -> Self:
        """Return a shallow copy that shares the current or future array, and has no gradient."""
        clone = copy.copy(self)
        clone.cleargrad()
        return clone

    def cleargrad(self) -> None:
        """Set the gradient to None. An uninitialised parameter will start with None, not NaN."""
        super().cleargrad()
        if self._array is None:
            self._first_gradient = None

    def zerograd(self) -> None:
        """Set the gradient to zeros. An uninitialised parameter will start with zeros, not NaN."""
        if self._array is None:
            self._first_gradient = 0.0
        else:
            super().zerograd()

    def update(self) -> None:
        """Apply `update_rule` once, if there is a rule and the parameter is not frozen."""
        if self.update_rule is not None and self.node.requires_grad:
            self.update_rule.update(self)


def adopt_array(parameter: Parameter, array: Array) -> None:
    """Give `array` to a parameter and its shallow copies, with gradients as for a new parameter."""
    array = parameter.device.send(array)
    for holder in parameter._holders():
        fill = holder._first_gradient
        _set_variable_array(holder, array)
        holder.grad = None if fill is None else numpy.full_like(array, fill)
        holder._first_gradient = numpy.nan


def is_disabled(parameter: Parameter) -> bool:
    """Whether `disable_update`, or the rule's `enabled` flag, has frozen the parameter."""
    rule = parameter.update_rule
    return parameter._starts_disabled if rule is None else not rule.enabled


def is_frozen(parameter: Parameter) -> bool:
    """Whether the parameter is disabled, requires no gradient, or has had its rule removed."""
    if (rule := parameter.update_rule) is not None:
        return not (rule.enabled and parameter.requires_grad)
    was_removed = parameter._rule_owner is not None
    return was_removed or parameter._starts_disabled or not parameter.requires_grad


def set_enabled(parameter: Parameter, flag: bool) -> None:
    """Enable or disable updates for a parameter and its shallow copies."""
    for holder in parameter._holders():
        if holder.update_rule is None:
            holder._starts_disabled = not flag
        else:
            holder.update_rule.enabled = flag


def rule_owner(parameter: Parameter) -> RuleOwner | None:
    """Return the token of the optimizer to which `parameter.update_rule` belongs, if any."""
    return parameter._rule_owner


def set_rule_owner(parameter: Parameter, owner: RuleOwner | None) -> None:
    parameter._rule_owner = owner


def install_rule(parameter: Parameter, rule: Any, owner: RuleOwner) -> None:
    """Give a parameter a new rule of the optimizer `owner`. A disabled parameter stays disabled."""
    if is_disabled(parameter):
        rule.enabled = False
        vars(parameter).pop("_starts_disabled", None)
    parameter.update_rule, parameter._rule_owner = rule, owner
