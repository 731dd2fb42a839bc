"""Naming the links of a `Sequential` or a `ChainList` in a saved file.

A link's *position* is its index among all the layers, functions included. Its *number* is its name
in the file. npz and HDF5 files use Chainer's numbers, which depend on how many functions precede
the first link. These files therefore also store a *layer table* of `(position, number)` rows under
`LAYERS_KEY`, which loading follows. safetensors files name each link by its position, and need no
table.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy

from catenary._src.base.dtypes import is_arithmetic
from catenary._src.io.protocol.base import (
    BY_POSITION,
    LAYERS_KEY,
    Deserializer,
    Serializer,
    file_view,
    link_key_format,
)
from catenary._src.io.protocol.entries import optional

if TYPE_CHECKING:
    from catenary._src.nn.link import Link


def sequential_names(
    links: Mapping[int, Link], serializer: Any, is_stored: Callable[[Link], bool]
) -> list[tuple[str, Link]]:
    """Return each link of a `Sequential` with its name in the file. Saving also writes the table.

    Args:
        links: The links by position, in order.
        serializer: The serializer of the `Sequential`. A user's may have no base class.
        is_stored: Whether a link is certain to have entries in this kind of file.
    """
    key_format = link_key_format(serializer)
    first = next(iter(links), 0)
    numbers = {p: _chainer_number(i, len(links), first) for i, p in enumerate(links)}
    stored = [position for position, link in links.items() if is_stored(link)]
    table = numpy.array([(p, numbers[p]) for p in stored], numpy.int32).reshape(-1, 2)
    names = {p: key_format.format(number=numbers[p], position=p) for p in links}
    in_file = None
    if isinstance(serializer, Deserializer):
        in_file = _parse_table(file_view(serializer).layer_table(), serializer)
        if in_file is None and (present := _numbers_in(serializer, list(links))):
            if key_format == BY_POSITION:
                in_file = {position: position for position in sorted(present)}
            else:
                in_file = _infer_layer_table(numbers, stored, present, serializer)
    elif stored and key_format != BY_POSITION:
        # A user-defined loader cannot be told from a saver here. It returns the file's table.
        in_file = _parse_table(optional(serializer, LAYERS_KEY, table.copy()), serializer)
        if in_file == {p: numbers[p] for p in stored}:
            in_file = None
    if in_file is not None:
        names = _match_names(list(links), stored, in_file, serializer)
    return [(names[position], link) for position, link in links.items()]


def list_names(
    links: list[Link], serializer: Any, is_stored: Callable[[Link], bool]
) -> list[tuple[str, Link]]:
    """Return each link of a `ChainList` with its name in the file.

    The layer table lets a `ChainList` and a `Sequential` load each other's files.
    """
    names = {position: str(position) for position in range(len(links))}
    stored = [position for position, link in enumerate(links) if is_stored(link)]
    if isinstance(serializer, Deserializer):
        in_file = _parse_table(file_view(serializer).layer_table(), serializer)
        if in_file and any(position != number for position, number in in_file.items()):
            names = _match_names(list(names), stored, in_file, serializer)
    elif isinstance(serializer, Serializer) and link_key_format(serializer) != BY_POSITION:
        is_ambiguous = len(links) > 2  # for fewer links, Chainer's numbers are in order too
        if stored and is_ambiguous:
            serializer(LAYERS_KEY, numpy.array([(p, p) for p in stored], numpy.int32))
    return [(names[position], link) for position, link in enumerate(links)]


def _chainer_number(index: int, count: int, first: int) -> int:
    """Return Chainer's number for link `index` of `count`, if the first is at position `first`.

    Chainer inserts every link into its list at the same index, `first + 1`. So the links before
    that index are in order, and the others are reversed.
    """
    return index if index <= first else first + count - index


def _parse_table(table: Any, serializer: Any) -> dict[int, int] | None:
    """Validate a layer table and return it as `{position: number}`, or None if there is none."""
    if table is None:
        return None
    rows = numpy.asarray(table)
    if rows.ndim == 2 and rows.shape[1] == 2 and is_arithmetic(rows.dtype):
        is_whole = numpy.isfinite(rows).all() and (rows == rows.round()).all() and (rows >= 0).all()
        if is_whole and all(len(set(column)) == len(rows) for column in rows.T.tolist()):
            return {int(position): int(number) for position, number in sorted(rows.tolist())}
    problem = "is damaged: it must list distinct positions and numbers of links"
    raise file_view(serializer).error(LAYERS_KEY, problem)


def _numbers_in(serializer: Deserializer, positions: list[int]) -> list[int]:
    """Return the link numbers that have entries in the file, in the file's order."""
    names = file_view(serializer).subfolders([str(position) for position in positions])
    return [int(name) for name in names if name.isdecimal() and len(name) < 10]


def _infer_layer_table(
    numbers: dict[int, int], stored: list[int], present: list[int], serializer: Deserializer
) -> dict[int, int]:
    """Infer the layer table of a file from Chainer or catenary 0.1, which stored none.

    catenary writes its keys in layer order, and Chainer in numerical order. So keys that are out of
    numerical order reveal the layer order. Otherwise, assume that the saved `Sequential` has its
    first link at the same position as the one being loaded.
    """
    positions, count = list(numbers), max(present) + 1
    first = next((i - 1 for i, number in enumerate(present) if number != i), count)
    is_informative = first < count or file_view(serializer).lists_in_layer_order()
    in_order = [_chainer_number(i, count, first) for i in range(len(present))]
    if not (is_informative and count == len(present) and present == in_order and first >= 0):
        if {numbers[p] for p in stored} <= set(present) <= set(numbers.values()):
            return {p: number for p, number in numbers.items() if number in present}
        first = positions[0] if positions else 0
    elif count == len(stored):
        return dict(zip(stored, present, strict=True))
    in_file = {p: _chainer_number(i, count, first) for i, p in enumerate(positions[:count])}
    return {position: number for position, number in in_file.items() if number in present}


def _match_names(
    positions: list[int], stored: list[int], in_file: dict[int, int], serializer: Any
) -> dict[int, str]:
    """Return the name in the file for the link at each position.

    Links are matched in order if the model and the file have equally many, and else by position.
    """
    saved = list(in_file)
    if len(saved) == len(stored):
        in_file = dict(zip(stored, in_file.values(), strict=True))
    elif not set(saved) <= set(stored):
        kept = [position for position in saved if position <= max(positions, default=-1)]
        # If links were removed from the middle, it is unknown whether the later ones have shifted.
        is_certain = set(kept) <= set(positions) or not getattr(serializer, "strict", True)
        if not (set(stored) <= set(saved) and is_certain):
            raise file_view(serializer).error(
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
