"""The base class of extensions, and their priorities."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from catenary.training._trainer import Trainer


#: Extensions that add to the observation run first, then those that change it, then its readers.
PRIORITY_WRITER = 300
PRIORITY_EDITOR = 200
PRIORITY_READER = 100

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Extension:
    """A base class for extensions. Any callable that takes the trainer will also do.

    Attributes:
        trigger: When it runs, unless `Trainer.extend` is told otherwise.
        priority: A higher one runs earlier in an iteration.
        name: What the trainer knows it by. `Trainer.extend` sets this.
    """

    trigger: Any = (1, "iteration")
    priority = PRIORITY_READER
    name: str | None = None

    #: Whether `initialize` acts on loaded state, and so must run again after `autoload`.
    _initializes_from_state = False
    #: Whether it only prints or writes files, which of several ranks only the first does.
    _is_output = False
    #: Whether a call that was broken off can be made again, which a resumed run then does.
    _is_repeatable = False
    #: Whether it can do without the observed values that a snapshot does not hold, such as arrays.
    _reads_only_numbers = False

    @property
    def default_name(self) -> str:
        """The name to use if none is given: that of the class."""
        return type(self).__name__

    def __call__(self, trainer: Trainer) -> Any:
        """Do the work, when the trigger fires."""
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")

    def initialize(self, trainer: Trainer) -> None:
        """Called before the first update of a run, which may be a resumed one."""

    def on_error(self, trainer: Trainer, exc: Exception, tb: TracebackType | None) -> None:
        """Called when an exception ends the run, before any `finalize`."""

    def finalize(self) -> None:
        """Called when the run ends, for any reason."""

    def serialize(self, serializer: Any) -> None:
        """Save or load the state that a resumed run needs."""


def make_extension(
    trigger: Any = None,
    default_name: str | None = None,
    priority: int | None = None,
    finalizer: Callable[[], object] | None = None,
    initializer: Callable[[Trainer], object] | None = None,
    on_error: Callable[[Trainer, Exception, TracebackType | None], object] | None = None,
) -> Callable[[_Function], _Function]:
    """A decorator that gives a function the attributes of an `Extension`.

    >>> @make_extension(trigger=(1, "epoch"))
    ... def greet(trainer):
    ...     print("epoch", trainer.updater.epoch)
    >>> greet.default_name, greet.priority
    ('greet', 100)
    """

    def decorate(function: Any) -> Any:
        function.trigger = Extension.trigger if trigger is None else trigger
        function.default_name = default_name or function.__name__
        function.priority = Extension.priority if priority is None else priority
        function.finalize, function.initialize, function.on_error = finalizer, initializer, on_error
        return function

    return decorate
