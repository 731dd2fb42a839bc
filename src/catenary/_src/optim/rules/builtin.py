"""The base classes of the built-in optimizers and rules, with float16 and native paths."""

import copy
from types import SimpleNamespace
from typing import Any

import numpy

from catenary._src.autograd.internals import raw_array
from catenary._src.base.arrays import Array, get_array_module, is_array
from catenary._src.base.dtypes import at_least_single, is_half
from catenary._src.base.tracing_hooks import native, tracing
from catenary._src.nn.parameter import Parameter
from catenary._src.optim.markers import is_built_in, is_overridden
from catenary._src.optim.optimizer import GradientMethod
from catenary._src.optim.rule import UpdateRule


class BuiltinRule(UpdateRule):
    """An update rule whose `update_core_cpu` uses `param.xp`, and so runs on every device."""

    def update_core(self, param: Parameter) -> None:
        if is_half(param.dtype):  # in float16, a small rate or step would round to 0
            with self._in_float32(param):
                self._apply(param)
        else:
            self._apply(param)

    def _apply(self, param: Parameter) -> None:
        may_be_native = _is_large(raw_array(param)) and tracing.current() is None
        # A user's subclass may read arbitrary state, so it never runs as a native kernel.
        if may_be_native and is_built_in(type(self)):
            public = {name: x for name, x in vars(self).items() if not name.startswith("_")}
            settings = public.pop("hyperparam").get_dict()
            _update(type(self), public, settings, self.state, param.array, param.grad)
        else:
            super().update_core(param)

    def update_core_gpu(self, param: Parameter) -> None:
        self.update_core_cpu(param)

    def _create_state_early(self, param: Parameter) -> None:
        if self.enabled and self._state is None:
            twin = copy.copy(self)  # so that an error leaves this rule without state
            twin._state = {}
            twin.init_state(param)
            self._state = twin._state

    def _has_stale_state(self, param: Parameter) -> bool:
        moment: Array = next(iter(self._state.values())) if self._state else None
        if raw_array(param) is None or not is_array(moment) or moment.shape == param.shape:
            return False
        # The state that a user's subclass makes may have any shape.
        return not is_overridden(self, "init_state")

    @property
    def _method(self) -> str:
        return type(self).__name__.removesuffix("Rule")

    def _init_moments(self, param: Parameter, *names: str) -> None:
        """Add zeros to `state`, in at least float32: float16 rounds `eps` and squares to 0."""
        dtype = at_least_single(param.dtype)
        eps = getattr(self.hyperparam, "eps", 0)
        if 0 < eps < float(numpy.finfo(dtype).smallest_subnormal):
            raise ValueError(f"{self._method}'s eps of {eps} is 0 in {dtype}: use a larger one")
        for name in names:
            self.state[name] = param.xp.zeros(param.shape, dtype)

    def _check_decays(self, *names: str) -> None:
        """Raise unless each named decay rate is in `[0, 1)`, which bias correction requires."""
        for name in names:
            if not 0 <= (decay := getattr(self.hyperparam, name)) < 1:
                problem = f"must be at least 0 and below 1, not {decay}"
                raise ValueError(f"{self._method}'s {name} {problem}")


class BuiltinOptimizer(GradientMethod):
    """An optimizer that gives each parameter a `_rule_class`, with the given hyperparameters."""

    _rule_class: type[BuiltinRule]

    def __init__(self, **hyperparameters: Any) -> None:
        super().__init__()
        for name, value in hyperparameters.items():
            setattr(self, name, value)

    def create_update_rule(self) -> UpdateRule:
        return self._rule_class(self.hyperparam)

    def _set_up(self, parameters: list[Parameter]) -> None:
        super()._set_up(parameters)
        with self._own_rules(parameters):
            for parameter in parameters:
                rule = parameter.update_rule
                # A user's `init_state` may read the gradient, and a half may get a master copy.
                if (
                    is_built_in(type(rule))
                    and parameter.array is not None
                    and not is_half(parameter.dtype)
                ):
                    rule._create_state_early(parameter)


class SquaringRule(BuiltinRule):
    """An update rule that stores squared gradients, which overflow long before gradients do."""

    def _largest_gradient(self, param: Parameter) -> float | Array | None:
        return _LARGEST_SQUARED.get(param.dtype.itemsize)


#: The largest safe gradient by item size: a quarter of the square root of the largest float.
#: float16 needs no limit, because it is squared in float32.
_LARGEST_SQUARED = {4: 2.0**62, 8: 2.0**510}


def _is_large(array: Array) -> bool:
    return type(array) is numpy.ndarray and array.size >= native.LARGE


@native.kernel
def _update(
    kind: type[BuiltinRule],
    attributes: dict[str, Any],
    settings: dict[str, Any],
    state: dict[str, Array],
    value: Array,
    gradient: Array,
) -> None:
    """Run `update_core_cpu` as a function of explicit inputs, so that it can be a native kernel."""
    rule = object.__new__(kind)
    vars(rule).update(attributes, hyperparam=SimpleNamespace(**settings), _state=state)
    param: Any = SimpleNamespace(array=value, grad=gradient, xp=get_array_module(value))
    rule.update_core_cpu(param)


def update_average(average: Array, kept: float | Array, sample: Array) -> None:
    """Update a moving average in place: `average = kept * average + (1 - kept) * sample`."""
    average *= kept
    average += (1 - kept) * sample
