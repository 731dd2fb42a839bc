"""Reading the state of *foreign* objects: those of other libraries, whose code is not walked.

Changes to foreign state cannot be replayed, so the state is only compared: across a trace, to see
whether the step changes it, and before each native call. An object is compared in full or not at
all. A step that uses an object that cannot be compared stays eager.
"""

import array
import collections
import contextvars
import ctypes
import datetime
import enum
import functools
import itertools
import pathlib
import pickle
import random
import re
import struct
import threading
import types
import weakref
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy
import optree

from catenary._src.base import object_graph
from catenary._src.compiler.capture.discovery import code
from catenary._src.compiler.capture.observation import purity
from catenary._src.compiler.trace.tape import exact

#: The limits of a comparison: the total number of parts, and the bytes of one buffer.
MAX_PARTS, MAX_BYTES = 2048, 1 << 20
#: The state reported for an object that exceeds those limits, or keeps state in extension code.
UNREADABLE = object()

#: The objects of these packages hold nothing that a result depends on.
_STATELESS_PACKAGES = frozenset({"catenary", "cupy", "typing"})
_PLAIN = (types.NoneType, int, float, complex, str, bytes, numpy.number, numpy.bool_)
_IMMUTABLE = (
    *(enum.Enum, range, pathlib.PurePath, re.Pattern, struct.Struct, datetime.timedelta),
    *(numpy.dtype, optree.PyTreeSpec, type(...), type(NotImplemented)),
    *(types.CodeType, types.GenericAlias, types.UnionType, types.MemberDescriptorType),
    *(types.GetSetDescriptorType, type(collections.namedtuple("_", "x").x)),  # type: ignore[attr-defined]
)
_LOCKS: tuple[type, ...] = (type(threading.Lock()), type(threading.RLock()))
_COLLECTIONS = (dict, list, tuple, set, frozenset, collections.deque)
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_BUFFERS = (array.array, bytearray, memoryview, ctypes._SimpleCData, ctypes.Array)
#: Built-in types whose whole state is in `__dict__`.
_NAMESPACES = (object, types.SimpleNamespace, threading.local)
_COMPILED_MEMBERS = (types.WrapperDescriptorType, types.MethodDescriptorType)


class _Unreadable(Exception):
    pass


@dataclass(frozen=True)
class StateReader:
    """Reads a foreign object's state as a hashable value, for a guard to compare.

    Attributes:
        skipped: The object's attributes that have guards of their own.
        is_watched: Tells whether a nested object has its own guards, and so is compared only by
            identity.
    """

    skipped: Collection[str] = field(compare=False)
    is_watched: Callable[[Any], bool] = field(compare=False)

    def read(self, value: object) -> Hashable:
        """Return the state of `value`, or `UNREADABLE`."""
        budget = MAX_PARTS

        def children(owner: object) -> list[Any]:
            nonlocal budget
            parts = _parts(owner, self.skipped if owner is value else (), budget)
            if parts is None:
                raise _Unreadable
            budget -= len(parts)
            return parts

        def is_leaf(part: object) -> bool:
            return issubclass(type(part), _PLAIN) or (
                part is not value and (self.is_watched(part) or _has_no_state(part))
            )

        try:
            flat = object_graph.flatten(value, children, is_leaf)
        except _Unreadable:
            return UNREADABLE
        return tuple(map(_comparable, flat))


def empty_state(value: object) -> Hashable:
    """Return what a `StateReader` reads from `value` if `value` has no parts."""
    return object_graph.Parent(type(value), 0), exact(0)


def _comparable(leaf: object) -> Hashable:
    if type(leaf) is object_graph.Parent:
        return leaf
    return exact(leaf) if issubclass(type(leaf), _PLAIN) else id(leaf)


def _has_no_state(value: Any) -> bool:
    """Whether `value` is stateless, or is a lock or a lock's method, which only its owner uses."""
    owner = value.__self__ if type(value) is types.BuiltinMethodType else value
    return is_stateless(value) or type(owner) in _LOCKS


