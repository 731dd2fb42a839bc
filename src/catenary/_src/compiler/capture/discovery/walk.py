"""The worklist algorithm of discovery. `discovery.py` has the rules for each kind of value.

An attribute gets a slot only once some code mentions its name, so the walk repeats until no new
slot is added.
"""

import abc
import collections
import functools
import sys
import types
from collections.abc import Callable, Collection, Hashable
from typing import Any

from catenary._src.base.config import config, global_config
from catenary._src.compiler.capture.discovery import access, code, foreign, places
from catenary._src.compiler.capture.discovery.places import Place
from catenary._src.compiler.capture.discovery.proxy import ContainerProxy, real_container
from catenary._src.compiler.capture.discovery.queries import OpenContainerHint, Query
from catenary._src.compiler.capture.discovery.slots import ContainerUse, Kind, Layout, Slot
from catenary._src.compiler.trace.tape import Tape

#: A wildcard among the attribute names to follow: it selects every attribute.
REFLECTION = "*"
_KEY_PARTS = (Kind.VALUE, Kind.NUMBER)


class Walk(abc.ABC):
    """Builds the layout of a call in `slots`, and the value of each slot in `values`.

    The constructor runs the whole walk. Its arguments are those of `discovery.discover`.
    """

    def __init__(
        self, call: tuple[Any, ...], hints: Collection[Any], is_lazy: bool = False
    ) -> None:
        self.slots: Layout = []
        self.values: list[Any] = []
        self.hints, self.is_lazy = hints, is_lazy
        #: The long containers that have not been opened, and the queries to add for them.
        self.closed: list[Slot] = []
        self.queries = dict.fromkeys(x for x in hints if type(x) is Query)
        self.names = {"__wrapped__", "_name_", "_value_", *(x for x in hints if isinstance(x, str))}
        self.is_reflective, self.is_constructive = REFLECTION in hints, "__init__" in hints
        #: The classes that the step may instantiate, and the pending constructors of other classes.
        self.called: set[type] = set()
        self.constructors: list[tuple[Slot, str]] = []
        self.first_slots: dict[Hashable, Slot] = {}
        self.first_tuples: dict[int, int] = {}
        self.roots: set[int] = set()
        self.queue: collections.deque[Slot] = collections.deque()
        #: Attributes that nothing has mentioned yet: the owner, the place, the name, and whether
        #: reflection would reach it.
        self.unmentioned: list[tuple[Slot, Place, str, bool]] = []
        self.package = code.step_package(call[0])
        self.is_users = functools.cache(self._is_users)
        self.is_users_class = functools.cache(self._is_users_class)

        root = self.add(None, places.ROOT, None, call, "the call")
        root.kind, root.expected = Kind.OBJECT, tuple
        self.queue.clear()
        self.add(root, places.ARGUMENT, 0, name=getattr(call[0], "__name__", "the step"))
        self.add(root, places.ARGUMENT, 1, name="args").is_data = True
        self.add(root, places.ARGUMENT, 2, name="kwargs").is_data = True
        self.add_settings()
        for function in (x for x in hints if not isinstance(x, str | Query | OpenContainerHint)):
            self.add_root(function, function.__name__)
        while self.queue:
            while self.queue:
                self.classify(self.queue.popleft())
            waiting, self.unmentioned = self.unmentioned, []
            for candidate in waiting:
                self.add_if_mentioned(*candidate)
            constructors, self.constructors = self.constructors, []
            for constructor in constructors:
                self.add_if_constructed(*constructor)
            if self.closed and not self.queue:
                self.revisit_closed()
        names = frozenset([*self.names, *[REFLECTION] * self.is_reflective]) if self.closed else ()
        for slot in self.closed:
            slot.hints = names
        for owner, _, name, is_known in self.unmentioned:
            owner.unguarded += (name,) if is_known else ()
        self.add_foreign_state()
        # These caches form reference cycles, which would keep the arrays alive.
        del self.is_users, self.is_users_class

    def _is_users(self, module: str) -> bool:
        return module not in sys.modules or code.is_users(vars(sys.modules[module]), self.package)

    def _is_users_class(self, cls: type) -> bool:
        return self.is_users(cls.__module__) and not foreign.is_extension_type(cls)

    def add(
        self, parent: Slot | None, place: Place, key: Any, value: Any = None, name: str = ""
    ) -> Slot:
        path: Hashable = id(key)
        if parent is not None:
            if place is not places.QUERY:
                value = place.read(self.values[parent.number], key)
            value = self.unwrap(value) if type(value) is ContainerProxy else value
            name = name or place.spelling.format(owner=parent.name, key=key)
            path = (parent.path, place, key)
        is_data, is_owned = (parent.is_data, parent.is_owned) if parent else (False, False)
        slot = Slot(len(self.slots), parent, place, key, path, name, is_data, is_owned)
        self.slots.append(slot)
        self.values.append(value)
        self.queue.append(slot)
        return slot

    def unwrap(self, value: Any) -> Any:
        """Replace a proxy from an outer call, or from another thread, by its container."""
        return real_container(value)

    def revisit_closed(self) -> None:
        """Open each long container that the code found so far needs. Add queries for the rest."""
        analysis = access.Analysis(self.slots, self.values, self.is_reflective)
        waiting, self.closed = self.closed, []
        for slot in waiting:
            slot.access = analysis.access(slot)
            if self.may_stay_closed(slot):
                self.closed.append(slot)
            else:
                self.open_container(slot)
        if not self.queue:
            self.add_queries()

    def may_stay_closed(self, slot: Slot) -> bool:
        """Whether a proxy can replace a long container, which the step must then only read."""
        is_read_only = slot.access in ContainerUse.LENGTH | ContainerUse.LOOKUP
        return is_read_only and OpenContainerHint(slot.path) not in self.hints

    def add_queries(self) -> None:
        """Add a slot for each query of a closed container whose operands have been found."""
        for slot in self.closed:
            if ContainerUse.LENGTH in slot.access:
                self.queries[Query.of([slot.path], Tape(1), len)] = None
        by_path = {slot.path: slot for slot in self.slots} if self.queries else {}
        for query in self.queries:
            container, *operands = (by_path.get(path) for path in query.paths)
            if container is None or container.kind is not Kind.CLOSED:
                continue
            slots = [container, *(x for x in operands if x and x.kind in _KEY_PARTS)]
            is_new = (container.path, places.QUERY, query) not in by_path
            if is_new and len(slots) == len(query.paths):
                answer = query.answer(*(self.values[x.number] for x in slots))
                name = query.spelling(*(x.name for x in slots))
                added = self.add(container, places.QUERY, query, answer, name)
                added.operands = tuple(x.number for x in slots)

    def has_known_code(self, value: Any) -> bool:
        """Whether `value` is the user's function, or a user's or catenary's class or instance."""
        kind = type(value)
        if kind is types.FunctionType:
            return code.is_users(value.__globals__, self.package)
        module = value.__module__ if issubclass(kind, type) else kind.__module__
        return code.package_of(module) == "catenary" or self.is_users(module)

    def add_roots_within(self, container: object, name: str) -> None:
        """Add as roots the objects with known code in `container`, whose places have no slots."""
        for value in foreign.find(container, self.has_known_code):
            self.add_root(value, f"an object in {name}")

    def add_root(self, value: Any, name: str) -> None:
        """Add `value` as a slot with no parent, unless the walk has already entered it.

        An array or a closed container is added anyway, to record that no stand-in can go here.
        """
        known = self.first_slots.get(id(value))
        if (known is None or known.kind in (Kind.CLOSED, Kind.ARRAY)) and id(
            value
        ) not in self.roots:
            self.roots.add(id(value))
            self.add(None, places.ROOT, value, value, name)

    def add_unclassified(self, parent: Slot | None, place: Place, key: Any, name: str = "") -> Slot:
        """Add a slot that is guarded by identity and not classified. The caller adds its parts."""
        slot = self.add(parent, place, key, key, name)
        self.queue.pop()
        slot.expected = self.values[slot.number]
        return slot

    def add_settings(self) -> None:
        local = self.add_unclassified(None, places.ROOT, config, "config")
        self.first_slots[id(config)] = local
        self.add_namespace(local, lambda *_: True)
        shared = self.add_unclassified(None, places.ROOT, global_config, "global_config")
        self.first_slots[id(global_config)] = shared
        for name in vars(global_config):
            if not name.startswith("__"):
                self.add(shared, places.CLASS_ATTRIBUTE, name)

    def add_if_mentioned(
        self, owner: Slot, place: Place, name: str, by_reflection: bool = True
    ) -> None:
        """Add an attribute if some code may read it, or else keep it pending."""
        if name in self.names or (by_reflection and self.is_reflective):
            self.add(owner, place, name)
        else:
            self.unmentioned.append((owner, place, name, by_reflection))

    def add_if_constructed(self, cls: Slot, name: str) -> None:
        """Add a constructor if the step may call it, or else keep it pending.

        A constructor mentions every attribute, so walking it needlessly would guard them all.
        """
        if self.is_constructive or self.values[cls.number] in self.called:
            self.add(cls, places.CLASS_ATTRIBUTE, name)
        else:
            self.constructors.append((cls, name))

    def add_foreign_state(self) -> None:
        """Add a slot for the state of each foreign object, or mark the object unreadable."""
        watched = {id(value): value for value in self.values if id(value) in self.first_slots}
        for slot in self.closed:
            watched.pop(id(self.values[slot.number]), None)
        guarded: dict[Slot | None, set[str]] = collections.defaultdict(set)
        for slot in self.slots:
            if slot.place in (places.ATTRIBUTE, places.SLOT):
                guarded[slot.holder].add(slot.key)
        for owner in [slot for slot in self.slots if slot.is_foreign]:
            reader = foreign.StateReader(guarded[owner], lambda value: id(value) in watched)
            state = reader.read(self.values[owner.number])
            if state is foreign.UNREADABLE:
                owner.is_unreadable = True
            elif state != foreign.empty_state(self.values[owner.number]):
                self.add_unclassified(owner, places.FOREIGN_STATE, reader).kind = Kind.STATE

    @abc.abstractmethod
    def classify(self, slot: Slot) -> None:
        """Decide what a slot expects, and add the slots within its value."""

    @abc.abstractmethod
    def open_container(self, slot: Slot) -> None:
        """Add the items of a long container that was closed so far."""

    @abc.abstractmethod
    def add_namespace(self, owner: Slot, is_state: Callable[[str, Any], bool]) -> None:
        """Add the attributes of a slot's value."""
