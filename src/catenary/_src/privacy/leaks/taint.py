"""Taint analysis: finding the values that an update's callers computed from its batch.

An array does not record its origin. But the frames that hold the batch are still running, and their
assignments show which variables the batch flowed into, whatever the formula.
"""

import inspect
import numbers
import sys
from collections.abc import Callable, Hashable, Mapping
from types import FrameType
from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.base.user_frames import is_users_frame
from catenary._src.nn.parameter import Parameter
from catenary._src.privacy.leaks.assignments import AccessPath, Assignment, assignments_before
from catenary._src.privacy.leaks.contents import is_array, with_items

#: A longer container is tainted as a whole, since walking a growing log would get ever slower.
_LONGEST_WALKED = 64


class Taint:
    """The values computed from the current batch. `value in taint` tests an array."""

    def __init__(self) -> None:
        self._call_sites: dict[Hashable, _CallSite] = {}
        self._objects: dict[int, Any] = {}
        #: Keyed by variable name, since Python may use one object for equal numbers.
        self._numbers: dict[Hashable, Any] = {}

    def analyse_callers(self, is_batch: Callable[[Any], bool]) -> None:
        """Analyse the calling frames, innermost first, until one does not hold the batch."""
        self.clear()
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if is_users_frame(frame) and not self._add_frame(frame, is_batch):
                return
            frame = frame.f_back

    def clear(self) -> None:
        self._objects, self._numbers = {}, {}

    def __contains__(self, value: object) -> bool:
        return id(value) in self._objects

    def has_number(self, name: Hashable, value: Any) -> bool:
        """Whether `value`, which the loss calls `name`, was computed from the batch."""
        return self._numbers.get(name) is value or value in self

    def _add_frame(self, frame: FrameType, is_batch: Callable[[Any], bool]) -> bool:
        variables = frame.f_locals
        if (key := (id(frame.f_code), frame.f_lasti)) not in self._call_sites:
            self._call_sites[key] = _CallSite(frame)
        site = self._call_sites[key]
        holders = frozenset(x for x in site.names if is_batch(_value_of((x,), variables, frame)))
        for path in site.computed_from(holders, variables, frame):
            value = _value_of(path, variables, frame)
            if isinstance(value, numbers.Real):
                self._numbers[path[-1]] = value
                # A computed float is an object of its own, so it is known under any name.
                is_literal = any(value is constant for constant in frame.f_code.co_consts)
                if not (isinstance(value, numbers.Integral) or is_literal):
                    self._objects[id(value)] = value
            elif isinstance(value, list | tuple | dict) and len(value) > _LONGEST_WALKED:
                self._objects[id(value)] = value
            elif not isinstance(value, Parameter):
                self._objects |= {id(part): part for part in with_items(value)}
        return bool(holders)


class _CallSite:
    """A source line from which an update is called, directly or not.

    Attributes:
        names: The variables that may hold the batch at that line.
    """

    def __init__(self, frame: FrameType) -> None:
        self._assignments = assignments_before(frame)
        self._computed: dict[frozenset[Hashable], set[AccessPath]] = {}
        code = self._code = frame.f_code  # keeps the code alive, so its `id` stays unique
        assigned = (each.target[0] for each in self._assignments)
        read = (path[0] for each in self._assignments for path in each.sources)
        self.names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *assigned, *read}

    def computed_from(
        self, holders: frozenset[Hashable], variables: Mapping[Any, Any], frame: FrameType
    ) -> set[AccessPath]:
        """The paths that have been computed from the variables that hold the batch."""
        if holders not in self._computed:
            self._computed[holders] = _propagate(
                self._assignments, holders, lambda path: _is_data(_value_of(path, variables, frame))
            )
        return self._computed[holders]


def _propagate(
    assignments: list[Assignment],
    holders: frozenset[Hashable],
    is_data: Callable[[AccessPath], bool],
) -> set[AccessPath]:
    """Propagate taint from `holders` through `assignments`, and return the tainted paths.

    Only data propagates taint. A model or an optimizer that was built from the batch does not.
    """
    # A holder is tainted from its last fresh assignment on. Earlier it may have held other data.
    held: set[AccessPath] = {(name,) for name in holders}
    starts = {path: x for path in held if (x := _last_fresh_assignment(path, assignments))}
    private = held - starts.keys()
    for each in assignments:
        # Compare by equality, since a loop's earlier iteration repeats the assignment.
        if each == starts.get(each.target):
            private.add(each.target)
        elif not _mentions(each.sources, private):
            private = {path for path in private if path[: len(each.target)] != each.target}
        elif each.is_certain and is_data(each.target):
            private.add(each.target)
    return private - held


def _last_fresh_assignment(path: AccessPath, assignments: list[Assignment]) -> Assignment | None:
    """Find the last assignment to `path` of a value that does not come from its earlier value."""
    found, derived = None, {path}
    for each in assignments:
        if _mentions(each.sources, derived):
            derived.add(each.target)
        elif each.target == path:
            found, derived = each, {path}
        else:
            derived.discard(each.target)
    return found


def _mentions(sources: frozenset[AccessPath], paths: set[AccessPath]) -> bool:
    return any(source[:end] in paths for source in sources for end in range(1, len(source) + 1))


def _is_data(value: Any) -> bool:
    """Whether `value` can carry taint. None can, since the variable may be assigned later."""
    kinds = numbers.Real, Variable, list, tuple, dict, type(None)
    return is_array(value) or isinstance(value, kinds)


def _value_of(path: AccessPath, variables: Mapping[Any, Any], frame: FrameType) -> Any:
    """Look up `path` without running user code, or return None if it does not exist.

    A path into an array gives the whole array.
    """
    name: Any = path[0]
    value = variables[name] if name in variables else frame.f_globals.get(name)
    for key in path[1:]:
        if is_array(value) or isinstance(value, Variable):
            break
        if isinstance(value, dict):
            value = dict.get(value, key)
        elif type(value) is list and type(key) is int:
            value = value[key] if key < len(value) else None
        else:
            value = inspect.getattr_static(value, str(key), None)
    return value
