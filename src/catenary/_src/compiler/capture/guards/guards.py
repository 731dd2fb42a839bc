"""Generating the function that tests a whole layout, and describing how two layouts differ."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from catenary._src.compiler.capture.discovery import places
from catenary._src.compiler.capture.discovery.proxy import real_container
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.guards.readings import Reading
from catenary._src.compiler.trace.tape import define, exact

Guard = Callable[[tuple[Any, ...]], tuple[Any, ...] | None]

#: For each kind, the condition under which a slot's value `v` fails. `e` is `Slot.expected`, and
#: `a`, `b` and `c` are the items of `e`.
_FAILS = {
    Kind.VALUE: "{v} is not {e} and exact({v}) != exact({e})",
    Kind.NUMBER: "type({v}) is not {e}",
    Kind.ARRAY: "type({v}) is not {a} or {v}.shape != {b} or {v}.dtype != {c}",
    Kind.BYTES: "exact({v}) != {e}",
    Kind.ITEMS: "type({v}) is not {a} or not has_items({v}, {b})",
    Kind.IDENTITY: "{v} is not {e}",
    Kind.ALIAS: "{v} is not v{number}",
    Kind.OBJECT: "type({v}) is not {e}",
    Kind.SEQUENCE: "type({v}) is not {a} or len({v}) != {b}",
    Kind.MAPPING: "type({v}) is not {a} or not has_items({v}, {b})",
    Kind.CLOSED: "type({v}) is not {e}",
    Kind.STATE: "{v} != {e}",
    Kind.GRAPH: "{v} is None",
}


def compile_guard(layout: Layout, readings: Sequence[Reading] = ()) -> Guard:
    """Generate a guard, which maps a call to its slot values, or to None if any test fails."""
    constants: dict[str, Any] = {**places.HELPERS, "exact": exact, "has_items": _has_items}
    constants["real_container"] = real_container
    lines, aliases = ["def run(v0):"], []
    for slot in layout[1:]:
        n = slot.number
        constants[f"k{n}"], constants[f"e{n}"] = slot.key, slot.expected
        if slot.kind in (Kind.ARRAY, Kind.ITEMS, Kind.SEQUENCE, Kind.MAPPING):
            constants.update(zip((f"a{n}", f"b{n}", f"c{n}"), slot.expected, strict=False))
        owners = slot.operands or ([slot.parent.number] if slot.parent else [])
        source = _source(slot).format(owner=", ".join(f"v{x}" for x in owners), key=f"k{n}")
        if (layout[slot.expected] if slot.kind is Kind.ALIAS else slot).is_long:
            source = f"real_container({source})"  # another call may have put a proxy there
        lines.append(f" v{n} = {source}")
        names = {letter: f"{letter}{n}" for letter in "veabc"}
        number = slot.expected if slot.kind is Kind.ALIAS else None
        test = f" if {_failure(slot).format(**names, number=number)}: return None"
        if slot.kind is Kind.ALIAS:
            aliases.append(test)
        elif slot.parent is not None or slot.kind is not Kind.IDENTITY:
            lines.append(test)
    # Objects that were distinct must stay distinct, since the trace assumed no aliasing.
    distinct = [f"v{slot.number}," for slot in layout if slot.is_distinct]
    lines += [
        *aliases,
        f" if len({{*map(id, ({''.join(distinct)}))}}) != {len(distinct)}: return None",
    ]
    lines += [_test(reading, f"r{i}", constants) for i, reading in enumerate(readings)]
    lines.append(f" return ({''.join(f'v{slot.number},' for slot in layout)})")
    return define(lines, constants)


def _test(reading: Reading, name: str, constants: dict[str, Any]) -> str:
    """Return the source line that tests a reading, and add the names it uses to `constants`."""
    constants[name] = reading
    if reading.shortcut is None:
        return f" if not {name}.holds(): return None"
    constants[f"{name}d"], constants[f"{name}k"], constants[f"{name}e"] = reading.shortcut
    return f" if {name}d.get({name}k) is not {name}e and not {name}.holds(): return None"


def _source(slot: Slot) -> str:
    """Return the template that reads a slot, with plain indexing if the key is known to exist."""
    owner = slot.parent
    is_checked = owner is not None and owner.kind is Kind.MAPPING and owner.expected[0] is dict
    is_entry = slot.place in (places.ATTRIBUTE, places.DICT_ITEM)
    return (places.ITEM if is_checked and is_entry else slot.place).source


def _failure(slot: Slot) -> str:
    """Return a slot's failure condition from `_FAILS`, or a faster equivalent."""
    if slot.kind is Kind.VALUE and (slot.expected is None or type(slot.expected) is bool):
        return f"{{v}} is not {slot.expected}"
    if slot.kind in (Kind.MAPPING, Kind.ITEMS):
        if not slot.expected[1]:
            return "type({v}) is not {a} or len({v})"
        if all(type(item) is str for item in slot.expected[1]):  # `==` is exact for strings
            return "type({v}) is not {a} or (*{v},) != {b}"
    return _FAILS[slot.kind]


def _has_items(container: Any, items: tuple[Any, ...]) -> bool:
    return len(container) == len(items) and (
        all(map(operator.is_, container, items)) or exact(tuple(container)) == exact(items)
    )


def differences(old: Layout, new: Layout) -> list[tuple[Slot | None, Slot]]:
    """List (old slot or None, new slot) for each slot of `new` whose requirement has changed."""
    before = {slot.path: slot for slot in old}
    pairs = [(before.get(slot.path), slot) for slot in new]
    return [(a, b) for a, b in pairs if a is None or _expectation(a, old) != _expectation(b, new)]


def _expectation(slot: Slot, layout: Layout) -> object:
    if slot.kind is Kind.ALIAS:
        return slot.kind, layout[slot.expected].path
    if slot.kind is Kind.IDENTITY:
        return slot.kind, id(slot.expected)
    return slot.kind, exact(slot.expected) if slot.kind is Kind.VALUE else slot.expected


def describe_change(old: Slot, new: Slot) -> str:
    before, after = _describe(old), _describe(new)
    if old.kind is Kind.VALUE and new.kind is Kind.NUMBER:
        return f"{new.name} changed from {before}, and is an input from now on"
    return f"{new.name} changed" + (f" from {before} to {after}" if before != after else "")


def _describe(slot: Slot) -> str:
    match slot.kind:
        case Kind.VALUE:
            return "nothing" if slot.expected is places.MISSING else repr(slot.expected)
        case Kind.ARRAY:
            return f"an array of shape {slot.expected[1]} and dtype {slot.expected[2]}"
        case Kind.SEQUENCE:
            return f"a {slot.expected[0].__name__} of {slot.expected[1]}"
        case Kind.MAPPING:
            return f"having {list(slot.expected[1])}"
        case Kind.NUMBER | Kind.OBJECT | Kind.CLOSED:
            return f"a {slot.expected.__name__}"
        case Kind.GRAPH:
            return "a function"
        case Kind.ALIAS:
            return "an object that is also kept elsewhere"
    return "an object"
