"""`opaque`, and the `Opaque` function that it returns."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from catenary._src.base.arrays import is_array
from catenary._src.base.modes import modes
from catenary._src.base.provenance import picklable

P = ParamSpec("P")
R = TypeVar("R")

#: The attribute that holds the function. Discovery follows it only if it is given this name.
FUNCTION_ATTRIBUTE = "_opaque_function"


@picklable
class Opaque(Generic[P, R]):
    """A function that the compiler does not look into. See `opaque`."""

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._is_made_in_trace = modes.trace is not None

    @property
    def __wrapped__(self) -> Callable[P, R]:
        """The plain function. A property, since discovery follows an attribute of this name."""
        return self._opaque_function

    @__wrapped__.setter
    def __wrapped__(self, function: Callable[P, R]) -> None:
        self._opaque_function = function

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if modes.trace is None and not modes.opaque_outcomes:
            return with_copies(self._opaque_function(*args, **kwargs))
        from catenary._src.compiler.capture.opaque import recorder  # eager code never loads this

        return recorder.call(self._opaque_function, args, kwargs, self._is_made_in_trace)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle a decorated function by its name, which now leads to this object."""
        name = getattr(self, "__qualname__", "")
        found: object = functools.reduce(
            lambda owner, part: getattr(owner, part, None),
            name.split("."),
            sys.modules.get(self.__module__),
        )
        return name if found is self else (Opaque, (self._opaque_function,))


def with_copies(result: Any) -> Any:
    """Copy the arrays in an eager call's result, since native code gets copies too.

    The function may have returned its argument, or an array that it keeps. A later write to either
    would otherwise show in the other, but only in eager code.
    """
    from catenary._src.compiler.ir.call import map_leaves  # `import catenary` does not load this

    return map_leaves(lambda x: x.copy() if is_array(x) else x, result)


def opaque(function: Callable[P, R]) -> Opaque[P, R]:
    """Mark a function of arrays that a compiled step calls as it is, on every call.

    Use it for code that cannot be traced: a loop that runs until it converges, a SciPy solver, or
    another library. It may branch on values and read anything. The arrays that it returns are
    always copied, so they share no memory with its arguments or its state.

    It has no derivative. Call it in a `FunctionNode`, whose `backward` supplies one.

    Args:
        function: Takes arrays and numbers, and leaves them unchanged. Returns arrays, numbers, None
            and strings, or tuples, lists and dicts of those. The shapes and dtypes of its results
            must follow from those of its arguments, or a compiled step raises a `CompileError`.

    Returns:
        A callable with the signature of `function`. It can be a method.

    Raises:
        TypeError: `function` is not callable.

    >>> @ct.opaque
    ... def fixed_point(a):
    ...     x = numpy.zeros_like(a)
    ...     while abs(numpy.cos(a * x) - x).max() > 1e-9:
    ...         x = numpy.cos(a * x)
    ...     return x
    >>> step = ct.compile(lambda a: 2 * fixed_point(a / 2))
    >>> [step(numpy.array([a])).round(3).item() for a in (0.0, 1.0, 2.0, 1.0)]
    [2.0, 1.801, 1.478, 1.801]
    >>> step.compilations
    1
    """
    if not callable(function):
        raise TypeError(f"opaque takes a function, not {type(function).__name__}")
    return Opaque(function)
