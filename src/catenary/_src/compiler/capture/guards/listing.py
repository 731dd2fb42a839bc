"""Describing a variant's guards in sentences, for `CompiledStep.guards`."""

import reprlib
import types
from collections.abc import Iterator

import numpy

from catenary._src.compiler.capture.discovery import places
from catenary._src.compiler.capture.discovery.discovery import is_immutable
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.guards import numpy_settings
from catenary._src.compiler.capture.observation import purity
from catenary._src.compiler.capture.observation.patches import LibraryGuard
from catenary._src.compiler.capture.variant import Variant

#: Places that only lead to other slots, and are not listed since they tell a user nothing.
_STRUCTURAL = (places.ROOT, places.NAMESPACE, places.SIZE, places.CELL, places.CREATOR)
#: The functions of the guards whose values would tell a user nothing.
_SUMMARIES = (
    LibraryGuard.holds,
    numpy_settings.traps_errors,
    numpy_settings.scalar_format,
    numpy_settings.array_format,
)
#: Places of a Variable that are listed only when their value differs from this default.
_USUAL = {places.LOSS_SCALE: None, places.REQUIRES_GRAD: True}


def describe_guards(variant: Variant) -> tuple[str, ...]:
    """Return one sentence for each value checked before a native call, in alphabetical order."""
    return tuple(sorted(set(_lines(variant))))


def _lines(variant: Variant) -> Iterator[str]:
    for slot in variant.layout[1:]:
        if _is_listed(slot):
            yield f"{slot.name} {_requirement(slot, variant.layout)}"
    for guard in variant.value_guards:
        if guard.function in _SUMMARIES:
            yield f"{guard.name} is unchanged"
        elif isinstance(guard.value, numpy.ndarray | list):
            yield f"{guard.name} has the same contents"
        else:
            yield f"{guard.name} {_is(guard.value)}"
    for line in variant.relied_on:
        yield f"a value that {line} branches on or converts is unchanged"


def _is_listed(slot: Slot) -> bool:
    if slot.place in _STRUCTURAL or slot.place is places.VARIABLE_NAME:
        return False
    if slot.place in _USUAL:
        return slot.expected is not _USUAL[slot.place]
    if slot.place is places.QUERY:
        return True
    if slot.place is places.ARGUMENT or slot.expected is places.MISSING:
        return False  # skip the function, `args` and `kwargs`, and unshadowed builtins
    is_private = isinstance(slot.key, str) and slot.key.startswith("_")
    is_spelled_so = is_private and slot.name.endswith(slot.key)
    return not is_spelled_so or slot.kind in (Kind.ARRAY, Kind.NUMBER)


def _requirement(slot: Slot, layout: Layout) -> str:
    expected = slot.expected
    match slot.kind:
        case Kind.ARRAY:
            return f"is an array of shape {expected[1]} and dtype {expected[2]}, with any values"
        case Kind.NUMBER:
            return f"is any {expected.__name__}"
        case Kind.VALUE | Kind.IDENTITY:
            return _is(expected)
        case Kind.ALIAS:
            return f"is the same object as {layout[expected].name}"
        case Kind.OBJECT | Kind.CLOSED:
            return f"is of type {expected.__name__}"
        case Kind.SEQUENCE:
            return f"is a {expected[0].__name__} of length {expected[1]}"
        case Kind.MAPPING:
            return f"has the keys {reprlib.repr(list(expected[1]))}"
    return "is unchanged" if slot.kind is Kind.STATE else "has the same contents"


def _is(value: object) -> str:
    if value is places.MISSING:
        return "is absent"
    if isinstance(value, types.ModuleType | type):
        return f"is the same {'class' if isinstance(value, type) else 'module'}"
    if purity.is_code(value):
        return "is the same function"
    if isinstance(value, numpy.dtype):
        return f"is {value}"
    return f"is {reprlib.repr(value)}" if is_immutable(value) else "is the same object"
