"""The extension that writes TensorBoard's event files."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from catenary._backend.optional import require
from catenary.training._state import is_confidential
from catenary.training.extensions._reports import Report
from catenary.training.triggers._schedule import TriggerLike

if TYPE_CHECKING:
    from catenary.training._trainer import Trainer


class TensorBoardReport(Report):
    """Writes the mean of each observed number over each interval as TensorBoard events.

    Their step is the iteration. A run, resumed or new, tells TensorBoard to drop the events that
    an earlier one wrote to the folder from its first iteration on. This needs tensorboardX.

    Args:
        keys: The values to write; by default, all, which includes a `GradientMonitor`'s.
        trigger: Ends an interval.
        folder: Where the events go, within the trainer's folder.
    """

    def __init__(
        self,
        keys: Iterable[str] | None = None,
        trigger: TriggerLike = (1, "epoch"),
        folder: str | os.PathLike[str] = "tensorboard",
    ) -> None:
        super().__init__(keys, trigger)
        require("tensorboardX", "tensorboard")
        self._folder = folder
        self._writer: Any = None
        self._fixed_time: float | None = None

    _outside_loading = ("_writer",)

    def __call__(self, trainer: Trainer) -> None:
        if self._writer is None:
            self._fixed_time = time.time() if is_confidential(trainer.updater) else None
            self._open(os.path.join(trainer.out, self._folder), trainer.updater.iteration)
        super().__call__(trainer)

    def _open(self, folder: str, iteration: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        os.makedirs(folder, exist_ok=True)
        # `SummaryWriter` queues events for a thread, and its `flush` does not wait for them.
        self._writer = EventsWriter(
            os.path.abspath(os.path.join(folder, "events")),
            # Names count whole seconds, so two runs could share one. They are read in order.
            filename_suffix=f".{time.time_ns()}",
        )
        self._write(iteration, [{"session_log": SessionLog(status=SessionLog.START)}])

    def _record(self, entry: dict[str, Any], folder: str | os.PathLike[str]) -> None:
        from tensorboardX.summary import scalar

        iteration = entry.pop("iteration")
        self._write(iteration, [{"summary": scalar(key, value)} for key, value in entry.items()])

    def _write(self, iteration: int, contents: list[dict[str, Any]]) -> None:
        """Write an event for each dict of fields. They are in the file when this returns."""
        from tensorboardX.proto.event_pb2 import Event

        wall_time = self._fixed_time or time.time()
        for fields in contents:
            self._writer.write_event(Event(wall_time=wall_time, step=iteration, **fields))
        self._writer.flush()

    def finalize(self) -> None:
        """Close the file."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None
