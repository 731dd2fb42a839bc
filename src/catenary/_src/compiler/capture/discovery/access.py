"""Static analysis of how a step's code uses a long container.

Walking a data set would cost far more than a step that reads one item of it. Discovery can leave
a container *closed*, with no slots for its items, if code only takes its length, looks up items or
adds items. Such code works as well on a `ContainerProxy`, which reports what each call reads.
"""

import collections
import functools
import inspect
from collections.abc import Collection, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from catenary._src.autograd.function import Function
from catenary._src.autograd.function_node import FunctionNode
from catenary._src.base.provenance import defining_module
from catenary._src.base.tracing_hooks.tracing import StateOwner
from catenary._src.compiler.capture.discovery import code, places
from catenary._src.compiler.capture.discovery.slots import ContainerUse, Kind, Layout, Slot
from catenary._src.compiler.capture.observation import references

#: The instruction that loads the value of each place that has a name.
_LOADS = {
    places.GLOBAL: "LOAD_GLOBAL",
    places.CELL_CONTENTS: "LOAD_DEREF",
    **dict.fromkeys(places.ATTRIBUTES, "LOAD_ATTR"),
}
_ITEMS = (places.ITEM, places.TUPLE_ITEM, places.DICT_ITEM)
#: Code that names one of these can reach variables without loading them.
_INTROSPECTIVE = frozenset({"eval", "exec", "globals", "locals", "vars"})
#: These methods only read, and a dataclass has them whether or not anything calls them.
_READ_ONLY_METHODS = ("__eq__", "__repr__")


class _Passed(NamedTuple):
    """A use as an argument of the function that is spelled `name`, loaded by `load`."""

    load: str
    name: str
    position: int
    subscripts: int


class Analysis:
    """Finds the `ContainerUse` to containers in a layout.

    Args:
        layout: The slots found so far.
        values: The value in each slot.
        is_reflective: Whether some code may read attributes by computed names.
    """

    def __init__(self, layout: Layout, values: Sequence[Any], is_reflective: bool) -> None:
        self._values, self._is_reflective = values, is_reflective
        functions = {x.__code__ for x in values if type(x) is FunctionType}
        self._code = [x for x in functions if x.co_name not in _READ_ONLY_METHODS]
        self._aliases: dict[int, list[Slot]] = collections.defaultdict(list)
        self._named: dict[tuple[str, str], list[Slot]] = collections.defaultdict(list)
        for slot in layout:
            if slot.place in _LOADS:
                self._named[_LOADS[slot.place], slot.key].append(slot)
            if slot.kind is Kind.ALIAS:
                self._aliases[slot.expected].append(slot)

    def access(self, slot: Slot, outer: tuple[Slot, ...] = ()) -> ContainerUse:
        """Return what the code may do to the value in `slot`, or to one that is nested in it.

        Args:
            slot: A slot that is not an alias.
            outer: The containers that lead from that value out to `slot`, one for each subscript.
        """
        found = ContainerUse.NONE if references.KNOWS_THIS_PYTHON else ContainerUse.ANY
        for each in slot, *self._aliases.get(slot.number, ()):
            parent = each.parent
            if parent is None or parent in outer:
                found |= ContainerUse.ANY
            elif each.place in _LOADS:
                found |= self._by_name(each, parent, len(outer))
            elif name := _parameter_name(each, parent, self._values):
                found |= self._by_parameter(self._values[0][0].__code__, name, len(outer), set())
            else:
                found |= (
                    self.access(parent, (*outer, parent))
                    if each.place in _ITEMS
                    else ContainerUse.ANY
                )
        return found

    def _by_name(self, slot: Slot, parent: Slot, subscripts: int) -> ContainerUse:
        found, holder = ContainerUse.NONE, slot.holder or parent
        if slot.place in places.ATTRIBUTES:
            if self._is_reflective or holder.is_foreign or slot.key.startswith("__"):
                return ContainerUse.ANY
            found = _access_by_catenary(type(self._values[holder.number]), slot.key)
        elif slot.place is places.CELL_CONTENTS and parent.place is not places.CELL:
            return ContainerUse.ANY
        for function in self._code:
            found |= self._total(
                _uses_in(function, _LOADS[slot.place], slot.key, subscripts), set()
            )
        return found

    def _by_parameter(
        self, function: CodeType, name: str, subscripts: int, seen: set[_Passed]
    ) -> ContainerUse:
        load = "LOAD_DEREF" if name in function.co_cellvars else "LOAD_FAST"
        return self._total(_uses_in(function, load, name, subscripts), seen)

    def _total(self, uses: Collection[ContainerUse | _Passed], seen: set[_Passed]) -> ContainerUse:
        """Combine uses, following arguments into Python functions, except those in `seen`."""
        found = ContainerUse.NONE
        for use in uses:
            if isinstance(use, ContainerUse):
                found |= use
            elif use not in seen:
                seen.add(use)
                callees = self._named.get(use[:2], ())
                found |= ContainerUse.NONE if callees else ContainerUse.ANY
                for slot in callees:
                    found |= self._by_call(slot, use, seen)
        return found

    def _by_call(self, callee: Slot, use: _Passed, seen: set[_Passed]) -> ContainerUse:
        function = self._values[callee.number]
        if type(function) is not FunctionType:
            return ContainerUse.ANY
        position = use.position + (callee.place is places.CLASS_ATTRIBUTE)  # `self` comes first
        parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
        if position >= len(parameters):
            return ContainerUse.ANY
        return self._by_parameter(function.__code__, parameters[position], use.subscripts, seen)


