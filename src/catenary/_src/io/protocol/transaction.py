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
from catenary._src.io.protocol.random_state import global_generators

#: The most bytes of arrays to copy before a load, smallest first. The copies cover a `serialize`
#: method that writes to an array without calling `before_writing`.
_ARRAY_BUDGET = 64 << 20
_ATOMS = frozenset([type(None), bool, int, float, str, bytes])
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
    """Return the innermost load's one instance of `kind`, creating it on first use.

    Its `finish` method runs at the end of that load, and may raise to roll the load back.
    """
    checks = modes.transactions[-1].checks
    if kind not in checks:
        checks[kind] = kind()
    return checks[kind]


def _record(roots: list[Any]) -> tuple[list[Undo], list[Any]]:
    """Walk the objects reachable from `roots`. Return undo functions, and writeable arrays."""
    undos: list[Undo] = []

    def children(item: Any) -> list[Any]:
        kind: type = type(item)
        if isinstance(item, _LEAVES) or gpu.is_gpu_array(item):
            return []
        found = _record_content(item, undos)
        if _has_plain_attributes(kind):
            found += _record_attributes(item, kind, undos)
        return [x for x in found if type(x) not in _ATOMS]

    reached = object_graph.walk(roots, children)
    arrays = [x for x in reached if type(x) is numpy.ndarray or gpu.is_gpu_array(x)]
    return undos, [array for array in arrays if is_writeable(array) and array.flags.owndata]


def _record_content(item: Any, undos: list[Undo]) -> list[Any]:
    """Add an undo for a built-in container, cell or generator, and return what the item holds."""
    if isinstance(item, object_graph.MUTABLE_CONTAINERS):
        undos.append(functools.partial(_restore, item, object_graph.shallow_copy(item)))
    elif isinstance(item, types.CellType):
        return _record_slot(item, vars(types.CellType)["cell_contents"], undos)
    elif isinstance(item, numpy.random.Generator):
        return [item.bit_generator]
    elif isinstance(item, numpy.random.BitGenerator):
        undos.append(functools.partial(setattr, item, "state", item.state))
    elif isinstance(item, numpy.random.RandomState):
        undos.append(functools.partial(item.set_state, item.get_state(legacy=False)))
    elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        undos.append(functools.partial(item.setstate, item.getstate()))
    return object_graph.contents(item)


@functools.lru_cache(maxsize=1024)
def _has_plain_attributes(kind: type) -> bool:
    """Whether to record and restore the attributes of instances of `kind`.

    Most standard-library objects are skipped, since threads, queues and files change on their own.
    """
    if getattr(kind, "_skips_load_rollback", False):
        return False
    if hasattr(kind, "serialize") or kind.__name__ in _NAMESPACES:
        return True
    module = str(kind.__module__)
    return module == "__main__" or module.partition(".")[0] not in sys.stdlib_module_names


def _record_attributes(item: Any, kind: type, undos: list[Undo]) -> list[Any]:
    found = []
    for slot in object_graph.slot_descriptors(kind).values():
        if "__slots__" in vars(slot.__objclass__):  # a C type's members may be read-only
            found += _record_slot(item, slot, undos)
    if isinstance(attributes := getattr(item, "__dict__", None), dict):
        undos.append(functools.partial(_restore, attributes, dict(attributes)))
        skipped = getattr(kind, "_outside_loading", ())
        found += [value for name, value in attributes.items() if name not in skipped]
    return found


def _restore(container: Any, items: Any) -> None:
    if not object_graph.holds(container, items):
        object_graph.refill(container, items)


def _record_slot(item: Any, slot: Any, undos: list[Undo]) -> list[Any]:
    def read() -> Any:
        try:
            return slot.__get__(item)
        except (AttributeError, ValueError):  # an empty slot, an empty cell
            return _UNSET

    def undo() -> None:
        if read() is not old:
            slot.__delete__(item) if old is _UNSET else slot.__set__(item, old)

    old = read()
    undos.append(undo)
    return [old]
