"""`Evaluator`, the extension that measures a model on held-out data."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from catenary._src.base.config import no_backprop_mode, using_config
from catenary._src.base.devices import get_device
from catenary._src.data.convert import batch_length, concat_examples
from catenary._src.reporting.reporter import Reporter, report, report_scope
from catenary._src.reporting.summary import DictSummary, total_weights, with_weight
from catenary._src.training.extension import PRIORITY_WRITER, Extension
from catenary._src.training.extensions.display import ProgressDisplay
from catenary._src.training.updater import as_named, batch_arguments, finalize_all

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer


class Evaluator(Extension):
    """Runs a model over an iterator in test mode, and reports the mean of each reported value.

    Each reported number is treated as a mean over its batch and is weighted by the batch's length,
    so all examples count equally. For a mean over something else, such as tokens, report a pair
    `(number, weight)`. Under a trainer the evaluator runs once an epoch by default, and its keys
    look like 'validation/main/loss'. Override `evaluate` for any other kind of evaluation.

    Args:
        iterator: An iterator with `repeat=False`, or a dict of iterators with one named 'main'.
        target: The link to evaluate, or a dict of links with one named 'main'.
        converter: Turns a batch into arrays, as in `ct.training.StandardUpdater`.
        device: The device to send the batches to. With the default, None, they are not moved.
        eval_hook: Called with the evaluator before each evaluation.
        eval_func: Called with each batch's arrays. The default is the main target.
        progress_bar: Show a progress bar during each evaluation.

    Example:
        >>> model = L.Classifier(L.Linear(2, 2, initialW=numpy.eye(2)))
        >>> data = ct.datasets.TupleDataset(numpy.eye(2, dtype="f"), numpy.zeros(2, "i"))
        >>> batches = ct.iterators.SerialIterator(data, 1, repeat=False, shuffle=False)
        >>> float(Evaluator(batches, model)()["main/accuracy"])
        0.5
    """

    trigger = (1, "epoch")
    default_name = "validation"
    priority = PRIORITY_WRITER
    _is_repeatable = _reads_only_numbers = True
    _progress_bar = False
    #: The total weight of each mean in the last result, for combining the results of ranks.
    _total_weights: Mapping[str, float] = {}

    def __init__(
        self,
        iterator: Any,
        target: Any,
        converter: Callable[..., Any] = concat_examples,
        device: Any = None,
        eval_hook: Callable[[Evaluator], object] | None = None,
        eval_func: Callable[..., object] | None = None,
        *,
        progress_bar: bool = False,
    ) -> None:
        self._iterators, self._targets = as_named(iterator), as_named(target)
        self.converter = converter
        self.device = None if device is None else get_device(device)
        self.eval_hook, self.eval_func = eval_hook, eval_func
        self._progress_bar = progress_bar
        for name, each in self._iterators.items():
            if getattr(each, "repeat", False):
                warnings.warn(
                    f"the iterator {name!r} repeats, so it may never end: pass repeat=False",
                    stacklevel=2,
                )

    def get_iterator(self, name: str) -> Any:
        """Return the iterator named `name`, such as 'main'."""
        return self._iterators[name]

    def get_all_iterators(self) -> dict[str, Any]:
        """Return a dict of the iterators, by name."""
        return dict(self._iterators)

    def get_target(self, name: str) -> Any:
        """Return the target link named `name`, such as 'main'."""
        return self._targets[name]

    def get_all_targets(self) -> dict[str, Any]:
        """Return a dict of the target links, by name."""
        return dict(self._targets)

    def __call__(self, trainer: Trainer | None = None) -> dict[str, Any]:
        """Run `evaluate` in test mode, then report and return its result. `trainer` is unused."""
        reporter, prefix = Reporter(), "" if self.name is None else f"{self.name}/"
        for name, target in self._targets.items():
            reporter.add_observer(prefix + name, target)
            reporter.add_observers(prefix + name, target.namedlinks(skipself=True))
        with reporter, using_config("train", False):
            result = self.evaluate()
        report(result)
        return result

    def evaluate(self) -> dict[str, Any]:
        """Run over the main iterator, and return each reported number's mean, by name."""
        iterator = self._iterators["main"]
        eval_func = self._targets["main"] if self.eval_func is None else self.eval_func
        if self.eval_hook is not None:
            self.eval_hook(self)
        if hasattr(iterator, "reset"):
            iterator.reset()
        else:
            iterator = copy.copy(iterator)
        summary = DictSummary()
        for batch in _with_progress(iterator) if self._progress_bar else iterator:
            observation: dict[str, Any] = {}
            with report_scope(observation):
                args, kwargs = batch_arguments(self.converter, batch, self.device)
                with no_backprop_mode():
                    eval_func(*args, **kwargs)
            if count := self._count_examples(batch, [*args, *kwargs.values()]):
                summary.add(with_weight(observation, count))
        self._total_weights = total_weights(summary)
        return summary.compute_mean()

    def _count_examples(self, batch: Any, arrays: list[Any]) -> int:
        """Return the batch size: the list's length, or the arrays' if the batch came stacked."""
        if isinstance(batch, list) or self.converter is concat_examples:
            return len(batch)
        length = batch_length(arrays)
        return 1 if length is None else length

    def finalize(self) -> None:
        """Finalise the iterators."""
        finalize_all(self._iterators)


def result_weights(evaluator: object) -> Mapping[str, float]:
    """Return the total weight of each mean in the last result of `Evaluator.evaluate`."""
    return evaluator._total_weights if isinstance(evaluator, Evaluator) else {}


def _with_progress(iterator: Any) -> Iterator[Any]:
    if not (hasattr(iterator, "dataset") and hasattr(iterator, "epoch_detail")):
        raise TypeError("progress_bar needs an iterator that has `dataset` and `epoch_detail`")
    display, size = ProgressDisplay(), len(iterator.dataset)
    try:
        for batch in iterator:
            yield batch
            done = iterator.epoch_detail
            count = round(done * size)
            display.draw({"validation": done}, f"{count:10} / {size} iterations", count)
    finally:
        display.erase()