def _access_by_catenary(kind: type, attribute: str) -> ContainerUse:
    """Return the access of the library's own code to an attribute of an instance of `kind`.

    Links, optimizers and nodes iterate over their containers. Other classes, such as data sets and
    iterators, only measure and index a sequence, and so work on a proxy.
    """
    modules = [defining_module(base) for base in kind.__mro__ if code.is_catenarys(base)]
    if not any(attribute in code.library_names(module) for module in modules):
        return ContainerUse.LOOKUP if modules else ContainerUse.NONE
    owns_state = issubclass(kind, StateOwner | Function | FunctionNode)
    return ContainerUse.ANY if owns_state else ContainerUse.LENGTH | ContainerUse.LOOKUP


def _parameter_name(slot: Slot, parent: Slot, values: Sequence[Any]) -> str | None:
    """Return the name of the step's parameter that receives a slot's value, or None."""
    function, args, kwargs = values[0]
    is_python = inspect.isfunction(getattr(function, "__func__", function))
    if parent.place is not places.ARGUMENT or not is_python:
        return None
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError:  # the call itself will report the bad arguments
        return None
    names = [name for name, x in bound.arguments.items() if x is values[slot.number]]
    return names[0] if len(names) == 1 else None


@functools.lru_cache(maxsize=4096)
def _uses_in(
    function: CodeType, load: str, name: str, subscripts: int
) -> frozenset[ContainerUse | _Passed]:
    """Return one function's uses of the container `name[...]`, with that many `subscripts`."""
    found: set[ContainerUse | _Passed] = set()
    for part in code.with_nested(function):
        if _may_reach_without_a_load(part, load, name):
            found.add(ContainerUse.ANY)
        found.update(_uses(references.instructions(part), load, name, subscripts, ()))
    return frozenset(found)


def _may_reach_without_a_load(part: CodeType, load: str, name: str) -> bool:
    if load != "LOAD_ATTR":
        return not _INTROSPECTIVE.isdisjoint(part.co_names)
    has_pattern = any(step.name == "MATCH_CLASS" for step in references.instructions(part))
    return has_pattern or ("getattr" in part.co_names and name in code.names_in_strings(part))


def _uses(
    steps: Sequence[references.Bytecode],
    load: str,
    name: str,
    subscripts: int,
    followed: Collection[str],
) -> Iterator[ContainerUse | _Passed]:
    """Yield the use after each load of `name`, and of the locals that are assigned from it."""
    for index in (i for i, step in enumerate(steps) if step[:2] == (load, name)):
        left = subscripts
        end, depth = references.consumer(steps, index)
        while left and (steps[end].name, depth) == ("BINARY_SUBSCR", 1):
            left, index = left - 1, end
            end, depth = references.consumer(steps, index)
        match steps[end].name, steps[end].argument, depth:
            case "STORE_FAST", local, 0 if local not in followed:
                yield from _uses(steps, "LOAD_FAST", local, left, (*followed, local))
            case "CALL", count, _ if depth < count and steps[end - 1].name != "KW_NAMES":
                yield _argument_use(steps, index, count - 1 - depth, left)
            case jump, _, 0 if jump.startswith(("POP_JUMP", "TO_BOOL", "UNARY_NOT")):
                yield ContainerUse.NONE if left else ContainerUse.LENGTH
            case ("STORE_SUBSCR", _, 1) | ("LOAD_ATTR", "append" | "extend", 0) if left:
                yield ContainerUse.NONE
            case _ if left:
                yield ContainerUse.ANY
            case ("BINARY_SUBSCR", _, 1) | ("BINARY_SLICE", _, 2) | ("CONTAINS_OP", _, 0):
                yield ContainerUse.LOOKUP
            case "LOAD_ATTR", "get", 0:
                yield ContainerUse.LOOKUP
            case "LOAD_ATTR", "append" | "extend", 0:
                yield ContainerUse.APPEND
            case "STORE_SUBSCR", _, 1:
                yield ContainerUse.STORE
            case _:
                yield ContainerUse.ANY


def _argument_use(
    steps: Sequence[references.Bytecode], index: int, position: int, subscripts: int
) -> ContainerUse | _Passed:
    """Describe the use of the value of instruction `index` as a call's argument at `position`."""
    start = references.callee(steps, index, position + 1)
    load, name = steps[start][:2]
    if (load, name) == ("LOAD_GLOBAL", "len"):
        return ContainerUse.NONE if subscripts else ContainerUse.LENGTH
    # A method of an unknown object may only share its name with a method in the layout.
    is_known = load != "LOAD_ATTR" or steps[start - 1].argument == "self"
    return _Passed(load, name, position, subscripts) if is_known else ContainerUse.ANY
