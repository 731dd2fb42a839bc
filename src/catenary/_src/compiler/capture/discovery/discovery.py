"""Finding the state of a step, by walking from its function and its arguments.

The walk follows closure cells, the globals that the user's functions mention, containers, and the
attributes that any code found so far mentions. So a list that the step never names may grow without
causing a recompilation. The walk does not enter other libraries' functions; `foreign` reads those
libraries' objects.

The layout only predicts what the step will read. `observer` checks it against the first trace.
"""

import argparse
import collections
import enum
import functools
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy

from catenary._src.autograd.function import Function
from catenary._src.autograd.function_node import FunctionNode
from catenary._src.autograd.variable import Variable
from catenary._src.base import gpu, object_graph
from catenary._src.base.provenance import Role, defining_module, role_of
from catenary._src.base.tracing_hooks.tracing import StateOwner
from catenary._src.compiler.capture.discovery import code, foreign, places
from catenary._src.compiler.capture.discovery.places import Place
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.discovery.walk import Walk
from catenary._src.compiler.capture.observation import purity
from catenary._src.compiler.ir.build import is_supported
from catenary._src.compiler.trace.stand_ins import GENERATORS
from catenary._src.compiler.trace.tape import exact
from catenary._src.compiler.trace.undo_log import WatchedArray

VALUES = (
    *(type(None), type(...), int, float, complex, str, bytes, range, frozenset),
    *(enum.Enum, numpy.number, numpy.bool_, numpy.datetime64, numpy.dtype),
)
#: A longer container may stay closed. If it is opened, a sequence of plain values gets one slot.
LONG_SEQUENCE = 64
#: The attributes in which a reused `Function` or `FunctionNode` holds its last graph.
GRAPH_ATTRIBUTES = frozenset({*FunctionNode.__annotations__, *vars(FunctionNode), "_adapter"})
PLAIN_OBJECTS = (types.SimpleNamespace, argparse.Namespace)

#: Class metadata, which the walk skips. Annotations name types that no step uses.
_DESCRIPTIONS = frozenset(
    "__annotate__ __annotate_func__ __annotations__ __dataclass_fields__ __dict__".split()
)
_CLOSABLE = (
    *(list, tuple, set, frozenset, dict, collections.deque),
    *(collections.OrderedDict, collections.defaultdict, collections.Counter),
)
_CONSTRUCTORS = ("__init__", "__post_init__")
_CONTAINER_CLASSES = (collections.ChainMap, collections.UserDict, collections.UserList)
_INTERFACES = ("abc", "collections.abc", "typing")
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}


def discover(
    call: tuple[Any, ...], hints: Collection[Any], is_lazy: bool = False
) -> tuple[Layout, tuple[Any, ...]]:
    """Return the layout of a call, and the value in each slot.

    Args:
        call: The tuple `(function, args, kwargs)`.
        hints: Names of attributes to follow though no code mentions them, extra functions or
            classes to start from, and the `Query` and `Whole` hints for long containers.
        is_lazy: Whether to leave a long container closed if the code only reads parts of it.
    """
    walk = Discovery(call, hints, is_lazy)
    return walk.slots, tuple(walk.values)


def is_number(value: object) -> bool:
    kind = type(value)
    return kind in (int, float) or issubclass(kind, numpy.integer | numpy.floating)


def is_immutable(value: object) -> bool:
    """Whether `value` is one of the `VALUES` types, or a tuple or frozenset of such values."""
    if issubclass(type(value), tuple | frozenset):
        return all(map(is_immutable, value))  # type: ignore[call-overload]
    return issubclass(type(value), VALUES)


