"""Undoing writes to arrays, at a cost proportional to the regions that were touched.

A small array is copied before a call. A large one is replaced, for the call, by a `WatchedArray`,
which saves each region just before it is written.
"""

from __future__ import annotations

import collections
import copy
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, is_writeable
from catenary._src.base.copy_on_write import before_write
from catenary._src.base.devices import overwrite
from catenary._src.compiler.ir.call import map_leaves


class UndoLog:
    """The old contents of the memory that one call may have written, oldest first.

    Args:
        spare_bytes: The budget for copying views up front. A view within the budget is saved and
            returned as a plain array, even if the call only reads it. Any other view is watched,
            like its base array.

    Attributes:
        copies: The arrays that are saved in full, by `id`.
        watched: The `WatchedArray` objects that have been handed out.
    """

    def __init__(self, spare_bytes: int) -> None:
        self.copies: dict[int, Array] = {}
        self.watched: list[WatchedArray] = []
        self._entries: list[tuple[Array, Any, Array]] = []
        self._spare_bytes = spare_bytes
        self._saved_bytes: collections.Counter[int] = collections.Counter()
        self._old_threads = set(threading.enumerate()) - {threading.current_thread()}
        self._is_open = True

    def save(self, array: Array) -> None:
        """Copy a whole array, unless it is read-only or has been copied."""
        if id(array) not in self.copies and is_writeable(array):
            before_write(array)  # earlier autograd graphs must not see the call's writes
            self.copies[id(array)] = _copy(array)
            self._entries.append((array, ..., self.copies[id(array)]))

    def save_region(self, root: Array, view: Array, index: Any = ...) -> None:
        """Save `view[index]`, a part of `root`, or all of `root` once the parts exceed its size."""
        if not self._must_log(root):
            return
        before_write(root)
        old = view[index].copy()
        self._saved_bytes[id(root)] += old.nbytes
        if self._saved_bytes[id(root)] > root.nbytes:
            self.save(root)
        else:
            self._entries.append((view, copy.deepcopy(index), old))

    def lend(self, root: Array, view: Array) -> Array:
        """Return `view`, a part of `root`, in a form whose writes can be undone."""
        if not (self._must_log(root) and view.flags.writeable):
            return view
        if view is not root and view.nbytes <= self._spare_bytes:
            self._spare_bytes -= view.nbytes
            self.save_region(root, view)
            return view
        self.watched.append(WatchedArray.of(self, root, view))
        return self.watched[-1]

    def _must_log(self, root: Array) -> bool:
        """Whether a write to `root` needs logging. Threads older than the call are ignored."""
        is_ours = threading.current_thread() not in self._old_threads
        return self._is_open and is_ours and id(root) not in self.copies

    def __len__(self) -> int:
        return len(self._entries)

    def undo(self, start: int = 0) -> None:
        """Restore everything that was saved since the log had length `start`."""
        for array, index, old in reversed(self._entries[start:]):
            if index is ...:
                overwrite(array, old)
            else:
                array[index] = old

    def close(self) -> None:
        """Stop logging. A `WatchedArray` that outlives the call then acts as an ordinary view."""
        self._is_open = False
        for array in self.watched:
            numpy.ndarray.setflags(array, write=True)
        self.copies, self.watched, self._entries = {}, [], []


def _copy(array: Array) -> Array:
    if not gpu.is_gpu_array(array):
        return array.copy()
    try:
        return copy.deepcopy(array)  # CuPy's `copy` would go to the GPU in use
    except MemoryError:  # a data set may fill most of its GPU
        return gpu.to_host(array)


