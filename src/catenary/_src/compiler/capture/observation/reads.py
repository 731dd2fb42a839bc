"""Checking each value that a traced step reads.

A value is acceptable if the layout guards it, if it can get a `ValueGuard` of its own, or if it is
code that `purity` lists. If discovery merely missed the value, this trace is abandoned and the next
layout includes the value. Any other value keeps the step eager.
"""

import abc
import builtins
import collections
import collections.abc
import logging
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy

from catenary._src.base.provenance import Role, role_of
from catenary._src.base.user_frames import Line
from catenary._src.compiler.capture.discovery import code, places
from catenary._src.compiler.capture.discovery.discovery import PLAIN_OBJECTS, is_immutable
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.discovery.walk import REFLECTION
from catenary._src.compiler.capture.guards import numpy_settings
from catenary._src.compiler.capture.guards.value_guards import ValueGuard, entry_of, logger_level
from catenary._src.compiler.capture.observation import clock, purity, references
from catenary._src.compiler.capture.observation.patches import LibraryGuard, LibraryUse
from catenary._src.compiler.capture.observation.references import Reference
from catenary._src.compiler.capture.observation.unreadable import Route, Routes
from catenary._src.compiler.trace import stand_ins
from catenary._src.compiler.trace.recording import Recording
from catenary._src.compiler.trace.tape import exact


