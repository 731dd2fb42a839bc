"""Extensions that measure the run: observed values, ratios, parameter statistics and NaNs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy

from catenary._src.autograd.variable import as_array, wrap
from catenary._src.base import gpu
from catenary._src.io.protocol.entries import optional_child
from catenary._src.nn.link import Link
from catenary._src.reporting.reporter import report
from catenary._src.reporting.summary import DictSummary
from catenary._src.training.extension import (
    PRIORITY_EDITOR,
    PRIORITY_WRITER,
    Extension,
    make_extension,
)
from catenary._src.training.private_reports import IsPublic
from catenary._src.training.triggers.schedule import TriggerLike, get_trigger

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer

Statistic = Callable[[Any], Any]

#: The median, and one to three standard deviations either side of it in a normal distribution.
_PERCENTILES = (0.13, 2.28, 15.87, 50, 84.13, 97.72, 99.87)


def observe_value(
    observation_key: str, target_func: Callable[[Trainer], Any]
) -> Callable[[Trainer], None]:
    """Return an extension that adds a value to the observation, by default once an epoch.

    Args:
        observation_key: The key under which to record the value.
        target_func: Called with the trainer to compute the value.
    """

    @make_extension(trigger=(1, "epoch"), priority=PRIORITY_WRITER)
    def _observe_value(trainer: Trainer) -> None:
        trainer.observation[observation_key] = target_func(trainer)

    return _observe_value


def observe_lr(
    optimizer_name: str = "main", observation_key: str = "lr"
) -> Callable[[Trainer], None]:
    """Return an extension that records an optimizer's `lr`, by default once an epoch.

    Args:
        optimizer_name: The optimizer's name in the updater.
        observation_key: The key under which to record the learning rate.
    """
    return observe_value(
        observation_key, lambda trainer: trainer.updater.get_optimizer(optimizer_name).lr
    )


class MicroAverage(Extension):
    """Reports `sum(numerators) / sum(denominators)` of two observed values, for each interval.

    With counts of correct predictions and of examples, the ratio is an accuracy that uneven batches
    do not bias. The ratio is NaN for an interval whose denominators sum to 0.

    Args:
        numerator_key: The observation key of the numerator, a scalar.
        denominator_key: The observation key of the denominator, a scalar.
        result_key: The key under which to report the ratio.
        trigger: Ends an interval. The default is every epoch.
    """

    priority = PRIORITY_EDITOR

    def __init__(
        self,
        numerator_key: str,
        denominator_key: str,
        result_key: str,
        trigger: TriggerLike = (1, "epoch"),
    ) -> None:
        self._keys, self._result_key = (numerator_key, denominator_key), result_key
        self._trigger = get_trigger(trigger)
        self._numerator: float = 0
        self._denominator: float = 0

    def __call__(self, trainer: Trainer) -> None:
        if not all(key in trainer.observation for key in self._keys):
            return
        values = (as_array(trainer.observation[key]) for key in self._keys)
        numerator, denominator = (numpy.asarray(gpu.to_host(value)).item() for value in values)
        self._numerator += numerator
        self._denominator += denominator
        if self._trigger(trainer):
            report({self._result_key: self._numerator / (self._denominator or numpy.nan)})
            self._numerator = self._denominator = 0

    def serialize(self, serializer: Any) -> None:
        self._numerator = serializer("_numerator", float(self._numerator))
        self._denominator = serializer("_denominator", float(self._denominator))
        optional_child(serializer, "_trigger", self._trigger)

    def _withhold(self, is_public: IsPublic) -> None:
        if not all(map(is_public, self._keys)):
            self._numerator = self._denominator = 0


def _as_double(array: Any) -> Any:
    """Wrap as a float64 Variable, whose mean and std avoid overflow in intermediate values."""
    return wrap(array.astype(numpy.float64))


class ParameterStatistics(Extension):
    """Reports statistics of each parameter and its gradient, averaged over each interval.

    A key looks like 'predictor/l1/W/grad/std'. A statistic with several values gets the suffixes
    '/0', '/1' and so on.

    Args:
        links: A link, or an iterable of links.
        statistics: A dict from names to functions of a flattened array, or None for no functions.
            The default is `default_statistics`: mean, std, min, max, zeros and percentile.
        report_params: Report statistics of the parameters' values.
        report_grads: Report statistics of the gradients.
        prefix: Text to put before each key, followed by a slash.
        trigger: Ends an interval. The default is every epoch.
        skip_nan_params: For an array that contains NaN, report NaN without calling the functions.
    """

    default_name = "parameter_statistics"
    priority = PRIORITY_WRITER
    report_key_template = "{prefix}{link_name}{param_name}/{attr_name}/{function_name}"
    default_statistics: ClassVar[dict[str, Statistic]] = {
        "mean": lambda x: numpy.mean(_as_double(x)).array,
        "std": lambda x: numpy.std(_as_double(x)).array,
        "min": numpy.min,
        "max": numpy.max,
        "zeros": lambda x: numpy.count_nonzero(x == 0),
        "percentile": lambda x: numpy.percentile(x, _PERCENTILES),
    }

    def __init__(
        self,
        links: Link | Iterable[Link],
        statistics: Mapping[str, Statistic] | str | None = "default",
        report_params: bool = True,
        report_grads: bool = True,
        prefix: str | None = None,
        trigger: TriggerLike = (1, "epoch"),
        skip_nan_params: bool = False,
    ) -> None:
        if isinstance(statistics, str):
            if statistics != "default":
                raise ValueError(f"statistics must be a dict, None or 'default': {statistics!r}")
            statistics = self.default_statistics
        self._links = [links] if isinstance(links, Link) else list(links)
        self._statistics = dict(statistics or {})
        self._attributes = ["data"] * bool(report_params) + ["grad"] * bool(report_grads)
        self._prefix = f"{prefix}/" if prefix else ""
        self._trigger = get_trigger(trigger)
        self._skip_nan_params = skip_nan_params
        self._summary = DictSummary()

    def register_statistics(self, name: str, function: Statistic) -> None:
        """Add a statistic: `function` of each flattened array is reported under `name`."""
        self._statistics[name] = function

    def __call__(self, trainer: Trainer) -> None:
        for link in self._links:
            for path, parameter in link.namedparams():
                for attribute in self._attributes:
                    array = getattr(parameter, attribute)
                    if array is not None and array.size:
                        names = {"link_name": link.name, "param_name": path, "attr_name": attribute}
                        self._summary.add(dict(self._measure(array.ravel(), names)))
        if self._trigger(trainer):
            report(self._summary.compute_mean())
            self._summary = DictSummary()

    def _measure(self, values: Any, names: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        is_skipped = self._skip_nan_params and numpy.isnan(values).any()
        for name, function in self._statistics.items():
            key = self.report_key_template.format(prefix=self._prefix, function_name=name, **names)
            result = numpy.ravel(numpy.nan if is_skipped else function(values))
            for index, value in enumerate(result):
                yield (f"{key}/{index}" if result.size > 1 else key), value

    def serialize(self, serializer: Any) -> None:
        optional_child(serializer, "_trigger", self._trigger)
        optional_child(serializer, "_summary", self._summary)


class FailOnNonNumber(Extension):
    """Raises RuntimeError when a parameter holds NaN or infinity."""

    def __call__(self, trainer: Trainer) -> None:
        for name, optimizer in trainer.updater.get_all_optimizers().items():
            for path, parameter in optimizer.target.namedparams(include_uninit=False):
                if not numpy.isfinite(parameter.array).all():
                    raise RuntimeError(
                        f"training diverged: {path} of the optimizer {name!r} holds NaN or "
                        f"infinity after iteration {trainer.updater.iteration}"
                    )