def is_stateless(value: object) -> bool:
    """Whether `value` has no state that a guard needs to compare."""
    kind = type(value)
    return (
        issubclass(kind, _IMMUTABLE)
        or (code.package_of(kind.__module__) in _STATELESS_PACKAGES and purity.is_pure(kind))
        or purity.is_watched_by_calls(value)
        or (purity.is_code(value) and purity.is_pure(value))
        or value is numpy.random.rand.__self__  # type: ignore[attr-defined]  # keys come from it
    )


def holds_its_items(mapping: Any) -> bool:
    """Whether a mapping stores its items itself, unlike SciPy's dict subclass `dok_array`."""
    return not isinstance(mapping, dict) or len(mapping) == dict.__len__(mapping)


def is_extension_type(cls: type) -> bool:
    """Whether `cls` itself, ignoring its bases, is a built-in or extension type."""
    members = vars(cls)
    return type(members.get("__new__")) is types.BuiltinFunctionType or any(
        type(x) in _COMPILED_MEMBERS and x.__objclass__ is cls for x in members.values()
    )


@functools.lru_cache(maxsize=256)
def hides_state(kind: type) -> bool:
    """Whether instances of `kind` may keep state in extension code, where no guard can read it."""
    return any(base not in _NAMESPACES and is_extension_type(base) for base in kind.__mro__)


def _parts(value: Any, skipped: Collection[str], most: int) -> list[Any] | None:
    """List the objects that `value` holds, or return None if some are hidden or over a limit.

    Args:
        value: Any object. One whose state is raw memory gives that memory as `bytes`.
        skipped: The attributes to leave out.
        most: The most items that a container may have.
    """
    kind: Any = type(value)
    if issubclass(kind, _COLLECTIONS):
        if len(value) > most:
            return None
        items = object_graph.contents(value) if holds_its_items(value) else []
        return items + _attributes(value, skipped) if kind.__dictoffset__ else items
    if issubclass(kind, _DICT_VIEWS):
        return [*value] if len(value) <= most else None
    if issubclass(kind, numpy.ndarray):
        if value.dtype.hasobject:
            return [*value.flat] if value.size <= most else None
        if kind is not numpy.ndarray:
            return [numpy.asarray(value), *_attributes(value, skipped)]
        is_small = value.nbytes <= MAX_BYTES
        return [value.tobytes(), f"{value.shape} {value.dtype.descr}"] if is_small else None
    if issubclass(kind, _BUFFERS):
        with memoryview(value) as memory:
            has_pointers = not {*"&PzZO"}.isdisjoint(memory.format)
            return None if memory.nbytes > MAX_BYTES or has_pointers else [memory.tobytes()]
    if kind is contextvars.ContextVar:
        return [value.get(None)]
    if kind in object_graph.WRAPPERS or issubclass(kind, weakref.ref):
        return object_graph.contents(value)
    if kind in (numpy.random.Generator, numpy.random.RandomState):
        return [value._bit_generator.state]
    if kind is random.Random:
        return [pickle.dumps(value.getstate())]
    return None if purity.is_code(value) or hides_state(kind) else _attributes(value, skipped)


def _attributes(value: Any, skipped: Collection[str]) -> list[Any]:
    """List the values of an instance's attributes, including the public data of its classes."""
    kind: Any = type(value)
    own = vars(value) if isinstance(value, threading.local) else object_graph.attributes(value)
    found = {name: vars(base).get(name) for base, name in _class_data(kind)} | own
    return [item for name, item in found.items() if name not in skipped]


@functools.lru_cache(maxsize=256)
def _class_data(kind: type) -> list[tuple[type, str]]:
    """List a library class's public data as (base class, name) pairs, the overriding ones last."""
    return [
        (base, name)
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if not (name.startswith("_") or hasattr(type(member), "__get__") or purity.is_pure(base))
    ]


def find(value: object, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """List the objects inside a foreign object or a container for which `is_wanted` is true."""

    def children(owner: object) -> list[Any]:
        is_entered = owner is value or not (is_wanted(owner) or _has_no_state(owner))
        parts = (_parts(owner, (), MAX_PARTS) or ()) if is_entered else ()
        return [part for part in parts if not issubclass(type(part), _PLAIN)]

    parts = itertools.islice(object_graph.walk([value], children), 1, MAX_PARTS)
    return [part for part in parts if is_wanted(part)]