class Reads:
    """Checks the values that one trace reads, and collects the extra guards that they need.

    Args:
        recording: The trace, which is abandoned if a read cannot be guarded.
        layout: The step's layout.
        values: The value in each slot.
        held: What each slot holds during the trace.
        line: Where the step is defined.

    Attributes:
        value_guards: The guards on the values that the step read outside its layout.
        library: The library code that the step used.
        missed: The attributes and functions that the step used, but that discovery had left out.
        before_abandoning: Called just before the trace is abandoned.
    """

    def __init__(
        self,
        recording: Recording,
        layout: Layout,
        values: tuple[Any, ...],
        held: list[Any],
        line: Line,
    ) -> None:
        self.recording, self.package = recording, code.step_package(values[0][0])
        self.value_guards: dict[Hashable, ValueGuard] = {}
        self.missed: set[Any] = set()
        self.library = LibraryUse()
        self.before_abandoning: Callable[[], None] | None = None
        self._layout, self._values, self._line = layout, values, line
        self._routes = Routes(layout, values, held)
        self._walked: set[int] = set()
        self._globals: set[tuple[int, str]] = set()
        self._cells: dict[str, list[Any]] = collections.defaultdict(list)
        self._unguarded: set[str] = set()
        self._unguarded_in_namespaces: set[str] = set()
        self._our_classes: dict[type, Any] = {}  # maps catenary's classes to their namespaces
        # The (owner `id`, name) of each library attribute that a line has named.
        self._followed: set[tuple[int, str]] = set()
        self._expressions: list[types.CodeType] = []  # kept alive, as they are known by `id`
        self._expression_namespaces: dict[int, dict[str, Any]] = {}
        self._constants: list[Any] = []  # the constants and names in the code that has run
        self._unchanging: dict[Hashable, ValueGuard] = {}
        for slot, value in zip(layout, values, strict=True):
            self._index(slot, value, held[slot.number])

    def _index(self, slot: Slot, value: Any, held: Any) -> None:
        if slot.is_users_code:
            parts = code.with_nested(value) if type(value) is types.CodeType else [value]
            self._walked.update(map(id, parts))
        owner = slot.parent and self._values[slot.parent.number]
        if slot.place is places.GLOBAL:
            self._globals.add((id(owner), slot.key))
        elif slot.place is places.CELL_CONTENTS and purity.is_module_or_class(held):
            self._cells[slot.name].append(held)
        self.library.note_class(value)
        self.library.note_class(type(value))
        if slot.kind is Kind.OBJECT:
            for cls in filter(code.is_catenarys, slot.expected.__mro__):
                self._our_classes.setdefault(cls, vars(cls))
        self._unguarded.update(slot.unguarded)
        if type(owner) in PLAIN_OBJECTS:
            self._unguarded_in_namespaces.update(slot.unguarded)

    def is_walked(self, value: object) -> bool:
        """Whether `value` is a user's code object, class or module that the layout covers."""
        return id(value) in self._walked

    def admit_expression(self, expression: types.CodeType, namespace: dict[str, Any]) -> None:
        """Treat an `eval` expression as user code.

        The values in `namespace` were already checked when the step loaded them to build that dict.
        """
        self._expressions.append(expression)
        self._walked.update(map(id, code.with_nested(expression)))
        self._expression_namespaces[id(namespace)] = namespace

    def is_expression_namespace(self, namespace: dict[str, Any]) -> bool:
        return id(namespace) in self._expression_namespaces

    # Guarding, or abandoning the trace

    def guard(
        self, name: str, function: Callable[..., Any], *args: Any, variable: Any = None
    ) -> None:
        """Have each native call check that `function(*args)` gives what it gives now."""
        if (key := (function, exact(args))) not in self.value_guards:
            self.value_guards[key] = ValueGuard.take(name, function, *args, variable=variable)

    def forbid_changes(self, name: str, read: Callable[..., Any], value: object) -> None:
        """Stay eager if the step changes `read(value)`, which native code would not do again."""
        if id(value) not in self._unchanging:
            self._unchanging[id(value)] = ValueGuard.take(name, read, value)

    def finish(self, has_run: Callable[[types.CodeType], bool]) -> None:
        """Run the checks that must wait until the step has returned, and add the library guard."""
        for each in self._unchanging.values():
            if not each.holds():
                self.stay_eager(f"changes {each.name}")
        closed = {id(self._values[x.number]) for x in self._layout if x.kind is Kind.CLOSED}
        values = (value for value in self._values if id(value) not in closed)
        if clock.may_be_read(
            [*values, *self._constants, *(x.value for x in self.value_guards.values())]
        ):
            self.stay_eager('may have NumPy read the clock, for the date "now" or "today"')
        if self.recording.is_abandoned:
            return
        guard, in_layout = self.library.guard(has_run, self.is_walked), set(map(id, self._values))
        for function in guard.functions:
            if self.is_walked(function.__code__) and id(function) not in in_layout:
                # A user's patch, whose closure is not in the layout.
                self.miss(function.__qualname__, function)
        self.guard("the library code that it runs", LibraryGuard.holds, guard)

    def miss(self, name: str, *missed: object) -> None:
        """Abandon the trace, and have the next discovery include the `missed` names or objects."""
        self.missed.update(missed)
        self._abandon(f"uses {name}, which has no guard", is_lasting=False)

    def stay_eager(self, cause: str) -> None:
        """Abandon the trace for a reason that a retrace would meet again."""
        self._abandon(cause, is_lasting=True)

    def use_impure(self, name: str) -> None:
        name = name.removeprefix("builtins.")
        if purity.draws(name):
            self.stay_eager("draws random numbers outside ct.random")
        else:
            self.stay_eager(f"uses {name}, which native code cannot repeat on each call")

    def _use_unreadable(self, name: str, value: object) -> None:
        if purity.is_code(value):
            self.use_impure(purity.name_of(value))
        else:
            self.stay_eager(f"uses {name}, whose state no guard can read ({type(value).__name__})")

    def _abandon(self, cause: str, is_lasting: bool) -> None:
        if self.recording.is_abandoned:
            return
        if self.before_abandoning is not None:
            self.before_abandoning()
        frame: Any = sys._getframe()
        while frame is not None and not self._is_users_source(frame.f_code):
            frame = frame.f_back
        line = self._line if frame is None else Line(frame.f_code.co_filename, frame.f_lineno)
        self.recording.abandon(cause, is_lasting, line)

    def _is_users_source(self, called: types.CodeType) -> bool:
        # Generated code, such as a dataclass's methods, has no source line to report.
        return self.is_walked(called) and called.co_filename != "<string>"

    # The user's objects

    def read_code(self, called: types.CodeType) -> None:
        """Record a function on its first run: a user's, or a library's that user code called."""
        if self.is_walked(called):
            self._constants += (*called.co_consts, *called.co_names)
        # `singledispatch` and `match` depend on `ABC.register` without a visible subclass test.
        if "get_cache_token" in called.co_names or references.matches_container(called):
            self.guard("the number of calls of ABC.register", abc.get_cache_token)

    def read_numpy_settings(self) -> None:
        """Guard the settings that any step depends on. Native code cannot trap an overflow."""
        traps, state = numpy_settings.traps_errors, numpy_settings.ERROR_STATE
        self.guard("the way that NumPy treats an overflow", traps, variable=state)
        self.read_print_options(numpy_settings.scalar_format)
        if traps():
            self.stay_eager("runs under a numpy.errstate that does more than warn")

    def read_print_options(self, options: Callable[[], object]) -> None:
        self.guard(
            "the way that NumPy prints numbers", options, variable=numpy_settings.PRINT_OPTIONS
        )

    def read_arguments(self) -> None:
        """Check the values that the step can reach without loading a name, such as arguments."""
        for slot in self._routes.nameless:
            self._check_slot(slot)

    def read_global(self, namespace: dict[str, Any], name: str, keys: Sequence[str] = ()) -> None:
        if routes := self._routes.by_global.get((id(namespace), name)):
            self._check_routes(routes, keys)
        elif (id(namespace), name) not in self._globals:
            self.miss(name, name)

    def read_cell(self, name: str, keys: Sequence[str]) -> list[Any]:
        """Check a closure variable. Return the modules and classes it may hold, for `follow`."""
        for route in self._routes.by_cell.get(name, ()):
            found = route.found
            if not (found.name == name and purity.is_module_or_class(self._values[found.number])):
                self._check_routes([route], keys)
        return self._cells.get(name, [])

    def read_attributes(self, names: Sequence[str], use: Reference) -> None:
        """Check `names`, the last attributes of the reference `use`, whose owners are unknown."""
        for position, name in enumerate(names, 1):
            self.read_attribute(name, use.keys_before(len(names) - position))

    def read_attribute(self, name: str, keys: Sequence[str] = ()) -> None:
        """Check the load of the attribute `name` from an unknown object."""
        self._check_routes(self._routes.by_attribute.get(name, []), keys)
        for cls, members in self._our_classes.items():  # the user may have patched a class
            if name in members and not hasattr(type(members[name]), "__set__"):
                self.guard(f"{cls.__name__}.{name}", entry_of, members, name)
                if not name.startswith("_") and _is_changeable_data(members[name]):
                    self._use_unreadable(f"{cls.__name__}.{name}", members[name])
        if name in purity.IMPURE_ATTRIBUTES:
            self.use_impure(name)
        elif name in code.REFLECTIVE_ATTRIBUTES or name in ("format", "format_map"):
            self.reflect()
        self.require_guards([name])

    def may_be_unreadable(self, attribute: str) -> bool:
        return attribute in self._routes.by_attribute

    def read_on_our_objects(self, names: Sequence[str]) -> None:
        """Check the attributes `names` of catenary's objects, as loaded by catenary's own code.

        Those attributes may hold something that the user put there, such as a layer.
        """
        for name in self._routes.by_attribute.keys() & names:
            for found, _, owner in self._routes.by_attribute[name]:
                ours = [x for x in type(owner).__mro__ if code.is_catenarys(x)]
                if ours and role_of(ours[0]) is not Role.CALLBACK:
                    self._check_slot(found)

    def read_whole_namespaces(self) -> None:
        """Require guards on all attributes of namespace objects, which `repr` and `==` read."""
        self.require_guards(self._unguarded_in_namespaces)

    def require_guards(self, attributes: Iterable[str]) -> None:
        """Abandon the trace if any of `attributes` exists on a walked object but has no slot."""
        if missing := self._unguarded.intersection(attributes):
            self.miss(f"the attribute {min(missing)!r}", *missing)

    def reflect(self) -> None:
        """Handle reflection, by which the step may read any attribute of any object."""
        if (found := self._routes.by_reflection()) is not None:
            self._check_slot(found)
        elif self._unguarded:
            self.miss("an attribute by a computed name", REFLECTION)

    def _check_routes(self, routes: list[Route], keys: Sequence[str]) -> None:
        """Check the `routes` from a name that a line can follow by looking up `keys`."""
        for route in sorted(routes, key=lambda route: not route.found.is_unreadable):
            if route.is_reached_by(keys):
                self._check_slot(route.found)

    def _check_slot(self, slot: Slot) -> None:
        if slot.is_unreadable:
            self._use_unreadable(slot.name, self._values[slot.number])
        else:
            self.reflect()

    # Modules and classes

    def follow(self, name: str, value: Any, attributes: list[str], use: Reference) -> None:
        """Follow attributes through modules and classes, and check the value at the end.

        Args:
            name: How the line spells `value`.
            value: A module, a module's stand-in, or a class.
            attributes: The chain of attributes that the line loads from `value`.
            use: The reference, which tells what the line does with the last attribute.
        """
        is_stand_in = issubclass(type(value), stand_ins.StandIn)
        real = value._real if is_stand_in else value
        is_module = isinstance(real, types.ModuleType)
        self.library.note_class(real)
        if not attributes:
            if use.is_assigned_to and not self.is_walked(real) and not code.is_catenarys(real):
                self.stay_eager(f"sets an attribute of {name}")
            elif not is_stand_in and (is_module or not use.is_class_test):
                self._check_value(None, real, name)
            return
        attribute, *rest = attributes
        is_special = attribute.startswith("__") and not is_module
        if is_special or (self.is_walked(real) and not _is_front_lookup(real, attribute)):
            self._check_value(None, real, name)
            found = vars(real).get(attribute) if is_module else None
            if not purity.is_module_or_class(found):
                found, rest = None, attributes
        else:
            found = self._library_attribute(real, attribute, f"{name}.{attribute}")
            stand_in = stand_ins.stand_in_for(found) if is_stand_in else found
            can_wait = use.is_conditional and not rest and _is_seen_when_called(found)
            if stand_in is found and not can_wait and not purity.is_module_or_class(found):
                self._check_value(real, found, f"{name}.{attribute}")
            found = stand_in
        if purity.is_module_or_class(found):
            self.follow(f"{name}.{attribute}", found, rest, use)
        else:
            self.read_attributes(rest, use)

    def _library_attribute(self, owner: Any, attribute: str, name: str) -> Any:
        """Return an attribute of a library's module or class, and guard against its replacement."""
        is_module = isinstance(owner, types.ModuleType)
        is_computed = is_module and attribute not in vars(owner)
        if is_computed and not purity.is_known_package(code.package_of(owner.__name__)):
            self.use_impure(name)
            return None
        self._followed.add((id(owner), attribute))
        value = getattr(owner, attribute, places.MISSING)
        if is_module and attribute in vars(owner):
            if owner is builtins and purity.is_code(value):
                self.library.note_builtin(attribute)
            else:
                self.guard(name, entry_of, vars(owner), attribute)
        elif is_immutable(value):
            self.guard(name, getattr, owner, attribute, places.MISSING)
        return value

    def read_class(self, cls: type) -> None:
        """Check a class that the step reached through a value outside the layout."""
        module = sys.modules.get(cls.__module__)
        if module and code.is_users(vars(module), self.package) and not self.is_walked(cls):
            self.miss(cls.__name__, cls)
        else:
            self._check_value(None, cls, cls.__name__)

    def read_through_stand_in(self, owner: Any, attribute: str, value: Any) -> None:
        """Check a stand-in's attribute whose module no line names, as in `self.xp.load`."""
        if isinstance(owner, stand_ins.GENERATORS):
            self.use_impure(f"random.{attribute}")
        elif isinstance(owner, types.ModuleType) and (id(owner), attribute) not in self._followed:
            name = f"{owner.__name__}.{attribute}"
            self._check_value(owner, value, name)
            if is_immutable(value):
                self.guard(name, entry_of, vars(owner), attribute)

    def read_logger(self, logger: logging.Logger) -> None:
        self.guard(f"the level of the logger {logger.name!r}", logger_level, logger)

    def _check_value(self, owner: Any, value: Any, name: str) -> None:
        """Check a value outside the layout. `owner` is the module or class holding it, or None."""
        if code.is_reflector(value):
            self.reflect()
        elif isinstance(value, logging.Logger):
            self.read_logger(value)
        elif is_immutable(value) or self.is_walked(value) or purity.is_watched_by_calls(value):
            return
        elif type(value) is types.FunctionType and code.is_users(value.__globals__, self.package):
            if not self.is_walked(value.__code__):
                self.miss(name, value)
        elif purity.is_code(value):
            if value is numpy or not purity.is_pure(value):  # `numpy` itself leads to `random`
                self.use_impure(purity.name_of(value) if purity.draws(value) else name)
        elif type(value) is tuple:  # such as the classes for an `isinstance`
            for item in value:
                self._check_value(None, item, name)
        elif not _is_fixed_part(owner, value):
            self._use_unreadable(name, value)


def _is_changeable_data(member: object) -> bool:
    """Whether a class's member may change while it stays the same object, as a list may."""
    return not (hasattr(type(member), "__get__") or is_immutable(member) or purity.is_code(member))


def _is_front_lookup(module: Any, attribute: str) -> bool:
    """Whether `chainer` or `mxnet` will look the attribute up in one of catenary's modules."""
    is_front = isinstance(module, types.ModuleType) and purity.is_pure(module)
    return is_front and attribute not in vars(module)


def _is_seen_when_called(value: object) -> bool:
    """Whether `value` is a Python function of an unlisted package, so its calls are observed."""
    is_function = type(value) is types.FunctionType
    return is_function and not purity.is_known_package(code.package_of(purity.name_of(value)))


def _is_fixed_part(owner: Any, value: object) -> bool:
    """Whether `value` is a helper object that belongs to a pure library, such as `numpy.r_`."""
    if owner is None or not purity.is_pure(owner):
        return False
    kind = type(value)
    if code.is_catenarys(kind):
        return True
    return not issubclass(kind, collections.abc.Collection) and purity.is_pure(kind)
