"""Snapshot state for exact resuming: the global random generators and the open iteration."""

import contextlib
import dataclasses
import json
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable, as_array
from catenary._src.base import gpu
from catenary._src.base.dtypes import is_machine_number
from catenary._src.base.provenance import picklable
from catenary._src.base.random import bits
from catenary._src.io.protocol.entries import is_loading, optional_json
from catenary._src.io.protocol.random_state import checked_state
from catenary._src.io.protocol.transaction import on_commit
from catenary._src.optim import control


@picklable
@dataclasses.dataclass
class OpenIteration:
    """An iteration whose update is done, but whose stop trigger has not been evaluated yet.

    Attributes:
        waiting: The names of the extensions that the iteration has not reached yet, in order.
        is_due: Whether the trigger of `waiting[0]` fired, or None if it has not been evaluated.
    """

    waiting: list[str]
    is_due: bool | None = None


def is_confidential(updater: Any) -> bool:
    """Whether the updater trains with differential privacy and without exact reports.

    The running time and random state of such a run depend on the data, so they must not be saved.
    """
    return any(map(control.is_confidential, updater.get_all_optimizers().values()))


def serialize_random_state(serializer: Any, key: str, updater: Any) -> None:
    """Save NumPy's and Python's global random state, or load it if the file has it."""
    if not is_loading(serializer):
        if not is_confidential(updater):
            serializer(key, json.dumps(_random_state(), default=numpy.ndarray.tolist))
    elif (state := optional_json(serializer, key)) and not is_confidential(updater):
        on_commit(lambda: _set_random_state(state))  # the rest of the load may draw random numbers


@contextlib.contextmanager
def keep_random_state() -> Iterator[None]:
    """Restore the global random generators when the `with` block ends."""
    state = _random_state()
    try:
        yield
    finally:
        _set_random_state(state)


def random_state_restorer() -> Callable[[], None]:
    """Return a function that restores the current global random state. Cheap enough per update."""
    numpy_position, python_state = bits.marked_position(), random.getstate()

    def restore() -> None:
        numpy.random.set_state(numpy_position())
        random.setstate(python_state)

    return restore


def _random_state() -> dict[str, Any]:
    return {"numpy": numpy.random.get_state(legacy=False), "python": random.getstate()}


def _set_random_state(state: dict[str, Any]) -> None:
    try:
        version, words, gaussian = state["python"]
        random.setstate((version, tuple(words), gaussian))
        numpy.random.set_state(checked_state(state["numpy"]))
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"the snapshot's random state does not fit: {error!r}") from None


def encode_scalars(observation: Mapping[str, Any]) -> dict[str, Any]:
    """Encode an observation's real scalars for JSON, as `(kind, dtype, number)`. Drop the rest."""
    encoded = {}
    for key, value in observation.items():
        value = gpu.to_host(value)
        array = gpu.to_host(as_array(value))
        if isinstance(key, str) and isinstance(array, int | float | numpy.generic | numpy.ndarray):
            number = numpy.asarray(array)
            if number.ndim == 0 and is_machine_number(number.dtype):
                kind = next(name for name, (types, _) in _KINDS.items() if isinstance(value, types))
                encoded[key] = kind, number.dtype.name, number.item()
    return encoded


def decode_scalars(encoded: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `encode_scalars`, restoring each value's type and dtype."""
    return {
        key: _KINDS[kind][1](numpy.array(number, dtype))
        for key, (kind, dtype, number) in encoded.items()
    }


_KINDS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "variable": (Variable, Variable),
    "array": (numpy.ndarray, lambda array: array),
    "scalar": (numpy.generic, lambda array: array[()]),
    "number": (object, numpy.ndarray.item),
}
