"""Compile hot array functions to native code in eager programs, which never call `compile`.

NumPy makes a pass over memory for each operation, and is slow along short rows. A function
decorated with `kernel` is traced and compiled, so it needs no second implementation. The native
code rounds as NumPy does, so switching to it changes no result. A shape that occurs only a few
times is never compiled. `wiring.py` supplies the compiler, through `set_compiler`.
"""

import contextlib
import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import numpy

from catenary._src.base.modes import modes

F = TypeVar("F", bound=Callable[..., Any])

#: Below this many elements, a native call costs more than it saves.
LARGE = 2**15
#: Compiling takes about as long as NumPy does to read and write this many elements.
BREAK_EVEN = 2**23
LEAST_CALLS = 3
#: A `reordering_kernel` runs natively from this many elements on.
HUGE = 2**21
#: The limits of the cache: the number of signatures, and the memory that their code holds.
MAX_ENTRIES = 512
MAX_BYTES = 2**28

_DTYPES = frozenset(map(numpy.dtype, "?bBhHiIlLqQfd"))
_NUMBERS = frozenset([int, float, numpy.int32, numpy.int64, numpy.float32, numpy.float64])


class Declined(Exception):
    """Raised when native code cannot handle a call. Nothing has been modified."""


class StaleCode(Declined):
    """Raised when code was compiled for another value of a number that the function branches on."""


class Code(Protocol):
    """The native code of one function, for one signature."""

    #: The size of the buffers that the code keeps between calls.
    bytes_held: int

    def run(self, inputs: list[Any]) -> Any:
        """Compute the function of these arrays and numbers, or raise `Declined`."""


#: Takes a function of a list of inputs, an example of that list, and whether sums may be reordered.
Compiler: TypeAlias = Callable[[Callable[[list[Any]], Any], list[Any], bool], Code]
_compiler: Compiler


def set_compiler(compiler: Compiler) -> None:
    """Register the compiler of kernels, which raises `Declined` for a function that it refuses."""
    global _compiler
    _compiler = compiler


def is_enabled() -> bool:
    """Whether CATENARY_COMPILE allows native code."""
    setting = os.environ.get("CATENARY_COMPILE") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"CATENARY_COMPILE is {setting!r}. Use 0 to run eagerly, or 1.")
    return setting == "1"


def kernel(function: F) -> F:
    """Decorate `function` to run natively, with NumPy's results, on large, recurring shapes.

    The function may write to its arguments, and must return a new array, a list of new arrays, or
    None. It must depend only on its positional arguments: arrays, numbers, hashable settings, and
    lists or dicts of those. It is compiled only if IEEE 754 defines each of its operations exactly,
    which excludes `exp` and `sum`.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        entry, inputs = _look_up(function, args, LARGE)
        if entry is None:
            return function(*args)
        if entry.calls_left <= 0 and entry.elements_left <= 0 and _is_allowed():
            try:
                return (entry.code or _compile(entry, function, args, inputs, False)).run(inputs)
            except Declined:  # recompile after a back-off: a number in the code may have changed
                entry.code, entry.calls_left = None, 4**entry.failures
                entry.failures += 1
        result = function(*args)
        # Count only calls with row-major results. Native results are always row-major, and a change
        # of strides would change how NumPy rounds a later sum.
        if all(y.flags.c_contiguous for y in listed(result)):
            entry.calls_left -= 1
            entry.elements_left -= _size((*args, result))
        return result

    return cast(F, call)


def reordering_kernel(function: F, least: int | None = None) -> F:
    """Like `kernel`, for a function whose native code may sum floats in a different order.

    The function runs natively when its arguments have at least `least` elements, by default `HUGE`.
    The choice depends on the arguments and never on earlier calls, so a resumed run is bitwise
    identical.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        entry, inputs = _look_up(function, args, least or HUGE)
        if entry is None or not _is_allowed():
            return function(*args)
        with contextlib.suppress(Declined):
            if (code := entry.code) is not None:
                with contextlib.suppress(StaleCode):
                    return code.run(inputs)
            numbers = [x for x in inputs if type(x) is not numpy.ndarray]
            if numbers != entry.refused_numbers:
                try:
                    code = _compile(entry, function, args, inputs, True)
                except Declined:
                    entry.refused_numbers = numbers
                    raise
                return code.run(inputs)
        return function(*args)

    return cast(F, call)


