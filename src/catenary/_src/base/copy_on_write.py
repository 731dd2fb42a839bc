"""Keeping the contents of arrays that a graph has retained, when their memory is written to.

There are two ways. Memory that only the library writes to, such as a parameter's, is copied just
before a write, and only if a graph still needs it: `Retained` and `before_write`. Memory that the
user may write to at any time is copied at once: `snapshot`. The result of a function is not
protected, so it must not become a parameter's memory: `note_result` and `copy_if_result`.
"""

import copy
import weakref
from collections.abc import Hashable
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, get_array_module, is_array
from catenary._src.base.dtypes import is_machine_number
from catenary._src.base.modes import using_modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.base.weak_groups import WeakGroups

#: Below this size a snapshot is cheaper to make again than to look up.
_SHARED_SNAPSHOT_BYTES = 1 << 14

_base_of = vars(numpy.ndarray)["base"].__get__


class Retained(list[Array]):
    """A list of arrays, in which `before_write` replaces the watched ones by copies."""

    __slots__ = ("__weakref__",)

    def watch(self, array: Array) -> None:
        """Have the items in the memory of `array` copied before the library next writes there."""
        _readers.add(memory_id(array), self)


#: For each `memory_id`, the lists that watch that memory.
_readers: WeakGroups[Retained] = WeakGroups()
#: The latest large snapshot of each `_view_id`, while a graph holds it.
_snapshots: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
#: By `memory_id`, the results of functions whose arrays the user has had.
_results: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def note_result(array: Array) -> None:
    """Announce that the user is given `array`, which a graph may retain without watching it."""
    memory = tracing.real_array(array)
    if is_array(memory):
        _results[memory_id(memory)] = memory.base if is_array(memory.base) else memory


def copy_if_result(array: Array) -> Array:
    """`array` for the library to write to: a copy, if it is in the memory of a result."""
    return _copy(array) if is_array(array) and _is_in_a_result(array) else array


def _is_in_a_result(array: Array) -> bool:
    if type(array) is not numpy.ndarray or isinstance(_owner(array), numpy.ndarray):
        return memory_id(array) in _results
    # The array came through another object, as from DLPack, so only its addresses can tell.
    results = [x for x in _results.values() if type(x) is numpy.ndarray]
    return any(numpy.may_share_memory(array, x) for x in results)


def is_anything_watched() -> bool:
    """Whether `before_write` can have any work to do."""
    return not _readers.is_empty()


def before_write(array: Array) -> None:
    """Announce that the library is about to write to `array`."""
    memory = memory_id(array)
    copies: dict[Hashable, Array] = {}  # a recurrent network retains one weight many times
    for retained in _readers.pop(memory):
        for index, item in enumerate(retained):
            if item is not array and memory_id(item) != memory:
                continue
            if type(item) is not numpy.ndarray and _is_from_a_finished_trace(item):
                continue
            view = None if item is array else _view_id(item)
            if view not in copies:
                copies[view] = _copy(item)
            retained[index] = copies[view]


def _is_from_a_finished_trace(array: Array) -> bool:
    """Whether `array` is a tracer of an ended trace, whose value no write can change."""
    return isinstance(array, tracing.Traced) and not array._is_being_traced()


def snapshot(array: Array) -> Array:
    """The present contents of `array`, in memory that the user cannot write to.

    Snapshots of a large array share one copy for as long as its contents stay the same.
    """
    if array.nbytes < _SHARED_SNAPSHOT_BYTES or isinstance(array, tracing.Traced):
        try:
            return array.copy("K")
        except RuntimeError as error:
            gpu.raise_if_out_of_memory(error)
            raise
    if type(owner := _owner(array)) is numpy.ndarray and not owner.flags.writeable:
        return array
    view = _view_id(array)
    kept = _snapshots.get(view)
    if kept is None or not (kept is array or _has_same_bits(kept, array)):
        kept = _copy(array)
        _snapshots[view] = _snapshots[_view_id(kept)] = kept  # a second derivative retains `kept`
    return kept


def _has_same_bits(a: Array, b: Array) -> bool:
    """Compare bit patterns. Unlike `==`, this matches a NaN and tells 0.0 from -0.0."""
    if not is_machine_number(a.dtype):
        return False
    p, q = (_distinct(x).view(f"u{x.itemsize}") for x in (a, b))
    return bool((p == q).all())


def memory_id(array: Array) -> Hashable:
    """A key that is equal for an array and its views, while they are alive."""
    if type(array) is numpy.ndarray:
        if (base := array.base) is None:
            return id(array)
        if type(base) is numpy.ndarray and base.base is None:
            return id(base)
    elif isinstance(array, tracing.Traced):
        return memory_id(array._memory)
    elif gpu.is_gpu_array(array):
        return "gpu", _owner(array).data.ptr
    return id(_owner(array))


def _owner(array: Array) -> Any:
    while True:
        is_numpy = issubclass(type(array), numpy.ndarray)  # a subclass may hide its real base
        base = _base_of(array) if is_numpy else getattr(array, "base", None)
        if base is None:
            return array
        array = base


def _view_id(array: Array) -> Hashable:
    """A key that is equal for arrays that show the same elements in the same order."""
    if isinstance(array, tracing.Traced):
        return object()  # its copy is free in native code, so none is shared
    start = array.data.ptr if gpu.is_gpu_array(array) else array.__array_interface__["data"][0]
    return gpu.is_gpu_array(array), start, array.shape, array.strides, array.dtype


def _distinct(array: Array) -> Array:
    """`array` with length 1 along each axis that it is broadcast along."""
    if all(array.strides):
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def _copy(array: Array) -> Array:
    """A copy on the same device, in the same order, and broadcast along the same axes."""
    kind = type(array)
    if (kind is numpy.ndarray and all(array.strides)) or issubclass(kind, tracing.Traced):
        return array.copy("K")
    with using_modes(trace=None), gpu.MemoryErrors():
        elements = copy.deepcopy(_distinct(array))  # CuPy's `copy` would go to the GPU in use
        if elements.shape == array.shape:
            return elements
        return get_array_module(array).broadcast_to(elements, array.shape)
