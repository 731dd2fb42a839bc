"""The names that the links of a `Sequential` have in a file.

npz and HDF5 files use Chainer's numbers, which depend on how many functions come before the first
link. So a file also records which number is which layer, and a load goes by that. safetensors files
use each link's position among the layers, which gives the order by itself.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy

from catenary._serialization.base import (
    BY_POSITION,
    LAYERS_KEY,
    AbstractSerializer,
    Deserializer,
    Serializer,
)
from catenary._serialization.entries import key_error, optional

if TYPE_CHECKING:
    from catenary.links._link import Link


def sequential_names(
    links: Mapping[int, Link], serializer: Any, is_stored: Callable[[Link], bool]
) -> list[tuple[str, Link]]:
    """Each link with its name in the serializer's file. A save also records those names.

    Args:
        links: The links by their positions among the layers, in order.
        serializer: The one for the `Sequential`. A user's needs no base class.
        is_stored: Whether a link is sure to have entries in this kind of file.
    """
    form = getattr(serializer, "_numbering", AbstractSerializer._numbering)
    first = next(iter(links), 0)
    numbers = {p: _chainer_number(i, len(links), first) for i, p in enumerate(links)}
    stored = [position for position, link in links.items() if is_stored(link)]
    record = numpy.array([(p, numbers[p]) for p in stored], numpy.int32).reshape(-1, 2)
    names = {p: form.format(number=numbers[p], position=p) for p in links}
    in_file = None
    if isinstance(serializer, Deserializer):
        in_file = _parsed(serializer._layers(), serializer)
        if in_file is None and (present := _numbers_in(serializer, list(links))):
            if form == BY_POSITION:
                in_file = {position: position for position in sorted(present)}
            else:
                in_file = _without_record(numbers, stored, present, serializer)
    elif stored and form != BY_POSITION:
        # A user's loader looks like a saver here, and returns the file's record.
        in_file = _parsed(optional(serializer, LAYERS_KEY, record.copy()), serializer)
        if in_file == {p: numbers[p] for p in stored}:
            in_file = None
    if in_file is not None:
        names = _matched(list(links), stored, in_file, serializer)
    return [(names[position], link) for position, link in links.items()]


def list_names(
    links: list[Link], serializer: Any, is_stored: Callable[[Link], bool]
) -> list[tuple[str, Link]]:
    """The same for a `ChainList`. Its record lets it and a `Sequential` load each other's files."""
    names = {position: str(position) for position in range(len(links))}
    stored = [position for position, link in enumerate(links) if is_stored(link)]
    if isinstance(serializer, Deserializer):
        in_file = _parsed(serializer._layers(), serializer)
        if in_file and any(position != number for position, number in in_file.items()):
            names = _matched(list(names), stored, in_file, serializer)
    elif isinstance(serializer, Serializer) and serializer._numbering != BY_POSITION:
        is_ambiguous = len(links) > 2  # for fewer links, Chainer's numbers are in order too
        if stored and is_ambiguous:
            serializer(LAYERS_KEY, numpy.array([(p, p) for p in stored], numpy.int32))
    return [(names[position], link) for position, link in enumerate(links)]


def _chainer_number(index: int, count: int, first: int) -> int:
    """The number of link `index` of `count`, if the first link is layer `first`.

    Chainer inserts every link into its list at one place, `first + 1`. So the links up to that
    place are in order, and the others are reversed.
    """
    return index if index <= first else first + count - index


def _parsed(record: Any, serializer: Any) -> dict[int, int] | None:
    """The number in the file of the link at each position, or None if there is no record."""
    if record is None:
        return None
    rows = numpy.asarray(record)
    if rows.ndim == 2 and rows.shape[1] == 2 and rows.dtype.kind in "iuf":
        is_whole = numpy.isfinite(rows).all() and (rows == rows.round()).all() and (rows >= 0).all()
        if is_whole and all(len(set(column)) == len(rows) for column in rows.T.tolist()):
            return {int(position): int(number) for position, number in sorted(rows.tolist())}
    problem = "is damaged: it must list distinct positions and numbers of links"
    raise key_error(serializer, LAYERS_KEY, problem)


def _numbers_in(serializer: Deserializer, positions: list[int]) -> list[int]:
    """The numbers that have entries in the file, in the file's order."""
    names = serializer._subfolders([str(position) for position in positions])
    return [int(name) for name in names if name.isdecimal() and len(name) < 10]


def _without_record(
    numbers: dict[int, int], stored: list[int], present: list[int], serializer: Deserializer
) -> dict[int, int]:
    """Reconstruct the record of a file that Chainer or catenary 0.1 wrote.

    catenary writes its keys in layer order and Chainer by number, so keys that are out of order
    give the answer. Otherwise the saved `Sequential` is taken to begin as this one does.
    """
    positions, count = list(numbers), max(present) + 1
    first = next((i - 1 for i, number in enumerate(present) if number != i), count)
    is_informative = first < count or serializer._lists_in_layer_order()
    in_order = [_chainer_number(i, count, first) for i in range(len(present))]
    if not (is_informative and count == len(present) and present == in_order and first >= 0):
        if {numbers[p] for p in stored} <= set(present) <= set(numbers.values()):
            return {p: number for p, number in numbers.items() if number in present}
        first = positions[0] if positions else 0
    elif count == len(stored):
        return dict(zip(stored, present, strict=True))
    in_file = {p: _chainer_number(i, count, first) for i, p in enumerate(positions[:count])}
    return {position: number for position, number in in_file.items() if number in present}


def _matched(
    positions: list[int], stored: list[int], in_file: dict[int, int], serializer: Any
) -> dict[int, str]:
    """The name of the link at each position: in order if both sides have as many, else by place."""
    saved = list(in_file)
    if len(saved) == len(stored):
        in_file = dict(zip(stored, in_file.values(), strict=True))
    elif not set(saved) <= set(stored):
        kept = [position for position in saved if position <= max(positions, default=-1)]
        # Where links are left out in the middle, the later ones may have moved up or not.
        is_certain = set(kept) <= set(positions) or not getattr(serializer, "strict", True)
        if not (set(stored) <= set(saved) and is_certain):
            raise key_error(
                serializer,
                LAYERS_KEY,
                f"does not fit: the saved Sequential has links at the positions {saved[:20]}, and "
                f"this one at {stored[:20]}, so it is not clear which is which. Load the file "
                "into a Sequential like the saved one, and take the links from there",
            )
    taken = set(in_file.values())
    if isinstance(serializer, Deserializer):
        taken.update(_numbers_in(serializer, positions))
    beyond = max(taken, default=0) + 1  # a link that the file lacks must not get another's name
    return {p: str(in_file.get(p, p + beyond if p in taken else p)) for p in positions}
