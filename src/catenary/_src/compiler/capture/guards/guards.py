"""Generating the function that tests a whole layout, and describing how two layouts differ."""

import collections
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from catenary._src.compiler.capture.discovery import places
from catenary._src.compiler.capture.discovery.proxy import real_container
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.guards.value_guards import ValueGuard
from catenary._src.compiler.trace.tape import define, exact

Guard = Callable[[tuple[Any, ...]], tuple[Any, ...] | None]

#: For each kind, the condition under which a slot's value `v` fails. `e` is `Slot.expected`, and
#: `a`, `b` and `c` are the items of `e`. `first` is the value that an alias must be.
_FAILS = {
    Kind.VALUE: "{v} is not {e} and exact({v}) != exact({e})",
    Kind.NUMBER: "type({v}) is not {e}",
    Kind.ARRAY: "type({v}) is not {a} or {v}.shape != {b} or {v}.dtype != {c}",
    Kind.BYTES: "exact({v}) != {e}",
    Kind.ITEMS: "type({v}) is not {a} or not has_items({v}, {b})",
    Kind.IDENTITY: "{v} is not {e}",
    Kind.ALIAS: "{v} is not {first}",
    Kind.OBJECT: "type({v}) is not {e}",
    Kind.SEQUENCE: "type({v}) is not {a} or len({v}) != {b}",
    Kind.MAPPING: "type({v}) is not {a} or not has_items({v}, {b})",
    Kind.CLOSED: "type({v}) is not {e}",
    Kind.STATE: "{v} != {e}",
    Kind.GRAPH: "{v} is None",
}


#: A larger layout is tested by loops over tables. Python needs kilobytes to compile each line.
MAX_UNROLLED = 2000


def compile_guard(layout: Layout, value_guards: Sequence[ValueGuard] = ()) -> Guard:
    """Generate a guard, which maps a call to its slot values, or to None if any test fails."""
    constants: dict[str, Any] = {**places.HELPERS, "exact": exact, "has_items": _has_items}
    constants["real_container"] = real_container
    generate = _unrolled if len(layout) <= MAX_UNROLLED else _looped
    lines = ["def run(v0):", *generate(layout, constants)]
    # Objects that were distinct must stay distinct, since the trace assumed no aliasing.
    if len(distinct := [slot.number for slot in layout if slot.is_distinct]) > 1:
        constants["distinct"] = operator.itemgetter(*distinct)
        lines.append(f" if len({{*map(id, distinct(values))}}) != {len(distinct)}: return None")
    if pairs := [(x.number, x.same_as) for x in layout if x.same_as not in (None, x.number)]:
        constants["pairs"] = pairs
        lines += [" for i, j in pairs:", "  if values[i] is not values[j]: return None"]
    lines += [_test(guard, f"r{i}", constants) for i, guard in enumerate(value_guards)]
    return define([*lines, " return values"], constants)


def _unrolled(layout: Layout, constants: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that test one slot after another, and set `values`."""
    for slot in sorted(layout[1:], key=lambda slot: slot.kind is Kind.ALIAS):
        n = slot.number
        names = {letter: f"{letter}{n}" for letter in "vkeabc"}
        constants.update(zip((names[letter] for letter in "keabc"), _row(slot), strict=True))
        owner = ", ".join(f"v{x}" for x in _owners(slot))
        first = f"v{slot.expected}" if slot.kind is Kind.ALIAS else ""
        yield f" v{n} = {_source(slot, layout).format(owner=owner, key=names['k'])}"
        yield f" if {_failure(slot).format(**names, first=first)}: return None"
    yield f" values = ({''.join(f'v{slot.number},' for slot in layout)})"


def _looped(layout: Layout, constants: dict[str, Any]) -> Iterator[str]:
    """Yield a loop for each set of slots with the same depth and the same test; set `values`."""
    depths, tables = [0], collections.defaultdict(list)
    for slot in layout[1:]:
        owners = _owners(slot)
        depths.append(1 + max(depths[x] for x in owners))
        owner = "*map(found.__getitem__, p)" if slot.operands else "found[p]"
        group = slot.kind is Kind.ALIAS, depths[-1], _source(slot, layout), owner, _failure(slot)
        tables[group].append((slot.number, owners if slot.operands else owners[0], *_row(slot)))
    yield f" found = [v0] * {len(layout)}"
    for i, (*_, source, owner, failure) in enumerate(groups := sorted(tables)):
        constants[f"table{i}"] = tables[groups[i]]
        yield f" for n, p, k, e, a, b, c in table{i}:"
        yield f"  v = found[n] = {source.format(owner=owner, key='k')}"
        yield f"  if {failure.format(**{x: x for x in 'veabc'}, first='found[e]')}: return None"
    yield " values = tuple(found)"


def _owners(slot: Slot) -> tuple[int, ...]:
    """Return the numbers of the slots from whose values a slot's value is read."""
    return slot.operands or (slot.parent.number if slot.parent else 0,)


def _row(slot: Slot) -> tuple[Any, ...]:
    """Return a slot's key, and what `_FAILS` calls `e`, `a`, `b` and `c`."""
    has_items = slot.kind in (Kind.ARRAY, Kind.ITEMS, Kind.SEQUENCE, Kind.MAPPING)
    return (slot.key, slot.expected, *(slot.expected if has_items else ()), None, None, None)[:5]


def _test(guard: ValueGuard, name: str, constants: dict[str, Any]) -> str:
    """Return the source line that tests a value, and add the names it uses to `constants`."""
    constants[name] = guard
    if guard.shortcut is None:
        return f" if not {name}.holds(): return None"
    constants[f"{name}d"], constants[f"{name}k"], constants[f"{name}e"] = guard.shortcut
    return f" if {name}d.get({name}k) is not {name}e and not {name}.holds(): return None"


def _source(slot: Slot, layout: Layout) -> str:
    """Return the template that reads a slot, with plain indexing if the key is known to exist."""
    owner = slot.parent
    is_checked = owner is not None and owner.kind is Kind.MAPPING and owner.expected[0] is dict
    is_entry = slot.place in (places.ATTRIBUTE, places.DICT_ITEM)
    source = (places.ITEM if is_checked and is_entry else slot.place).source
    may_be_proxy = (layout[slot.expected] if slot.kind is Kind.ALIAS else slot).is_long
    return f"real_container({source})" if may_be_proxy else source  # as in another thread's call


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
