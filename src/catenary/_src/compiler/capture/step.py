"""`compile`, and the `CompiledStep` that it returns."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

from catenary._src.base import gpu
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.provenance import picklable
from catenary._src.base.tracing_hooks import exchanges, native, tracing
from catenary._src.base.user_frames import definition_line

P = ParamSpec("P")
R = TypeVar("R")

_NOT_COMPILED = "this step has not been compiled yet: its third call does that"


class _AbortTrace(BaseException):
    """Unwinds a trace from `compiling_separately`. A BaseException, so no step catches it."""


@contextlib.contextmanager
def compiling_separately() -> Iterator[None]:
    """Mark code that compiles its own pieces, because its shapes differ from its caller's.

    Per-example gradients are such code. A compiled step that enters this context runs as plain
    Python from then on.
    """
    is_in_step, is_traced = modes.is_in_step, tracing.current() is not None
    if modes.is_single_example or modes.vmap_scope is not None:
        raise RuntimeError("per-example gradients cannot be taken in vmap or one example's loss")
    modes.step_stays_eager = is_in_step
    if is_traced:
        raise _AbortTrace
    modes.is_in_step = False
    try:
        with using_modes(saved_shapes=None):
            yield
    finally:
        modes.is_in_step = modes.step_stays_eager = is_in_step


@contextlib.contextmanager
def inlining() -> Iterator[None]:
    """Inline the compiled steps called in the block, as if another step had called them."""
    previous, modes.is_in_step = modes.is_in_step, True
    try:
        yield
    finally:
        modes.is_in_step = previous


@picklable
class CompiledStep(Generic[P, R]):
    """A function that runs as native code once it has been traced. See `compile`."""

    __wrapped__: Callable[P, R]
    _skips_load_rollback = True  # see io/protocol/transaction.py

    def __init__(self, function: Callable[P, R]) -> None:
        from catenary._src.compiler.capture.variants import Variants  # this loads LLVM

        functools.update_wrapper(self, function, updated=())
        self.__variants = Variants(definition_line(inspect.unwrap(function)))
        self.__stays_eager = False

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        with exchanges.StepScope():
            if not native.is_enabled():
                return self.__wrapped__(*args, **kwargs)
            if modes.is_in_step or modes.trace is not None:
                caller = sys._getframe(1)
                return self.__variants.call_nested((self.__wrapped__, args, kwargs), caller)
            try:
                return self.__run((self.__wrapped__, args, kwargs))
            except _AbortTrace:
                pass
            return self.__run((self.__wrapped__, args, kwargs))

    def __run(self, call: Any) -> R:
        hooks = modes.function_hooks or modes.link_hooks
        if hooks and not self.__stays_eager:  # hooks must see each call
            hook = type(hooks[0]).__name__
            self.__variants.warn_once("hook", f"runs eagerly while the hook {hook} is active")
        modes.is_in_step, modes.step_stays_eager = True, self.__stays_eager
        try:
            if hooks or self.__stays_eager or modes.needs_graph:
                return self.__variants.call_eagerly(call)
            return self.__variants.call(call)
        except RuntimeError as error:
            gpu.raise_if_out_of_memory(error)
            raise
        finally:
            modes.is_in_step, self.__stays_eager = False, modes.step_stays_eager

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledStep, (self.__wrapped__,)

    @property
    def compilations(self) -> int:
        """The number of native programs built for this step, or loaded from the disk cache."""
        return len(self.reasons)

    @property
    def reasons(self) -> tuple[str, ...]:
        """The reason for each of the `compilations`, as text, oldest first."""
        return tuple(self.__variants.reasons)

    def graph(self) -> str:
        """Return the optimised graph of the last native call, as readable text.

        Raises:
            RuntimeError: The step has not run natively yet.
        """
        program = self.__variants.program
        if program is None:
            raise RuntimeError(_NOT_COMPILED)
        return str(program.graph)

    def guards(self) -> tuple[str, ...]:
        """Describe the conditions that were checked before the last native call.

        A call for which a condition is false runs another variant, or is traced anew.

        Returns:
            One sentence for each guarded value, in alphabetical order.

        Raises:
            RuntimeError: The step has not run natively yet.

        >>> step = ct.compile(lambda x, mode: x.sum() if mode == "sum" else x.mean())
        >>> for _ in range(3):
        ...     y = step(numpy.ones(4), "sum")
        >>> print(*(guard for guard in step.guards() if guard.startswith("args")), sep="\\n")
        args[0] is an array of shape (4,) and dtype float64, with any values
        args[1] is 'sum'
        """
        from catenary._src.compiler.capture.guards.listing import describe_guards

        variant = self.__variants.last_native()
        if variant is None:
            raise RuntimeError(_NOT_COMPILED)
        return describe_guards(variant)


def compile(function: Callable[P, R]) -> CompiledStep[P, R]:
    """Turn a whole step (forward, backward of any order, hooks and update) into one native call.

    The state that the step touches, such as links and optimizers, is found automatically, and
    changes to that state between calls are detected. The first call runs eagerly and the next two
    are traced. From then on the step's Python runs only for an occasional check.

    A call gives the eager result, or raises a `CompileError` that names the line. A call that
    raises is undone. docs/compile.md has the full contract.

    Args:
        function: The step. It takes and returns arrays, Variables, numbers and nested containers of
            those. Each new combination of shapes and dtypes compiles another variant.

    Returns:
        A callable with the signature of `function`. Its `compilations` and `reasons` tell how often
        and why it was compiled, and `graph()` and `guards()` describe its last native call.

    Raises:
        TypeError: `function` is not callable.

    >>> @ct.compile
    ... def slope(x):
    ...     x = ct.Variable(x)
    ...     return ct.grad([F.sum(x**3)], [x])[0]
    >>> [slope(numpy.array([x])).item() for x in (1.0, 2.0, 3.0, 4.0)]
    [3.0, 12.0, 27.0, 48.0]
    >>> slope.compilations
    1
    """
    if not callable(function):
        raise TypeError(f"compile takes a function, not {type(function).__name__}")
    return CompiledStep(function)
