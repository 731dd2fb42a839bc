"""The interface through which eager code cooperates with the compiler's tracing.

While `compile` traces a step, a tracer stands in for each array that the step can reach, and a
host scalar for each number that may change between calls. Both pass `isinstance` checks for the
types that they replace and work with NumPy's functions, so most code needs no change. The functions
here serve the code that does: branches on data, one-time work, and primitives with a native form.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, ParamSpec, Protocol, TypeVar

from catenary._src.base.modes import modes

P = ParamSpec("P")
R = TypeVar("R")


class Trace(Protocol):
    """A recording in progress."""

    #: Whether the trace has used placeholders for an exchange's results. See `exchanges.py`.
    is_dry_run: bool
    #: See `abandon`.
    setup: Callable[[], object] | None

    @property
    def namespace(self) -> Any:
        """A proxy for NumPy in which `zeros`, `asarray` and the like make tracers."""

    @property
    def gpu_namespace(self) -> Any:
        """The corresponding proxy for CuPy."""

    def draw_key(self) -> Any:
        """A uint64 array of shape (1,) that is drawn afresh on each call."""

    def recomputing(self, after: Any) -> AbstractContextManager[None]:
        """A context for a rerun by `F.forget`, which is no part of any `vmap` or loop that is open.

        The generator has been rewound, so each key that is drawn is one of the first run's. It
        passes through a `barrier` that waits for the array `after`.
        """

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
        """The number of the GPU that holds the traced array, or None for the host."""
        return None

    @property
    def _memory(self) -> Any:
        """The real array that holds the value of this tracer and of its views during the trace."""
        raise NotImplementedError

    @property
    def _original(self) -> Any:
        """The caller's array that this tracer replaces, or None if the step computed the value."""
        return None

    def _is_being_traced(self) -> bool:
        """Whether this object belongs to the trace that this thread is recording."""
        raise NotImplementedError

    def _peek(self) -> Any:
        """See `peek`."""
        raise NotImplementedError

    def _shown(self) -> Any:
        """See `shown`."""
        return self

    def _release(self) -> Any:
        """Return the plain array for use outside the trace, and abandon an unfinished trace."""
        return self

    def _sent(self, number: int | None) -> Any:
        """Copy the array to GPU `number`, or to the host for None."""
        raise NotImplementedError


class StateOwner:
    """Marks the library's classes that hold state, which a trace finds by their attributes."""

    __slots__ = ()

    #: Whether the ints and floats on an instance are read on every call of a compiled step, so that
    #: changing them never recompiles it.
    _dynamic_scalars: ClassVar[bool] = False


class RunsLoops:
    """Marks the library's classes that call `scan`, so that a step traces even its first call."""

    __slots__ = ()


def has_owner(kinds: Iterable[type]) -> bool:
    """Whether the operand types of a NumPy call include a Variable, which then handles the call."""
    return any(issubclass(kind, StateOwner) for kind in kinds)


def current() -> Trace | None:
    """The trace that this thread is recording, if any."""
    return modes.trace


def expect(condition: Any, only_for: Any = None) -> bool:
    """Branch on a 0-d boolean array that is nearly always true.

    Native code tests the condition before it writes any state. Where it is false, that call runs
    eagerly instead, so the other branch may do anything: raise, skip an update, or look at values.
    If the condition matters `only_for` one array, a step that never uses the array skips the test.
    """
    trace = modes.trace
    return bool(condition) if trace is None else trace.expect(condition, only_for)


def peek(value: Any) -> Any:
    """Read a tracer's value in this call. Unlike `expect`, this adds no check to the graph."""
    return value._peek() if isinstance(value, Traced) else value


def shown(value: Any) -> Any:
    """Return what a `repr` shows of a tracer, which may make the step eager, or any other value."""
    return value._shown() if isinstance(value, Traced) else value


def original(array: Any) -> Any:
    """Return the caller's array that a tracer replaces, or None. Other arrays are unchanged."""
    return array._original if isinstance(array, Traced) else array


def real_array(array: Any) -> Any:
    """Return the array that holds a tracer's value during its trace. Other arrays are unchanged."""
    return array._memory if issubclass(type(array), Traced) else array


def abandon(setup: Callable[[], object] | None = None) -> None:
    """Stop tracing, so that this call finishes eagerly. Call it before one-time initialisation.

    Args:
        setup: Does that initialisation from outside the step. A step with loops, whose eager call
            is slow, is then undone, set up and traced again.
    """
    modes.abandon_count += 1
    if modes.trace is not None:
        modes.trace.setup = setup
        modes.trace.abandon()


def abandon_for(hook: object) -> None:
    """Stop tracing because native code would not call `hook`, and name the hook in the warning."""
    if modes.trace is not None:
        modes.trace.abandon(f"calls the hook {type(hook).__name__}", is_lasting=True)


def primitive(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function of arrays dispatch to a tracer's `__array_function__`, as NumPy's own do."""

    @functools.wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        for argument in args:
            if isinstance(argument, Traced):
                return argument.__array_function__(dispatch, (), args, kwargs)  # type: ignore[attr-defined]
        return function(*args, **kwargs)

    return dispatch


def formula(function: Callable[..., R]) -> Callable[..., R]:
    """Mark an elementwise function, so that a trace records it once and then copies its nodes.

    The function must depend on nothing but its array arguments, and not on their shape.
    """

    @functools.wraps(function)
    def call(*arrays: Any) -> R:
        trace = modes.trace
        return function(*arrays) if trace is None else trace.call_formula(function, arrays)

    return call
