"""The function that computes one example's loss and gradients, eagerly or under a trace."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy

from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.reverse.backward import grad
from catenary._src.autograd.variable import Variable, as_array
from catenary._src.base.arrays import Array, force_array, get_array_module
from catenary._src.base.config import force_backprop_mode
from catenary._src.base.dtypes import at_least_single
from catenary._src.base.modes import using_modes
from catenary._src.compiler.api import Batch, ExampleResult, IsolationPolicy, PerExample
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter
from catenary._src.optim.tied_groups import trained_groups
from catenary._src.reporting.reporter import Reporter

#: The parameters that hold one weight: more than one if they are tied.
Weight = tuple[Parameter, ...]


def weights_for(
    link: Link, lossfun: Callable[..., Any], batch: Batch, policy: IsolationPolicy
) -> dict[str, Weight]:
    """Initialize lazy parameters, and return the weights to clip, keyed by their first paths."""
    if has_lazy_parameters(link):
        PerExample.initialize(ExampleLoss(lossfun, (), None), batch, policy)
    weights = {
        path: (first, *(member for _, member in others))
        for (path, first), *others in trained_groups(link)
        if raw_array(first) is not None
    }
    batch.refuse_outputs_of(weights.values())
    return weights


def has_lazy_parameters(link: Link) -> bool:
    return any(raw_array(parameter) is None for parameter in link.params())


def arrays_of(weights: Iterable[Weight]) -> list[Array]:
    return [raw_array(weight[0]) for weight in weights]


class ExampleLoss:
    """A callable that maps a batch of one to an `ExampleResult`, and writes to no `grad`."""

    def __init__(
        self,
        lossfun: Callable[..., Any],
        weights: tuple[Weight, ...],
        loss_scale: float | None,
        loss_bounds: tuple[float, float] | None = None,
    ) -> None:
        self.lossfun, self.weights, self.loss_scale = lossfun, weights, loss_scale
        self.loss_bounds = loss_bounds

    def __call__(self, /, *args: Any, **kwargs: Any) -> ExampleResult:
        reports = _Reports()
        with using_modes(is_single_example=True), reports, force_backprop_mode():
            loss = _checked(self.lossfun(*args, **kwargs))
            members = [member for weight in self.weights for member in weight]
            with using_modes(caller_checks_nan=True):  # a NaN gradient is recomputed eagerly
                found = iter(grad([loss], members, loss_scale=self.loss_scale))
        gradients = [self._whole(each, [next(found) for _ in each]) for each in self.weights]
        bounded = [] if self.loss_bounds is None else [_bounded(loss.array, *self.loss_bounds)]
        scalars = [x.reshape(()) for x in (loss.array, *bounded, *reports.scalars)]
        return ExampleResult(gradients, scalars, reports.labels)

    def _whole(self, weight: Weight, shares: list[Variable | None]) -> Array:
        dtype = at_least_single(weight[0].dtype)
        arrays = [force_array(share.array, dtype) for share in shares if share is not None]
        if not arrays:
            return get_array_module(weight[0].array).zeros(weight[0].shape, dtype)
        total = sum(arrays[1:], arrays[0])
        return force_array(total if self.loss_scale is None else total / self.loss_scale)


def _bounded(loss: Array, lower: float, upper: float) -> Array:
    """The loss clamped to its bounds, in float64. NaN counts as `upper`."""
    xp, wide = get_array_module(loss), force_array(loss, numpy.float64)
    return force_array(xp.where(wide < upper, xp.maximum(wide, lower), upper))


def _checked(loss: object) -> Variable:
    if not isinstance(loss, Variable):
        raise TypeError(f"lossfun must return a Variable, not {loss.__class__.__name__}")
    if loss.size != 1:
        raise ValueError(f"lossfun must return one number for an example, not shape {loss.shape}")
    return loss


class _Reports(Reporter):
    """Collects one example's reported scalars, so that the batch's means can be reported."""

    def __init__(self) -> None:
        super().__init__()
        self.scalars: list[Array] = []
        self.labels: list[Any] = []

    def report(self, values: Mapping[str, Any], observer: object = None) -> None:
        for name, value in values.items():
            array = as_array(value)
            if isinstance(array, int | float) or getattr(array, "size", None) == 1:
                self.scalars.append(force_array(array, numpy.float64))
                self.labels += name, observer
