"""Compile hot array functions to native code in eager programs, which never call `compile`.

NumPy makes a pass over memory for each operation, and is slow along short rows. A function
decorated with `kernel` is traced and compiled, so it needs no second implementation. The native
code rounds as NumPy does, so switching to it changes no result. A shape that occurs only a few
times is never compiled.
"""

import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import numpy

from catenary._src.base.modes import modes

P = ParamSpec("P")
R = TypeVar("R")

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


def is_enabled() -> bool:
    """Whether CATENARY_COMPILE allows native code."""
    setting = os.environ.get("CATENARY_COMPILE") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"CATENARY_COMPILE is {setting!r}. Use 0 to run eagerly, or 1.")
    return setting == "1"


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to run natively, with NumPy's results, on large, recurring shapes.

    The function may write to its arguments, and must return a new array, a list of new arrays, or
    None. It must depend only on its positional arguments: arrays, numbers, hashable settings, and
    lists or dicts of those. It is compiled only if IEEE 754 defines each of its operations exactly,
    which excludes `exp` and `sum`.
    """
    return _native(function, reorders=False)


def reordering_kernel(function: Callable[P, R], least: int | None = None) -> Callable[P, R]:
    """Like `kernel`, for a function whose native code may sum floats in a different order.

    The function runs natively when its arguments have at least `least` elements, by default `HUGE`.
    The choice depends on sizes and not on call counts, so a resumed run is bitwise identical.
    """
    return _native(function, reorders=True, least=least)


@dataclass(slots=True)
class _Entry:
    """The cache entry of a function and signature: its code, or the NumPy work left until then."""

    key: Hashable
    calls_left: int
    elements_left: int
    code: Any = None
    failures: int = 0


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # the most recently used last
_lock = threading.Lock()


def _native(
    function: Callable[..., Any], reorders: bool, least: int | None = None
) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any) -> Any:
        smallest = least or (HUGE if reorders else LARGE)
        if modes.trace is not None or _size(args) < smallest:
            return function(*args)
        inputs: list[Any] = []
        try:
            entry = _entry((function, *[_signature(x, inputs) for x in args]), reorders)
        except (Declined, TypeError):  # a setting may be unhashable
            return function(*args)
        is_due = entry.calls_left <= 0 and entry.elements_left <= 0
        if is_due and is_enabled() and set(numpy.geterr().values()) <= {"ignore", "warn"}:
            try:
                return (entry.code or _compile(entry, function, args, reorders)).run(inputs)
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

    return call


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


def _entry(key: Hashable, is_due: bool) -> _Entry:
    with _lock:
        entry = _entries.get(key)
        if entry is None:
            counts = (0, 0) if is_due else (LEAST_CALLS, BREAK_EVEN)
            entry = _entries[key] = _Entry(key, *counts)
        _entries.move_to_end(entry.key)  # the stored key is found without comparing its parts
        if len(_entries) > MAX_ENTRIES:
            _entries.popitem(last=False)
    return entry


def _compile(entry: _Entry, function: Any, args: tuple[Any, ...], reorders: bool) -> Any:
    def call_on(stand_ins: list[Any]) -> Any:
        remaining = iter(stand_ins)
        return function(*_replaced(list(args), lambda _: next(remaining)))

    inputs: list[Any] = []
    _signature(list(args), inputs)
    try:
        from catenary._src.compiler.api import Kernel  # this loads LLVM

        entry.code = code = Kernel(call_on, inputs, reorders)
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
