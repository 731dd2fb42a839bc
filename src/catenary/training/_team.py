"""What a `Trainer` asks of the processes that train together. `distributed` has the other kind."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from catenary.training._trainer import Trainer
    from catenary.training.triggers._schedule import Trigger


class Team:
    """One process, alone."""

    def begin(self, trainer: Trainer) -> None:
        """Called before the first update of a run, once any snapshot is loaded."""

    def ask(self, trainer: Trainer, trigger: Trigger, name: str | None = None) -> bool:
        """This process's answer from the trigger of the extension `name`, or the stop trigger."""
        return bool(trigger(trainer))

    def agree(self, answer: bool, name: str | None = None) -> bool:
        """The answer that counts, given this process's."""
        return answer

    def call(self, trainer: Trainer, name: str, extension: Any) -> None:
        """Run an extension whose trigger has fired."""
        extension(trainer)

    def failing(self, trainer: Trainer) -> contextlib.AbstractContextManager[None]:
        """A context around the extensions' `on_error`."""
        return contextlib.nullcontext()

    def method(self, extension: object, name: str) -> Any:
        """An extension's `initialize`, `on_error` or `finalize`, if this process is to call it."""
        return getattr(extension, name, None)

    def serializing(
        self, trainer: Trainer, serializer: Any
    ) -> contextlib.AbstractContextManager[None]:
        """A context around the saving or loading of the trainer."""
        return contextlib.nullcontext()


def team_of(updater: Any) -> Team:
    """That of the first optimizer that has one."""
    optimizers = updater.get_all_optimizers().values()
    return next((each._team() for each in optimizers if hasattr(each, "_team")), Team())