class Discovery(Walk):
    """The rules of discovery: the slots and guards that each kind of value gets."""

    def classify(self, slot: Slot) -> None:
        value = self.values[slot.number]
        slot.is_long = type(value) in _CLOSABLE and len(value) > LONG_SEQUENCE
        if slot.is_long and self.is_lazy and id(value) not in self.first_slots:
            slot.kind, slot.expected = Kind.CLOSED, type(value)
            self.closed.append(slot)
            if type(value) not in (tuple, frozenset):
                self.first_slots[id(value)], slot.is_distinct = slot, True
        else:
            self.classify_open(slot, value, type(value))

    def open_container(self, slot: Slot) -> None:
        value = self.values[slot.number]
        self.first_slots.pop(id(value), None)
        self.classify_open(slot, value, type(value))

    def classify_open(self, slot: Slot, value: Any, kind: type) -> None:
        if issubclass(kind, type) and slot.parent is not None and slot.key != "__class__":
            self.called.update(value.__mro__)
        self.is_reflective |= code.is_reflector(value)
        self.is_constructive |= kind is classmethod and not slot.key.startswith("__")
        if slot.place is places.CREATOR and value is not None:
            slot.kind = Kind.GRAPH
        elif is_number(value) and self.is_live(slot, value):
            slot.kind, slot.expected = Kind.NUMBER, kind
        elif issubclass(kind, VALUES):
            slot.kind, slot.expected = Kind.VALUE, value
            if kind is frozenset:
                self.add_elements(slot, value)
            elif value is not places.MISSING and kind.__module__ != "builtins":
                self.add_subclass_parts(slot, value)
        elif issubclass(kind, tuple):
            if not is_immutable(value):
                slot.same_as = self.first_tuples.setdefault(id(value), slot.number)
                slot.is_distinct = slot.same_as == slot.number
            self.add_sequence(slot, value, places.TUPLE_ITEM)
            self.add_subclass_parts(slot, value)
        elif kind in _WRAPPERS and not _is_plain_function(value):
            slot.kind, slot.expected = Kind.OBJECT, kind
            slot.is_unreadable = getattr(value, "__name__", None) in purity.IMPURE_ATTRIBUTES
            for name in _WRAPPERS[kind]:
                self.add(slot, places.FIXED_ATTRIBUTE, name)
        elif id(value) in self.first_slots:
            slot.kind, slot.expected = Kind.ALIAS, self.first_slots[id(value)].number
        else:
            self.first_slots[id(value)] = slot
            slot.expected = value
            self.classify_mutable(slot, value, kind)
            slot.is_distinct = True

    def is_live(self, slot: Slot, value: object) -> bool:
        """Whether a number is a host scalar from the start, and not only once it has changed."""
        if slot.place is places.ATTRIBUTE:
            assert slot.parent is not None and slot.parent.parent is not None
            owner = type(self.values[slot.parent.parent.number])
            return getattr(owner, "_dynamic_scalars", False)
        return slot.is_data and not slot.is_owned and isinstance(value, float | numpy.floating)

    def classify_mutable(self, slot: Slot, value: Any, kind: type) -> None:
        is_plain = kind in (numpy.ndarray, numpy.memmap, WatchedArray) or kind is gpu.array_type()
        if is_plain and is_supported(value.dtype):
            slot.kind, slot.expected = Kind.ARRAY, (kind, value.shape, value.dtype)
        elif issubclass(kind, numpy.ndarray | numpy.generic | bytearray) or gpu.is_gpu_array(value):
            slot.kind, slot.expected = Kind.BYTES, exact(value)
            if self.is_users_class(kind):
                self.add_subclass_parts(slot, value)
            else:  # a library's subclass may hold more state, such as a masked array's mask
                slot.is_foreign = issubclass(kind, numpy.ndarray) and bool(kind.__dictoffset__)
            if issubclass(kind, numpy.ndarray) and value.dtype.hasobject:
                self.add_elements(slot, value.flat)
        elif issubclass(kind, set):
            slot.kind, slot.expected = Kind.ITEMS, (kind, tuple(value))
            self.add_elements(slot, value)
            self.add_subclass_parts(slot, value)
        elif issubclass(kind, list | collections.deque):
            self.add_sequence(slot, value, places.ITEM)
            self.add_subclass_parts(slot, value)
            if issubclass(kind, collections.deque):
                self.add(slot, places.FIXED_ATTRIBUTE, "maxlen")
        elif issubclass(kind, dict | types.MappingProxyType) and foreign.holds_its_items(value):
            slot.kind, slot.expected = Kind.MAPPING, (kind, tuple(value))
            self.add_subclass_parts(slot, value)
            if issubclass(kind, collections.defaultdict):
                self.add(slot, places.FIXED_ATTRIBUTE, "default_factory")
            for key in value:
                self.add(slot, places.DICT_ITEM if issubclass(kind, dict) else places.ENTRY, key)
                if type(key) not in (str, int):
                    self.add_root(key, f"a key of {slot.name}")
        elif kind is types.FunctionType:
            self.add_function(slot, value)
        elif kind is types.CellType:
            slot.kind, slot.expected = Kind.OBJECT, kind
            self.add(slot, places.CELL_CONTENTS, slot.name)
        elif kind is weakref.ref:
            self.add(slot, places.REFERENT, None)
        elif kind is functools.partial:
            slot.kind, slot.expected = Kind.OBJECT, kind
            self.add(slot, places.FIXED_ATTRIBUTE, "func")
            self.add(slot, places.PARTIAL_ARGUMENTS, "args")
            self.add(slot, places.FIXED_ATTRIBUTE, "keywords")
        elif issubclass(kind, types.ModuleType):
            if code.is_users(vars(value), self.package):
                self.add_module(slot, value)
            else:
                slot.is_unreadable = value is numpy or not purity.is_pure(value)
        elif issubclass(kind, type):
            self.add_class(slot, value)
        elif purity.is_code(value):
            slot.is_unreadable = not purity.is_pure(value)
        elif issubclass(kind, GENERATORS):
            slot.is_unreadable = True
        else:
            self.add_instance(slot, value, kind)

    def add_module(self, slot: Slot, module: types.ModuleType) -> None:
        slot.is_users_code = True
        self.add(slot, places.SIZE, None)
        namespace = self.add_unclassified(slot, places.NAMESPACE, None)
        for name, value in list(vars(module).items()):
            if not name.startswith("__") or is_immutable(value):
                self.add_if_mentioned(namespace, places.ATTRIBUTE, name, not name.startswith("__"))

    def add_elements(self, slot: Slot, elements: Iterable[Any]) -> None:
        """Walk the mutable elements of a set or array, whose own guard sees only their identity."""
        for element in elements:
            if not is_immutable(element):
                self.add_root(element, f"an object in {slot.name}")

    def add_sequence(self, slot: Slot, value: Any, place: Place) -> None:
        is_long = len(value) > LONG_SEQUENCE and type(value) in (tuple, list)
        if is_long and all(issubclass(kind, VALUES) for kind in set(map(type, value))):
            slot.kind, slot.expected = Kind.ITEMS, (type(value), tuple(value))
            return
        slot.kind, slot.expected = Kind.SEQUENCE, (type(value), len(value))
        for index in range(len(value)):
            self.add(slot, place, index)

    def add_subclass_parts(self, slot: Slot, container: object) -> None:
        """Walk the methods and attributes of a subclass of a container, a number or an enum."""
        is_known = self.use_class(type(container))
        if not is_known and isinstance(container, enum.Enum):
            return
        if type(container).__dictoffset__ and type(getattr(container, "__dict__", 0)) is dict:
            if isinstance(container, (*VALUES, tuple)):  # its attributes may form a cycle
                if id(container) in self.first_slots:
                    return
                self.first_slots[id(container)] = slot
            self.add_namespace(slot, lambda *_: False, by_reflection=True)

    def add_function(self, slot: Slot, function: types.FunctionType) -> None:
        is_users = code.is_users(function.__globals__, self.package)
        if is_users or "<" in function.__qualname__:  # a reload may swap the code in place
            self.add_unclassified(slot, places.FIXED_ATTRIBUTE, "__code__").is_users_code = is_users
        # A lambda or local function may be recreated for each call.
        if "<" in function.__qualname__:
            slot.kind, slot.expected = Kind.OBJECT, types.FunctionType
            self.add_unclassified(slot, places.FIXED_ATTRIBUTE, "__globals__")
        for index, name in enumerate(function.__code__.co_freevars):
            self.add(slot, places.CELL, index, name=name)
        if vars(function):
            self.add_namespace(slot, lambda *_: False)
        elif is_users:
            self.add(slot, places.SIZE, None)
        if not is_users:
            slot.is_unreadable = not purity.is_pure(function)
            return
        for name in "__defaults__", "__kwdefaults__":
            if getattr(function, name):
                self.add(slot, places.SLOT, name)
        for name in "__name__", "__doc__":
            self.add_if_mentioned(slot, places.FIXED_ATTRIBUTE, name, by_reflection=False)
        mentions = code.mentions(function.__code__)
        self.names |= mentions.names
        self.is_reflective |= mentions.is_reflective
        self.is_constructive |= mentions.is_constructive
        self.add_globals(function.__globals__, mentions.globals)
        if "globals" in mentions.globals:
            named = [name for name in function.__globals__ if name in mentions.names]
            named += [name for name in self.hints if isinstance(name, str)]
            self.add_globals(function.__globals__, named)
        for name in (code.absolute(name, function.__globals__) for name in mentions.imports):
            if name in sys.modules and self.is_users(name):
                self.add_root(sys.modules[name], name)

    def add_globals(self, namespace: dict[str, Any], names: Collection[str]) -> None:
        key = ~id(namespace)  # a separate key from that of the same dict met as an ordinary value
        if key not in self.first_slots:
            self.first_slots[key] = self.add_unclassified(None, places.ROOT, namespace, "globals")
        owner = self.first_slots[key]
        for name in names:
            if (key, name) not in self.first_slots:
                self.first_slots[key, name] = self.add(owner, places.GLOBAL, name)

    def add_class(self, slot: Slot, cls: type) -> None:
        for base in *cls.__mro__, type(cls):
            self.use_class(base)
        if not self.is_users_class(cls):
            slot.is_unreadable = not purity.is_pure(cls)
        else:
            slot.is_users_code = True
            self.add(slot, places.SIZE, None)
            self.add_unclassified(slot, places.FIXED_ATTRIBUTE, "__mro__")
            self.add_if_mentioned(slot, places.FIXED_ATTRIBUTE, "__name__", by_reflection=False)
            # Consider inherited names too, since the class may override them later.
            for name in dict.fromkeys(name for base in cls.__mro__ for name in vars(base)):
                if not name.startswith("__"):
                    self.add_if_mentioned(slot, places.CLASS_ATTRIBUTE, name)
                elif name in _DESCRIPTIONS or name not in vars(cls):
                    continue
                elif not _is_special_method(vars(cls)[name]):
                    self.add_if_mentioned(slot, places.CLASS_ATTRIBUTE, name, by_reflection=False)
                elif name in _CONSTRUCTORS:
                    self.add_if_constructed(slot, name)
                else:  # Python calls a special method without any code naming it
                    self.add(slot, places.CLASS_ATTRIBUTE, name)

    def use_class(self, cls: type) -> bool:
        """Add a class's code to the walk if it is the user's or catenary's; return whether so."""
        if not isinstance(cls.__module__, str):  # as for Cython's metaclass
            return False
        if role_of(cls) is Role.COMPILER:  # do not walk the cache of an inner compiled step
            return False
        if code.package_of(cls.__module__) == "catenary":
            self.names |= code.library_names(defining_module(cls))
            return True
        if self.is_users_class(cls):
            self.add_root(cls, cls.__name__)
            return True
        return False

    def add_instance(self, slot: Slot, value: Any, kind: Any) -> None:
        # If all the code that reads an object is known, guard its type and parts, not its identity.
        known = [
            self.use_class(base) or base.__module__ in _INTERFACES for base in kind.__mro__[:-1]
        ]
        is_known = (bool(known) and all(known)) or kind in PLAIN_OBJECTS
        if is_known:
            slot.kind, slot.expected = Kind.OBJECT, kind
        elif not foreign.is_stateless(value) and not issubclass(kind, StateOwner):
            slot.is_foreign = True
        is_owner, is_wrapper = issubclass(kind, StateOwner), issubclass(kind, _CONTAINER_CLASSES)
        slot.is_owned |= is_owner
        if issubclass(kind, Variable):
            self.add(slot, places.VARIABLE_ARRAY, "array").is_data = True
            self.add(slot, places.VARIABLE_GRAD, "_grad")
            self.add(slot, places.LOSS_SCALE, "_loss_scale")
            self.add(slot, places.VARIABLE_NAME, "name")
            self.add(slot, places.REQUIRES_GRAD, None)
            self.add(slot, places.CREATOR, "creator_node")
        else:
            for name in object_graph.slot_descriptors(kind):
                self.add_if_mentioned(slot, places.SLOT, name, is_known)

        def is_state(name: str, item: Any) -> bool:
            is_live = getattr(kind, "_dynamic_scalars", False) and is_number(item)
            holds_arrays = issubclass(type(item), StateOwner | numpy.ndarray) or gpu.is_gpu_array(
                item
            )
            return is_wrapper or (is_owner and (is_live or holds_arrays))

        if type(getattr(value, "__dict__", None)) is dict:
            self.add_namespace(slot, is_state, is_known)
        if slot.is_foreign:
            self.add_roots_within(value, slot.name)

    def add_namespace(
        self, owner: Slot, is_state: Callable[[str, Any], bool], by_reflection: bool = False
    ) -> None:
        slot = self.add_unclassified(owner, places.NAMESPACE, None)
        namespace = self.values[slot.number]
        if isinstance(self.values[owner.number], Function | FunctionNode):
            slot.kind, slot.expected = Kind.OBJECT, dict
            namespace = {k: v for k, v in namespace.items() if k not in GRAPH_ATTRIBUTES}
            namespace.setdefault("_local_hooks", None)  # so a guard sees the first hook added
        else:
            slot.kind, slot.expected = Kind.MAPPING, (dict, tuple(namespace))
        for name, item in namespace.items():
            if is_state(name, item):
                self.add(slot, places.ATTRIBUTE, name)
            else:
                self.add_if_mentioned(slot, places.ATTRIBUTE, name, by_reflection)


def _is_plain_function(value: object) -> bool:
    """Whether `value` is a built-in or extension function that is not bound to an object."""
    owner = getattr(value, "__self__", 0)
    is_unbound = owner is None or isinstance(owner, types.ModuleType)
    return type(value) is types.BuiltinFunctionType and is_unbound


def _is_special_method(value: object) -> bool:
    """Whether the value of a class's dunder attribute is code that Python may call implicitly."""
    return callable(value) or isinstance(value, property | classmethod | functools.partialmethod)
