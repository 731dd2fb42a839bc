"""The hooks through which a `Trainer` coordinates with the other processes of a run."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from catenary._src.base.provenance import pickled_as

if TYPE_CHECKING:
    from catenary._src.training.extension import Registration
    from catenary._src.training.resume_state import OpenIteration
    from catenary._src.training.trainer import Trainer
    from catenary._src.training.triggers.schedule import Trigger


@pickled_as("Team")
class Coordinator:
    """The hooks for a single process. `distributed` has the subclass for several ranks."""

    def start_run(
        self, trainer: Trainer, extensions: list[Registration], opened: OpenIteration | None
    ) -> OpenIteration | None:
        """Prepare for a run, after any snapshot is loaded, and return the iteration to finish.

        Args:
            trainer: The trainer that is about to run.
            extensions: The trainer's extensions, in the order in which they run.
            opened: The iteration that this process has left unfinished, if any.
        """
        return opened

    def evaluate_trigger(self, trainer: Trainer, trigger: Trigger, name: str | None = None) -> bool:
        """Evaluate a trigger in this process: extension `name`'s, or the stop trigger for None."""
        return bool(trigger(trainer))

    def broadcast_decision(self, fires: bool, name: str | None = None) -> bool:
        """Return whether a trigger fires for all processes, given whether it `fires` here."""
        return fires

    def run_extension(self, trainer: Trainer, name: str, extension: Any) -> None:
        """Run an extension whose trigger has fired."""
        extension(trainer)

    def handling_error(self, trainer: Trainer) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the extensions' `on_error` methods run."""
        return contextlib.nullcontext()

    def lifecycle_method(self, extension: object, name: str) -> Any:
        """Return an extension's `initialize`, `on_error` or `finalize`; None means skip it."""
        return getattr(extension, name, None)

    def serializing(
        self, trainer: Trainer, serializer: Any
    ) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the trainer is saved or loaded."""
        return contextlib.nullcontext()


def coordinator_for(updater: Any) -> Coordinator:
    """Return the coordinator from the first optimizer that defines `new_coordinator`, if any."""
    wrappers = (x for x in updater.get_all_optimizers().values() if hasattr(x, "new_coordinator"))
    return next((each.new_coordinator() for each in wrappers), Coordinator())
