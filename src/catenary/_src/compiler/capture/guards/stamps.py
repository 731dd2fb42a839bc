"""Telling in about a microsecond that none of hundreds of dicts and functions has changed.

Looking up each name that a step's library code uses would take longer than a small native step.
But CPython stamps a dict with a new version at each change (PEP 509), and a function holds its code
and its defaults as two pointers. One NumPy gather reads all those words.

Each field is found by experiment, so nothing here assumes a layout. Python 3.14 has no dict
versions, and there the caller compares the entries themselves.
"""

import ctypes
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy
from numpy.lib.stride_tricks import as_strided

_WORD = ctypes.sizeof(ctypes.c_size_t)


def _words_of(value: object) -> list[int]:
    return list((ctypes.c_size_t * (type(value).__basicsize__ // _WORD)).from_address(id(value)))


def _find_version() -> int | None:
    """Return the index of the word in a dict that grows when an item is replaced, or None."""
    sample = {"key": 0}
    states = [_words_of(sample) for sample["key"] in range(3)]
    return next((i for i, (a, b, c) in enumerate(zip(*states, strict=True)) if a < b < c), None)


def _find_fields(default: object = None) -> list[int]:
    """Return the indexes of the words in a function that point to its code and its defaults."""
    words = _words_of(_find_fields)
    return [words.index(id(x)) for x in (_find_fields.__code__, _find_fields.__defaults__)]


HAS_DICT_VERSIONS = (_VERSION := _find_version()) is not None


class Stamps:
    """Some words in the memory of objects that are kept alive, and so stay at their addresses."""

    def __init__(self, addresses: list[int], owners: object) -> None:
        self._owners = owners
        first, last = min(addresses, default=id(self)), max(addresses, default=id(self))
        span: Any = (ctypes.c_size_t * 1).from_address(first)
        # Most of this view is not valid memory, so nothing but the gather may get hold of it.
        self._gather = as_strided(
            numpy.frombuffer(span, numpy.uintp), [(last - first) // _WORD + 1]
        ).take
        self._indexes = (numpy.array(addresses, numpy.intp) - first) // _WORD

    @classmethod
    def of_dicts(cls, dicts: Sequence[dict[str, Any]]) -> "Stamps":
        """Stamp the dicts' entries. This needs `HAS_DICT_VERSIONS`."""
        assert _VERSION is not None
        return cls([id(x) + _VERSION * _WORD for x in dicts], tuple(dicts))

    @classmethod
    def of_functions(cls, functions: Sequence[FunctionType]) -> "Stamps":
        """Stamp the `__code__` and `__defaults__`, which are held so that no address is reused."""
        fields = _find_fields()
        addresses = [id(x) + index * _WORD for x in functions for index in fields]
        return cls(addresses, [(x, x.__code__, x.__defaults__) for x in functions])

    def read(self) -> bytes:
        return self._gather(self._indexes).tobytes()