@dataclass(slots=True)
class _Entry:
    """The cache entry of a function and signature: its code, or the NumPy work left until then."""

    key: Hashable
    calls_left: int
    elements_left: int
    code: Code | None = None
    failures: int = 0
    #: The numbers among the arguments with which a `reordering_kernel` last failed to compile.
    refused_numbers: list[Any] | None = None


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # the most recently used last
_lock = threading.Lock()


def _look_up(
    function: Callable[..., Any], args: tuple[Any, ...], least: int
) -> tuple[_Entry | None, list[Any]]:
    """Return a call's cache entry, or None if it must use NumPy, and its arrays and numbers."""
    inputs: list[Any] = []
    if modes.trace is not None or _size(args) < least:
        return None, inputs
    try:
        key = (function, *[_signature(x, inputs) for x in args])
        with _lock:
            entry = _entries.get(key)
            if entry is None:
                entry = _entries[key] = _Entry(key, LEAST_CALLS, BREAK_EVEN)
            _entries.move_to_end(entry.key)  # the stored key is found without comparing its parts
            if len(_entries) > MAX_ENTRIES:
                _entries.popitem(last=False)
    except (Declined, TypeError):  # a setting may be unhashable
        return None, inputs
    return entry, inputs


def _is_allowed() -> bool:
    """Whether native code may run. It cannot raise or call back on a floating-point error."""
    return is_enabled() and set(numpy.geterr().values()) <= {"ignore", "warn"}


def listed(result: Any) -> list[Any]:
    """Return a kernel's result as a list of arrays."""
    return result if type(result) is list else [] if result is None else [result]


def _size(values: Any) -> int:
    total = 0
    for x in values:
        if type(x) is numpy.ndarray:
            total += x.size
        elif type(x) is list:
            total += _size(x)
    return total


def _signature(x: Any, inputs: list[Any]) -> Any:
    """Return the cache key of argument `x`, and append its arrays and numbers to `inputs`."""
    kind: Any = type(x)
    if kind is numpy.ndarray:
        if x.dtype not in _DTYPES:
            raise Declined
        inputs.append(x)
        return x.shape, x.strides, x.dtype
    if kind in _NUMBERS:
        inputs.append(x)
        return kind
    if kind is list:
        return kind, *[_signature(item, inputs) for item in x]
    if kind is dict:
        return kind, *x, *[_signature(item, inputs) for item in x.values()]
    if kind.__hash__ is object.__hash__ and x is not None and kind is not type:
        raise Declined  # an object hashed by identity could mutate without changing the key
    return kind, x


def _replaced(x: Any, replace: Callable[[Any], Any]) -> Any:
    """`x` with each of its inputs replaced, in the order that `_signature` lists them."""
    if type(x) is list:
        return [_replaced(item, replace) for item in x]
    if type(x) is dict:
        return {name: _replaced(item, replace) for name, item in x.items()}
    return replace(x) if type(x) is numpy.ndarray or type(x) in _NUMBERS else x


def _compile(
    entry: _Entry, function: Any, args: tuple[Any, ...], inputs: list[Any], reorders: bool
) -> Code:
    def call_on(stand_ins: list[Any]) -> Any:
        remaining = iter(stand_ins)
        return function(*_replaced(list(args), lambda _: next(remaining)))

    try:
        entry.code = code = _compiler(call_on, inputs, reorders)
    except (ImportError, OSError, RuntimeError) as error:  # eager code must run without LLVM
        raise Declined from error
    with _lock:
        held = 0
        for key, other in reversed(list(_entries.items())):
            if (kept := other.code) is not None:
                held += kept.bytes_held
                if held > MAX_BYTES and other is not entry:
                    del _entries[key]
    return code


def _start_afresh() -> None:
    """Reset the lock and the cache in a forked child, where threads that used them are gone."""
    global _lock
    _lock = threading.Lock()
    _entries.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