class WatchedArray(numpy.ndarray[Any, Any]):
    """A view that forwards all operations to the real array, saving what they may overwrite.

    It subclasses `ndarray` so that compiled libraries accept it. Those libraries see it as
    read-only, since their writes could not be logged.
    """

    _log: UndoLog
    _root: Array
    #: None for an instance that NumPy made itself, as `numpy.array(watched, subok=True)` does.
    _real: Array = None

    @classmethod
    def of(cls, log: UndoLog, root: Array, real: Array) -> WatchedArray:
        self = numpy.ndarray.view(real, cls)
        numpy.ndarray.setflags(self, write=False)
        self._log, self._root, self._real = log, root, real
        return self

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in _FORWARDED:
            return super().__getattribute__(name)
        value = getattr(unwatched(self), name)
        if name in ("flat", "data", "ctypes", "__dlpack__"):  # these give unchecked access
            _save(self)
        elif callable(value) and name != "__class__":
            return functools.partial(call_watching, _call_method, self, name)
        return _lent(value, [self])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("flat", "real", "imag"):
            _save(self)
        else:
            super().__setattr__(name, value)
        if not name.startswith("_"):
            setattr(unwatched(self), name, value)

    def __getitem__(self, index: Any) -> Any:
        item = unwatched(self)[index]
        if isinstance(item, numpy.void):  # a record shares its array's memory
            _save(self, index)
        return _lent(item, [self])

    def __setitem__(self, index: Any, value: Any) -> None:
        _save(self, index)
        unwatched(self)[index] = value

    def __array_ufunc__(self, *args: Any, **kwargs: Any) -> Any:
        ufunc, method, *inputs = args  # NumPy 2.6 made the first two positional-only
        outputs = kwargs.get("out", ())
        for output in outputs:
            _save(output)
        if method == "at":
            _save(*inputs[:2])
        inputs, kwargs = map_leaves(unwatched, (inputs, kwargs))
        result = getattr(ufunc, method)(*inputs, **kwargs)
        given = {id(unwatched(output)): output for output in outputs}
        return map_leaves(lambda array: given.get(id(array), array), result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not _watched_among(args, kwargs):  # the array is in an unusual container
            return super().__array_function__(function, types, args, kwargs)
        return call_watching(function, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unwatched(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(unwatched(self))


_FORWARDED = frozenset({"__class__", "__copy__", "__deepcopy__", "__dlpack__"})


def unwatched(value: Any) -> Any:
    """The array that a `WatchedArray` stands for. Other values are returned unchanged."""
    if type(value) is not WatchedArray:
        return value
    return numpy.ndarray.view(value, numpy.ndarray) if value._real is None else value._real


def call_watching(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call one of NumPy's functions or methods, with watched arrays among its arguments.

    The call is first tried on read-only views. That detects a write without a list of the functions
    that write.
    """
    watched = _watched_among(args, kwargs)
    if not watched:
        return function(*args, **kwargs)

    def call(convert: Callable[[Any], Any]) -> Any:
        positional, named = map_leaves(convert, (args, kwargs))
        return function(*positional, **named)

    try:
        result = call(_read_only)
        if not any(_owner(part, watched) is not None for part in _parts(result)):
            return result
    except Exception as error:
        if not refuses_to_write(error):
            raise
        for array in _watched_among((), {"out": kwargs.get("out")}) or watched:
            _save(array)
    # Call again on the real arrays: the function writes, or returns views that must be writeable.
    result = call(unwatched)
    if type(result) in (list, tuple):
        return type(result)(_lent(part, watched) for part in result)
    return _lent(result, watched)


def refuses_to_write(error: BaseException) -> bool:
    """Whether `error` is NumPy, or a library built on it, rejecting a read-only array."""
    phrases = "read-only", "writable", "writeable", "C-Array"
    is_builtin = type(error) in (ValueError, TypeError, RuntimeError, BufferError)
    return is_builtin and any(phrase in str(error) for phrase in phrases)


def _call_method(array: Array, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(array, name)(*args, **kwargs)


def _watched_among(args: Any, kwargs: Any) -> list[WatchedArray]:
    found: list[WatchedArray] = []
    map_leaves(lambda x: found.append(x) if type(x) is WatchedArray else None, (args, kwargs))
    return found


def _read_only(value: Any) -> Any:
    if type(value) is not WatchedArray:
        return value
    view = unwatched(value).view()
    view.flags.writeable = False
    return view


def _parts(result: Any) -> Any:
    return result if type(result) in (list, tuple) else (result,)


def _owner(value: Any, watched: list[WatchedArray]) -> WatchedArray | None:
    """The array in `watched` that shares memory with `value`, or None."""
    if not issubclass(type(value), numpy.ndarray):
        return None
    return next((x for x in watched if numpy.may_share_memory(value, unwatched(x))), None)


def _lent(value: Any, watched: list[WatchedArray]) -> Any:
    owner = _owner(value, watched)
    if owner is None or owner._real is None:
        return value
    return owner if value is owner._real else owner._log.lend(owner._root, value)


def _save(array: Any, index: Any = ...) -> None:
    if type(array) is WatchedArray and array._real is not None:
        array._log.save_region(array._root, array._real, index)
