"""Coordinating the trainers of all ranks: rank 0 decides the triggers, and alone writes output."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from catenary._src.distributed import snapshots
from catenary._src.distributed.channel import Channel, OutOfStep
from catenary._src.distributed.replicas import state_dict
from catenary._src.training.coordinator import Coordinator
from catenary._src.training.extension import Registration, is_output_only
from catenary._src.training.extensions.snapshot import Snapshot
from catenary._src.training.extensions.writers import Writer
from catenary._src.training.resume_state import OpenIteration
from catenary._src.training.triggers import schedule, value

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer
    from catenary._src.training.triggers.schedule import Trigger

_BUILT_IN_TRIGGERS = (*schedule.TRIGGERS, *value.TRIGGERS)


class RankCoordinator(Coordinator):
    """The `Coordinator` of a run on several ranks."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._shared: set[str] = set()  # the extensions that all ranks must run together
        self._silenced: set[str] = set()  # the output extensions that are left to rank 0
        self._error_snapshots: list[Snapshot] = []  # empty unless all ranks save on an error
        # Each rank's serialized `RankState`, while a snapshot is being taken.
        self._rank_states: list[dict[str, Any]] | None = None

    def lifecycle_method(self, extension: object, name: str) -> Any:
        may_load = name == "initialize" and isinstance(extension, Snapshot)
        is_skipped = self._is_silenced(extension) and not may_load
        return None if is_skipped else super().lifecycle_method(extension, name)

    def _is_silenced(self, extension: object) -> bool:
        return self._channel.rank > 0 and is_output_only(extension)

    def start_run(
        self, trainer: Trainer, extensions: list[Registration], opened: OpenIteration | None
    ) -> OpenIteration | None:
        own = {each.name: each.extension for each in extensions}
        names = {name for name, x in own.items() if not is_output_only(x) or _saves_trainer(x)}
        savers = {name: x for name, x in own.items() if _saves_on_error(x)}
        start = trainer.updater.iteration, names, set(savers), opened
        starts = self._channel.gather("starting a run", lambda: start)
        iterations, all_names, all_savers, all_opened = map(list, zip(*starts, strict=True))
        if len(set(iterations)) > 1:
            raise RuntimeError(
                f"the ranks would start from the iterations {iterations}: "
                "load the same snapshot on every rank"
            )
        self._shared = set.intersection(*all_names)
        self._error_snapshots = list(savers.values()) if set.intersection(*all_savers) else []
        self._silenced = {name for name, x in own.items() if self._is_silenced(x)}
        for optimizer in trainer.updater.get_all_optimizers().values():
            if hasattr(optimizer, "_replica"):
                # Synchronise now, since doing so inside a compiled step would make that call eager.
                optimizer._replica.begin_update()
        if self._channel.rank == 0 or (opened is None and all_opened[0] is None):
            return opened
        # An error may stop the ranks at different extensions. Resume shared ones where rank 0 is.
        on_rank_0, here = (set(each.waiting if each else ()) for each in (all_opened[0], opened))
        waiting = (on_rank_0 & self._shared) | (here - self._shared)
        return OpenIteration([name for name in own if name in waiting])

    def evaluate_trigger(self, trainer: Trainer, trigger: Trigger, name: str | None = None) -> bool:
        """Evaluate a trigger, but skip a built-in one on other ranks if rank 0's answer decides.

        On another rank a built-in trigger might print a second time, or look for a value that is
        reported only at the end of rank 0's epoch. A user's trigger is called on every rank, since
        it may make collective calls.
        """
        is_rank_0s = name is None or name in self._shared or name in self._silenced
        is_skipped = is_rank_0s and self._channel.rank > 0 and type(trigger) in _BUILT_IN_TRIGGERS
        return not is_skipped and bool(trigger(trainer))

    def broadcast_decision(self, fires: bool, name: str | None = None) -> bool:
        """Return rank 0's answer for a shared trigger; epoch length, time and loss vary by rank."""
        if name is not None and name not in self._shared:
            return fires
        operation = (
            "testing the stop trigger" if name is None else f"testing the trigger of {name!r}"
        )
        return bool(self._channel.rendezvous(operation, fires)[0])

    def run_extension(self, trainer: Trainer, name: str, extension: Any) -> None:
        if name in self._shared and _saves_trainer(extension):
            self._gather_states(trainer, "taking a snapshot")
        try:
            if not self._is_silenced(extension):
                extension(trainer)
        finally:
            self._rank_states = None

    def _gather_states(self, trainer: Trainer, operation: str) -> None:
        own = snapshots.RankState(trainer)
        self._rank_states = self._channel.gather(operation, lambda: state_dict(own), root=0)

    @contextlib.contextmanager
    def handling_error(self, trainer: Trainer) -> Iterator[None]:
        """Gather each rank's state for a snapshot on error, and wait until the file is written."""
        all_arrived = bool(self._error_snapshots) and self._rendezvous_after_error(trainer)
        try:
            yield
        finally:
            self._rank_states = None
            if all_arrived:  # the first rank to end with its exception aborts the job
                for snapshot in self._error_snapshots:
                    if isinstance(snapshot.writer, Writer):
                        snapshot.writer.finalize()
                self._channel.rendezvous("waiting for the snapshot of an error")

    def _rendezvous_after_error(self, trainer: Trainer) -> bool:
        # If only this rank has failed, the first attempt is what makes the others raise.
        for _ in range(2):
            with contextlib.suppress(OutOfStep):
                self._gather_states(trainer, "taking a snapshot after an error")
                return True
        return False

    def serializing(self, trainer: Trainer, serializer: Any) -> AbstractContextManager[None]:
        rank, size = self._channel.rank, self._channel.size
        return snapshots.serializing(trainer, serializer, rank, size, self._rank_states)


def _saves_on_error(extension: Any) -> bool:
    return isinstance(extension, Snapshot) and extension.saves_trainer_on_error


def _saves_trainer(extension: object) -> bool:
    return isinstance(extension, Snapshot) and extension.saves_trainer
