"""Rolling back a load that fails part way, whatever the `serialize` methods have changed by then.

Before a load, the transaction records everything reachable from the object: attributes, the items
of containers, closure cells, random generators and small arrays. Larger arrays are copied just
before a deserializer writes to them. A deep copy of the object would not work: the object may hold
open files and worker processes, and other code may hold references to its parts.

A class lists in `_outside_loading` the attributes that a load never changes, such as a data set.
The walk does not descend into those attributes. A class that is only a cache, such as a compiled
step, sets `_skips_load_rollback`, and the walk leaves its instances alone.
"""

import contextlib
import functools
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import numpy

from catenary._src.base import gpu, object_graph
from catenary._src.base.arrays import is_writeable
from catenary._src.base.devices import overwrite
from catenary._src.base.modes import modes
from catenary._src.base.provenance import is_defined_in
from catenary._src.io.protocol.random_state import global_generators

#: The bytes spent on up-front copies of arrays, smallest first, in case a `serialize` method writes
#: to an array directly.
_ARRAY_BUDGET = 64 << 20
_ATOMS = (type(None), bool, int, float, str, bytes)
_LEAVES = (type, types.ModuleType, numpy.ndarray, numpy.generic, weakref.ref)
#: The classes of the standard library whose attributes are the user's own data.
_NAMESPACES = ("Namespace", "SimpleNamespace", "function")
_UNSET = object()

Undo = Callable[[], object]


class _Check(Protocol):
    def finish(self) -> None: ...


_C = TypeVar("_C", bound=_Check)


class _Transaction:
    def __init__(self) -> None:
        self.arrays: dict[int, tuple[Any, Any]] = {}
        self.checks: dict[type, Any] = {}
        self.last_steps: list[Callable[[], None]] = []


@contextlib.contextmanager
def transaction(root: object) -> Iterator[None]:
    """Restore `root` and the global random state if the `with` block raises."""
    current = _Transaction()
    undos, arrays = _record([root, *global_generators()])
    modes.transactions += (current,)
    try:
        budget = _ARRAY_BUDGET
        for array in sorted(arrays, key=lambda array: array.nbytes):
            budget -= array.nbytes
            if budget >= 0:
                before_writing(array)
        yield
        for check in current.checks.values():
            check.finish()
        for step in current.last_steps:
            step()
    except BaseException:
        for array, old in reversed(current.arrays.values()):  # views may overlap
            overwrite(array, old)
        for undo in undos:
            undo()
        raise
    finally:
        modes.transactions = modes.transactions[:-1]


def before_writing(array: Any) -> None:
    """Back up `array` in each open transaction. Call this before overwriting the array."""
    for current in modes.transactions:
        if id(array) not in current.arrays:
            current.arrays[id(array)] = (
                array,
                array.get() if gpu.is_gpu_array(array) else array.copy(),
            )


def on_commit(step: Callable[[], None]) -> None:
    """Defer `step` to the end of the outermost load, or run it now if no load is in progress.

    An exception from a deferred `step` still fails the load and rolls it back.
    """
    if modes.transactions:
        modes.transactions[0].last_steps.append(step)
    else:
        step()


def is_active() -> bool:
    """Whether a load is under way."""
    return bool(modes.transactions)


def commit_check(kind: type[_C]) -> _C:
    """Return the innermost load's singleton of `kind`. Its `finish` runs when that load ends."""
    checks = modes.transactions[-1].checks
    if kind not in checks:
        checks[kind] = kind()
    return checks[kind]


def _record(roots: list[Any]) -> tuple[list[Undo], list[Any]]:
    """Walk the objects reachable from `roots`. Return undo functions, and writeable arrays."""
    undos: list[Undo] = []
    arrays = []
    for item in object_graph.walk(roots, _children):
        if type(item) is numpy.ndarray or gpu.is_gpu_array(item):
            if is_writeable(item) and item.flags.owndata:
                arrays.append(item)
        elif not isinstance(item, _LEAVES):
            undos += _undos_for(item)
    return undos, arrays


def _children(item: Any) -> list[Any]:
    if isinstance(item, _LEAVES) or gpu.is_gpu_array(item):
        return []
    if isinstance(item, numpy.random.Generator):
        return [item.bit_generator]
    found = object_graph.contents(item)
    if _has_plain_attributes(item):
        skipped = getattr(type(item), "_outside_loading", ())
        found += [x for name, x in object_graph.attributes(item).items() if name not in skipped]
    return [x for x in found if type(x) not in _ATOMS]


def _has_plain_attributes(item: Any) -> bool:
    """Whether to record and restore the attributes of `item`.

    Most standard-library objects are skipped, since threads, queues and files change on their own.
    """
    kind = type(item)
    if getattr(kind, "_skips_load_rollback", False):
        return False
    if hasattr(kind, "serialize") or kind.__name__ in _NAMESPACES:
        return True
    module = str(kind.__module__)
    standard = module.partition(".")[0] in sys.stdlib_module_names and module != "__main__"
    return not standard and not is_defined_in(kind, "compiler")


def _undos_for(item: Any) -> Iterator[Undo]:
    """Yield the functions that give `item` its present content and attributes back."""
    if isinstance(item, object_graph.MUTABLE_CONTAINERS):
        yield _container_undo(item)
    elif isinstance(item, types.CellType):
        yield _slot_undo(item, vars(types.CellType)["cell_contents"])
    elif isinstance(item, numpy.random.BitGenerator):
        yield functools.partial(setattr, item, "state", item.state)
    elif isinstance(item, numpy.random.RandomState):
        yield functools.partial(item.set_state, item.get_state(legacy=False))
    elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        yield functools.partial(item.setstate, item.getstate())
    if _has_plain_attributes(item):
        kind: type = type(item)
        for slot in object_graph.slot_descriptors(kind).values():
            if "__slots__" in vars(slot.__objclass__):  # a C type's members may be read-only
                yield _slot_undo(item, slot)
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            yield _container_undo(attributes)


def _container_undo(container: Any) -> Undo:
    def undo() -> None:
        if not object_graph.holds(container, old):
            object_graph.refill(container, old)

    old = object_graph.shallow_copy(container)
    return undo


def _slot_undo(item: Any, slot: Any) -> Undo:
    def read() -> Any:
        try:
            return slot.__get__(item)
        except (AttributeError, ValueError):  # an empty slot, an empty cell
            return _UNSET

    def undo() -> None:
        if read() is not old:
            slot.__delete__(item) if old is _UNSET else slot.__set__(item, old)

    old = read()
    return undo
