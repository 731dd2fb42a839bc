"""`GradientMonitor`, the hook that records gradient norms and diagnoses training problems."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.devices import CPU
from catenary._src.base.tracing_hooks import tracing
from catenary._src.io.protocol.base import AbstractSerializer
from catenary._src.io.protocol.files import Path, atomic_write
from catenary._src.optim.hooks.norm_clipping import NamedParameters, collect_clippings, norm_of
from catenary._src.optim.markers import built_in
from catenary._src.optim.monitor.diagnosis import Analysis
from catenary._src.optim.monitor.figure import draw
from catenary._src.optim.monitor.history import History
from catenary._src.reporting.reporter import is_reported, report


@built_in
class GradientMonitor(tracing.StateOwner):
    """Records the gradient norms of every update, and finds layers that explode or vanish.

    Add the monitor to an optimizer, not to an update rule. It measures the gradients before the
    first 'pre' hook and after the last, regardless of when it was added, and never changes them.
    Its memory use is fixed, and its history is saved with the optimizer.

    Each step's finite values also go to `ct.report`, under the keys of `history` with the prefix
    `name`, such as "gradient/norm".

    Args:
        name: The name of the hook, and the prefix of the keys that it reports.

    Example:
        >>> model = ct.Chain(body=L.Linear(1, 1), head=L.Linear(1, 1))
        >>> optimizer = ct.optimizers.SGD(1e-6).setup(model)
        >>> optimizer.add_hook(monitor := GradientMonitor())
        >>> for slope in 1, 1, 1, 10, 1000:
        ...     optimizer.update(lambda: F.sum(slope * model.body.b + model.head.b))
        >>> print(monitor.summary())
        5 steps: 0.0% clipped, 0 skipped.
        ...
        /body explodes since step 4: its norm reached 1e+03 at step 5, ...
    """

    timing = "post"
    call_for_each_param = False

    def __init__(self, name: str = "gradient") -> None:
        if not isinstance(name, str):
            raise TypeError(
                f"GradientMonitor takes a name, not {name.__class__.__name__}. "
                "Attach it with optimizer.add_hook(GradientMonitor())"
            )
        self.name = name
        self._record = History()
        self._is_watching = False

    def __call__(self, *owner: Any) -> None:
        """Check that the optimizer has entered `_watch_update`, which does the measuring."""
        if not self._is_watching:
            raise TypeError(
                "a GradientMonitor goes on a GradientMethod optimizer, not on an update rule, and "
                "keeps its own timing"
            )

    @contextlib.contextmanager
    def _watch_update(self, named: NamedParameters) -> Iterator[Callable[[], None]]:
        """Wrap one update. The context yields a callback for when all 'pre' hooks have passed."""
        present = {path: p for path, p in named if p.array is not None and p.grad is not None}
        rows = [_norms([p.grad for p in present.values()])]
        weights: list[Array] = []

        def before_update() -> None:
            weights.extend(p.array.copy() for p in present.values())
            rows.extend([_norms([p.grad for p in present.values()]), _norms(weights)])

        self._is_watching = True
        try:
            with collect_clippings() as clippings:
                yield before_update
        finally:
            self._is_watching = False
        if len(rows) > 1:
            with numpy.errstate(all="ignore"):
                updates = [p.array - old for p, old in zip(present.values(), weights, strict=True)]
            rows.append(_norms(updates))
        xp = get_array_module(*present.values())
        arguments = self, tuple(present), CPU.send(xp.asarray(rows)), CPU.send(clippings)
        if (trace := tracing.current()) is None:
            _add(*arguments)
        else:
            trace.defer(_add, *arguments)

    @property
    def steps(self) -> int:
        """The number of steps so far, skipped ones included."""
        return self._record.recorded

    @property
    def skipped(self) -> int:
        """The number of steps that a hook or loss scaling skipped."""
        return int(Analysis(self._record).skipped.sum())

    @property
    def clipped_share(self) -> float:
        """The fraction of the steps taken in which a built-in hook clipped a gradient."""
        return Analysis(self._record).clipped_share()

    @property
    def suggested_threshold(self) -> float | None:
        """The 90th percentile of the global norm in healthy steps, or None if there were none."""
        return Analysis(self._record).suggested_threshold()

    @property
    def history(self) -> dict[str, Array]:
        """A dict of arrays, with one entry for each of at most 512 spans of consecutive steps.

        - "step" is the last step of each span.
        - "norm" and "clipped_norm" are the global norm before and after the hooks.
        - "norm/<layer>" is a layer's gradient norm before the hooks.
        - "update_ratio/<layer>" is the norm of a layer's update over the norm of its weights.
        - "clipped" and "skipped" are fractions of the span's steps.

        Norms and ratios are geometric means over the span, or NaN if it has no finite value.
        """
        analysis = Analysis(self._record)
        lengths = analysis.taken + analysis.skipped
        columns = [*analysis.levels.T, analysis.clipped / lengths, analysis.skipped / lengths]
        return {"step": analysis.last, **dict(zip(_keys(self._record), columns, strict=True))}

    def summary(self) -> str:
        """Return a text report: which layers explode or vanish, since when, and a threshold."""
        return Analysis(self._record).summary()

    def plot(self, path: Path | None = None) -> Any:
        """Plot the norms, the update ratios, and the fraction of clipped and skipped steps.

        Args:
            path: A file to save the figure to, in the format of its suffix. With None, nothing is
                saved.

        Returns:
            A matplotlib Figure.

        Raises:
            ValueError: No step has been recorded yet.
        """
        if not self.steps:
            raise ValueError("the monitor has seen no step yet, so there is nothing to plot")
        figure = draw(Analysis(self._record))
        if path is not None:
            with atomic_write(path) as file:
                figure.savefig(file, format=os.path.splitext(path)[1][1:] or None, dpi=120)
        return figure

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the history through `serializer`."""
        self._record.serialize(serializer)


def _norms(arrays: list[Array | None]) -> list[Array]:
    """Return each array's norm. None, for a gradient that a hook has cleared, counts as zero."""
    zero = get_array_module(*arrays).zeros(())
    return [zero if x is None else norm_of(x) for x in arrays]


def _keys(record: History) -> list[str]:
    layers = [f"{kind}{path}" for path in record.layer_paths for kind in ("norm", "update_ratio")]
    return ["norm", "clipped_norm", *layers, "clipped", "skipped"]


def _add(monitor: GradientMonitor, paths: tuple[str, ...], rows: Array, clips: list[Any]) -> None:
    record = monitor._record
    record.add_step(paths, rows, any(clips))
    if is_reported():
        pairs = zip(_keys(record), record.last_step(), strict=True)
        report({f"{monitor.name}/{key}": value for key, value in pairs if value < math.inf})
