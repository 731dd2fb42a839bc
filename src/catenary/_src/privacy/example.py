"""The function that computes one example's loss and gradients, eagerly or under a trace."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy

from catenary._src.autograd.reverse.backward import grad
from catenary._src.autograd.variable import Variable, as_array
from catenary._src.base.arrays import Array, force_array, get_array_module
from catenary._src.base.config import force_backprop_mode
from catenary._src.base.modes import using_modes
from catenary._src.compiler.capture.step import inlining
from catenary._src.compiler.per_example.capture.examples import Outcome, Secrecy
from catenary._src.compiler.per_example.capture.isolation import set_up
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter
from catenary._src.optim.tied_groups import tied_groups, trained_groups
from catenary._src.privacy.batch import Batch
from catenary._src.reporting.reporter import Reporter

#: The parameters that hold one weight: more than one if they are tied.
Weight = tuple[Parameter, ...]


def weights_for(
    link: Link, lossfun: Callable[..., Any], batch: Batch, secrecy: Secrecy
) -> dict[str, Weight]:
    """Return the weights to clip, keyed by the path of each weight's first parameter.

    Lazy parameters get their shapes from an example of zeros, since the batch may be empty.
    """
    if any(first.array is None for (_, first), *_ in tied_groups(link)):
        with inlining():
            set_up(ExampleLoss(lossfun, (), None), *batch.blank()[:2], secrecy.is_private)
    weights = {
        path: (first, *(member for _, member in others))
        for (path, first), *others in trained_groups(link)
        if first.array is not None
    }
    batch.refuse_outputs_of(weights.values())
    return weights


def wide_dtype(weight: Weight) -> numpy.dtype[Any]:
    """The dtype for summing a weight's gradients: its own, but at least float32."""
    return numpy.promote_types(weight[0].dtype, numpy.float32)


class ExampleLoss:
    """A callable that maps a batch of one to an `Outcome`, without writing to any `grad`.

    The outcome has one gradient per weight. Its scalars are the loss, the loss clamped to
    `loss_bounds` if those are given, and the reported scalars. Its labels alternate between the
    name and the observer of each report.
    """

    def __init__(
        self,
        lossfun: Callable[..., Any],
        weights: tuple[Weight, ...],
        loss_scale: float | None,
        loss_bounds: tuple[float, float] | None = None,
    ) -> None:
        self.lossfun, self.weights, self.loss_scale = lossfun, weights, loss_scale
        self.loss_bounds = loss_bounds

    def __call__(self, /, *args: Any, **kwargs: Any) -> Outcome:
        reports = _Reports()
        with using_modes(is_single_example=True), reports, force_backprop_mode():
            loss = _checked(self.lossfun(*args, **kwargs))
            members = [member for weight in self.weights for member in weight]
            with using_modes(caller_checks_nan=True):  # a NaN gradient is recomputed eagerly
                found = iter(grad([loss], members, loss_scale=self.loss_scale))
        gradients = [self._whole(each, [next(found) for _ in each]) for each in self.weights]
        bounded = [] if self.loss_bounds is None else [_bounded(loss.array, *self.loss_bounds)]
        scalars = [x.reshape(()) for x in (loss.array, *bounded, *reports.scalars)]
        return Outcome(gradients, scalars, reports.labels)

    def _whole(self, weight: Weight, shares: list[Variable | None]) -> Array:
        dtype = wide_dtype(weight)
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
