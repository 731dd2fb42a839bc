"""The base class of extensions, and their priorities."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from catenary._src.base.provenance import pickled_as

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer


#: Extensions that add to the observation run first, then those that edit it, then its readers.
PRIORITY_WRITER = 300
PRIORITY_EDITOR = 200
PRIORITY_READER = 100

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Extension:
    """The base class of extensions: callbacks that a `Trainer` runs between updates.

    A subclass defines `__call__(trainer)`. Subclassing is optional, since `Trainer.extend` accepts
    any callable that takes the trainer.

    Attributes:
        trigger: When the extension runs, unless `Trainer.extend` is given a trigger. The default is
            every iteration.
        priority: Extensions with a higher priority run earlier in an iteration. The default is
            `PRIORITY_READER`.
        name: The name under which the extension is registered. `Trainer.extend` sets it.
    """

    trigger: Any = (1, "iteration")
    priority = PRIORITY_READER
    name: str | None = None

    #: Whether `initialize` acts on loaded state, and so must run again after `autoload`.
    _initializes_from_state = False
    #: See `is_output_only`.
    _is_output = False
    #: Whether an interrupted call is safe to repeat. If so, a resumed run repeats it.
    _is_repeatable = False
    #: Whether the extension works without the observed values that a snapshot omits, such as
    #: arrays.
    _reads_only_numbers = False

    @property
    def default_name(self) -> str:
        """The name to use if none is given: the name of the class."""
        return type(self).__name__

    def __call__(self, trainer: Trainer) -> Any:
        """Run the extension. `trainer` calls this when the trigger fires."""
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")

    def initialize(self, trainer: Trainer) -> None:
        """Prepare for a run of `trainer`. Called before the first update, also when resuming."""

    def on_error(self, trainer: Trainer, exc: Exception, tb: TracebackType | None) -> None:
        """Handle an exception that ends the run. Called before any extension's `finalize`.

        Args:
            trainer: The trainer whose run failed.
            exc: The exception.
            tb: The exception's traceback.
        """

    def finalize(self) -> None:
        """Release resources. Called when the run ends, for any reason."""

    def serialize(self, serializer: Any) -> None:
        """Save or load the state that a resumed run needs.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """


@pickled_as("_Entry")
class Registration(NamedTuple):
    """An extension, with the settings that `Trainer.extend` has resolved for it."""

    name: str
    extension: Any
    trigger: Callable[[Trainer], bool]
    priority: float
    call_before_training: bool


def is_output_only(extension: object) -> bool:
    """Whether an extension only prints or writes files, so that one rank may run it for all."""
    return getattr(extension, "_is_output", False)


def make_extension(
    trigger: Any = None,
    default_name: str | None = None,
    priority: int | None = None,
    finalizer: Callable[[], object] | None = None,
    initializer: Callable[[Trainer], object] | None = None,
    on_error: Callable[[Trainer, Exception, TracebackType | None], object] | None = None,
) -> Callable[[_Function], _Function]:
    """Return a decorator that gives a function the attributes of an `Extension`.

    Args:
        trigger: When the extension runs. The default is every iteration.
        default_name: The extension's name. The default is the function's name.
        priority: Higher priorities run earlier. The default is `PRIORITY_READER`.
        finalizer: Called with no arguments when the run ends.
        initializer: Called with the trainer before the first update of a run.
        on_error: Called as `on_error(trainer, exception, traceback)` if the run fails.

    Example:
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
