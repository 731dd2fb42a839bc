"""Rolling back a load that fails part way, whatever the `serialize` methods have changed by then.

Before a load, the transaction records everything reachable from the object: attributes, the items
of containers, closure cells, random generators and small arrays. Larger arrays are copied just
before a deserializer writes to them. A deep copy of the object would not work: the object may hold
open files and worker processes, and other code may hold references to its parts.

A class lists in `_outside_loading` the attributes that a load never changes, such as a data set.
The walk does not descend into those attributes.
"""

import collections
import contextlib
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import is_writeable
from catenary._src.base.devices import overwrite
from catenary._src.base.modes import modes
from catenary._src.base.provenance import is_defined_in

#: The bytes spent on up-front copies of arrays, smallest first, in case a `serialize` method writes
#: to an array directly.
_ARRAY_BUDGET = 64 << 20
_ATOMS = (type(None), bool, int, float, str, bytes)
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
    undos, arrays = _record([root, _global_generators()])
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


def _global_generators() -> list[object]:
    return [getattr(draw, "__self__", None) for draw in (numpy.random.rand, random.random)]


def _record(pending: list[Any]) -> tuple[list[Undo], list[Any]]:
    """Walk the objects reachable from `pending`. Return undo functions, and writeable arrays."""
    undos: list[Undo] = []
    arrays, seen = [], {}
    while pending:
        item = pending.pop()
        if type(item) in _ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if type(item) is numpy.ndarray or gpu.is_gpu_array(item):
            if is_writeable(item) and item.flags.owndata:
                arrays.append(item)
        elif not isinstance(item, type | types.ModuleType | numpy.ndarray | numpy.generic):
            pending += _record_content(item, undos)
            if _has_plain_attributes(item):
                pending += _record_attributes(item, undos)
    return undos, arrays


def _record_content(item: Any, undos: list[Undo]) -> list[Any]:
    """Add an undo for a built-in container, cell or generator, and return the item's children."""
    if isinstance(item, dict):
        undos.append(functools.partial(_refill_dict, item, dict(item)))
        return list(item.values())
    if isinstance(item, list | set | collections.deque | bytearray):
        undos.append(functools.partial(_refill, item, content := list(item)))
        return content
    if isinstance(item, tuple | frozenset):
        return list(item)
    if isinstance(item, types.CellType):
        return _record_slot(item, vars(types.CellType)["cell_contents"], undos)
    if isinstance(item, types.FunctionType):
        return list(item.__closure__ or ())
    if isinstance(item, types.MethodType):
        return [item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, numpy.random.Generator):
        return [item.bit_generator]
    if isinstance(item, numpy.random.BitGenerator):
        undos.append(functools.partial(setattr, item, "state", item.state))
    elif isinstance(item, numpy.random.RandomState):
        undos.append(functools.partial(item.set_state, item.get_state(legacy=False)))
    elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        undos.append(functools.partial(item.setstate, item.getstate()))
    return []


def _has_plain_attributes(item: Any) -> bool:
    """Whether to record and restore the attributes of `item`.

    Most standard-library objects are skipped, since threads, queues and files change on their own.
    The compiler's objects are skipped because they are only caches.
    """
    kind = type(item)
    if hasattr(kind, "serialize") or kind.__name__ in ("SimpleNamespace", "Namespace", "function"):
        return True
    module = str(kind.__module__)
    standard = module.partition(".")[0] in sys.stdlib_module_names and module != "__main__"
    return not standard and not is_defined_in(kind, "compiler")


def _record_attributes(item: Any, undos: list[Undo]) -> list[Any]:
    found = []
    for kind in type(item).__mro__:
        if "__slots__" in vars(kind):
            for slot in vars(kind).values():
                if isinstance(slot, types.MemberDescriptorType):
                    found += _record_slot(item, slot, undos)
    if isinstance(attributes := getattr(item, "__dict__", None), dict):
        outside = getattr(type(item), "_outside_loading", ())
        undos.append(functools.partial(_refill_dict, attributes, dict(attributes)))
        found += [value for name, value in attributes.items() if name not in outside]
    return found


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


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _refill_dict(target: dict[Any, Any], old: dict[Any, Any]) -> None:
    if not (_same(target, old) and _same(target.values(), old.values())):
        target.clear()
        target.update(old)


def _refill(target: Any, old: list[Any]) -> None:
    if not _same(target, old):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(old)
