"""All that the eager library knows about the compiler.

While `compile` traces a step, a tracer stands in for each array that the step can reach, and a
host scalar for each number that may change between calls. Both pass `isinstance` checks for what
they replace and work with NumPy's functions, so most code never notices. The functions here cover
the cases where it has to.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Trace(Protocol):
    """A recording in progress."""

    #: Whether it has made up the results of an exchange. See `exchanges.py`.
    is_rehearsal: bool

    @property
    def namespace(self) -> Any:
        """NumPy, with `zeros`, `asarray` and their like making tracers."""

    @property
    def gpu_namespace(self) -> Any:
        """The same for CuPy."""

    def draw_key(self) -> Any:
        """A uint64 array of shape (1,) that is drawn afresh on each call."""

    def expect(self, condition: Any, only_for: Any = None) -> bool:
        """See `expect`."""

    def abandon(self, cause: str = ..., is_lasting: bool = ...) -> None:
        """See `abandon`."""

    def defer(self, function: Callable[..., object], *args: object) -> None:
        """Call `function(*args)` after each call of the step, with real arrays for tracers."""

    def call_formula(self, function: Any, arrays: tuple[Any, ...]) -> Any:
        """See `formula`."""

    def exchange(self, function: Any, arrays: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Have native code call `function(arrays, checks_hold)`. None if the trace is abandoned."""


class Traced:
    """The base class of tracers and host scalars."""

    __slots__ = ()

    @property
    def _gpu(self) -> int | None:
        """The GPU that holds what it stands for, if one does."""
        return None

    @property
    def _memory(self) -> Any:
        """The real array that holds its value, and that of its views, while it is traced."""
        raise NotImplementedError

    @property
    def _original(self) -> Any:
        """The caller's array that it stands for, or None if the step computed it."""
        return None

    def _is_being_traced(self) -> bool:
        """Whether it belongs to the trace that this thread is recording."""
        raise NotImplementedError

    def _peek(self) -> Any:
        """See `peek`."""
        raise NotImplementedError

    def _shown(self) -> Any:
        """The value to show in a `repr`, or itself. A step that shows changing data is eager."""
        return self

    def _sent(self, number: int | None) -> Any:
        """A copy of an array on a GPU, or on the host."""
        raise NotImplementedError


class StateOwner:
    """Marks the library's classes that hold state, which a trace finds by their attributes."""

    __slots__ = ()

    #: Whether the ints and floats on an instance are read on every call of a compiled step, so that
    #: changing them never recompiles it.
    _live_numbers: ClassVar[bool] = False


def has_owner(kinds: Iterable[type]) -> bool:
    """Whether a NumPy call has a Variable among its operands, so a stand-in must give way."""
    return any(issubclass(kind, StateOwner) for kind in kinds)


class _ThreadState(threading.local):
    trace: Trace | None = None
    is_repeatable = False
    needs_graph = False
    #: How often `abandon` has been called, with a trace or without.
    abandoned = 0


thread = _ThreadState()


def current() -> Trace | None:
    """The trace that this thread is recording, if any."""
    return thread.trace


def expect(condition: Any, only_for: Any = None) -> bool:
    """Branch on a 0-d boolean array that is nearly always true.

    Native code tests the condition before it writes any state. Where it is false, that call runs
    eagerly instead, so the other branch may do anything: raise, skip an update, or look at values.
    If the condition matters `only_for` one array, a step that never uses the array skips the test.
    """
    trace = thread.trace
    return bool(condition) if trace is None else trace.expect(condition, only_for)


def peek(value: Any) -> Any:
    """The value in this call. A trace does not record that it was read, as `expect` does."""
    return value._peek() if isinstance(value, Traced) else value


def abandon() -> None:
    """Announce one-time work, such as initialising a parameter: this call finishes eagerly."""
    thread.abandoned += 1
    if thread.trace is not None:
        thread.trace.abandon()


def abandon_for(hook: object) -> None:
    """Announce a hook that native code would not call: this call finishes eagerly, and says why."""
    if thread.trace is not None:
        thread.trace.abandon(f"calls the hook {type(hook).__name__}", is_lasting=True)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """A context for work on constants alone, which a trace need not see."""
    trace, thread.trace = thread.trace, None
    try:
        yield
    finally:
        thread.trace = trace


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    """A context in which a compiled step's rounding does not depend on how often it has run.

    Each call that can be native is, from the first on, at the price of compiling variants that are
    only met once. A resumed run then repeats the uninterrupted one to the bit.
    """
    previous, thread.is_repeatable = thread.is_repeatable, True
    try:
        yield
    finally:
        thread.is_repeatable = previous


@contextlib.contextmanager
def needing_graph() -> Iterator[None]:
    """A context in which compiled steps run eagerly, so that their results have graphs."""
    previous, thread.needs_graph = thread.needs_graph, True
    try:
        yield
    finally:
        thread.needs_graph = previous


def primitive(function: Callable[P, R]) -> Callable[P, R]:
    """Let a tracer take over a function of arrays, as it takes over NumPy's own."""

    @functools.wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        for argument in args:
            if isinstance(argument, Traced):
                return argument.__array_function__(dispatch, (), args, kwargs)  # type: ignore[attr-defined]
        return function(*args, **kwargs)

    return dispatch


def formula(function: Callable[..., R]) -> Callable[..., R]:
    """Spare a trace the single operations of an elementwise function, once it has seen them.

    What the function does must depend on nothing but its arrays, and not on their shape.
    """

    @functools.wraps(function)
    def call(*arrays: Any) -> R:
        trace = thread.trace
        return function(*arrays) if trace is None else trace.call_formula(function, arrays)

    return call
