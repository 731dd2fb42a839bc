"""Taking back an update that raised, so that a resumed run trains on its batches.

Weights are too large to copy before each update. What is noted is all that changes before an
optimizer steps: iterators, the global generators, running statistics and recurrent state.
"""

from __future__ import annotations

import copy
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy

from catenary._autograd.variable import Variable
from catenary._backend.arrays import is_array
from catenary._backend.devices import overwrite
from catenary._serialization.base import Deserializer, Serializer
from catenary.links._link import Link
from catenary.links._parameter import Parameter
from catenary.optimizers._rule import UpdateRule
from catenary.training._state import marked_random_state

#: An array with more elements is not copied before each update, which would slow training down.
_MOST_ELEMENTS = 2**14
_PLAIN = frozenset([type(None), bool, int, float, str])


class Rollback:
    """The state of an updater before its current update."""

    def __init__(self, updater: Any) -> None:
        self._updater = updater
        self._optimizers = list(updater.get_all_optimizers().values())
        self._links = [link for each in self._optimizers for link in each.target.links()]
        self._iterators: dict[int, _IteratorState] = {}

    def mark(self) -> None:
        """Note the state. An update is about to begin."""
        self._iteration = self._updater.iteration
        self._step_counts = self._count_steps()
        self._epochs = [getattr(each, "epoch", None) for each in self._optimizers]
        self._iterators = {
            id(each): _IteratorState(each, self._iterators.get(id(each)))
            for each in _iterators_of(self._updater)
        }
        self._link_states = [*map(_note_link, self._links)]
        self._restore_random_state = marked_random_state()

    def _count_steps(self) -> list[int]:
        return [getattr(each, "t", 0) for each in self._optimizers]

    def is_exact(self) -> bool:
        """Whether no optimizer has stepped since the mark, so that all can be taken back."""
        # While a step is traced, `t` is a stand-in that must not be compared.
        counts = self._count_steps()
        return all(type(count) is int for count in counts) and counts == self._step_counts

    def settle(self, error: BaseException) -> bool:
        """After `error` in an update, count the update or take it back. Returns whether it counts.

        It counts only if nothing was left to learn from its batch. In doubt a batch is repeated.
        """
        is_counted = self._has_used_its_batch(error)
        if self._updater.iteration != self._iteration + is_counted:  # it may have no setter
            self._updater.iteration = self._iteration + is_counted
        if is_counted:
            return True
        for state in self._iterators.values():
            is_put_back = state.restore() or _hold_batch(self._updater, state.iterator)
            if not is_put_back and state.batches_taken():
                error.add_note(
                    f"The {type(state.iterator).__name__} saves no position with `serialize`, so "
                    "the batches that this update took from it could not be put back."
                )
        for link, link_state in zip(self._links, self._link_states, strict=True):
            _restore_link(link, link_state)
        for optimizer, epoch in zip(self._optimizers, self._epochs, strict=True):
            if epoch is not None:
                optimizer.epoch = epoch
        self._restore_random_state()
        return False

    def _has_used_its_batch(self, error: BaseException) -> bool:
        """Whether the update took one batch, and each optimizer has finished a step since."""
        steps = [a != b for a, b in zip(self._step_counts, self._count_steps(), strict=True)]
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        is_half_done = any(isinstance(frame.f_locals.get("self"), UpdateRule) for frame in frames)
        batches = sum(state.batches_taken() for state in self._iterators.values())
        return bool(steps) and all(steps) and not is_half_done and batches <= 1


def _iterators_of(updater: Any) -> Iterator[Any]:
    """Those among the updater's attributes, or in a dict there. Any `Updater` may have some."""
    for value in vars(updater).values():
        for each in value.values() if isinstance(value, dict) else [value]:
            if type(each) not in _PLAIN and _is_iterator(each):
                yield each


def _is_iterator(value: Any) -> bool:
    gives_batches = hasattr(type(value), "__next__") or hasattr(type(value), "next")
    return gives_batches and (hasattr(value, "serialize") or hasattr(value, "epoch_detail"))


def _hold_batch(updater: Any, iterator: Any) -> bool:
    """Ask a `StandardUpdater` to use its last batch again. Returns whether it will."""
    return hasattr(updater, "_repeat_batch_of") and updater._repeat_batch_of(iterator)


class _Saved(NamedTuple):
    """A value that an iterator saved, and a copy, which for a large one dates from its epoch."""

    value: Any
    copy: Any


class _IteratorState:
    """What an iterator's `serialize` saves."""

    def __init__(self, iterator: Any, earlier: _IteratorState | None) -> None:
        self.iterator = iterator
        self._epoch = getattr(iterator, "epoch", None)
        self._epoch_detail = getattr(iterator, "epoch_detail", None)
        reusable = earlier._saved if earlier is not None and earlier._epoch == self._epoch else {}
        self._saved: dict[str, _Saved] = {}
        try:
            iterator.serialize(_Recorder(self._saved, reusable))
        except Exception:  # a run that takes no snapshot needs no `serialize` that works
            self._saved = {}

    def batches_taken(self) -> int:
        """0, 1, or 2 for any more."""
        if getattr(self.iterator, "epoch_detail", None) == self._epoch_detail:
            return 0
        is_one = getattr(self.iterator, "previous_epoch_detail", None) == self._epoch_detail
        return 1 if is_one else 2

    def restore(self) -> bool:
        """Put the iterator back. Returns False if it saves no position."""
        if not self._saved:
            return False
        # At the end of an epoch, an iterator may shuffle its order in place.
        is_same_epoch = getattr(self.iterator, "epoch", None) == self._epoch
        values = {
            key: saved.value if is_same_epoch and _is_large(saved.value) else saved.copy
            for key, saved in self._saved.items()
        }
        self.iterator.serialize(_Player(values))
        return True


def _is_large(value: Any) -> bool:
    size = len(value) if isinstance(value, list) else getattr(value, "size", 0)
    return size > _MOST_ELEMENTS


class _Recorder(Serializer):
    """Keeps values as they are. It reuses the `earlier` copy of a large one."""

    def __init__(
        self, saved: dict[str, _Saved], earlier: dict[str, _Saved], path: str = ""
    ) -> None:
        self._saved, self._earlier, self._path = saved, earlier, path

    def __getitem__(self, key: str) -> Self:
        return type(self)(self._saved, self._earlier, f"{self._path}{key}/")

    def __call__(self, key: str, value: Any) -> Any:
        if type(value) in _PLAIN:
            self._saved[self._path + key] = _Saved(value, value)
            return value
        saved = self._earlier.get(self._path + key)
        if saved is None or saved.value is not value or not _is_large(value):
            saved = _Saved(value, copy.copy(value))
        self._saved[self._path + key] = saved
        return value


class _Player(Deserializer):
    """Loads what a `_Recorder` kept."""

    def __init__(self, values: dict[str, Any], path: str = "") -> None:
        self._values, self._path = values, path

    def __getitem__(self, key: str) -> Self:
        return type(self)(self._values, f"{self._path}{key}/")

    def __call__(self, key: str, value: Any) -> Any:
        stored = self._values.get(self._path + key, value)
        if isinstance(value, numpy.ndarray) and value.shape == numpy.shape(stored):
            value[...] = stored
            return value
        return stored


class _LinkState(NamedTuple):
    attributes: dict[str, Any]
    #: Copies of the small persistent arrays, which a forward pass may change in place.
    contents: dict[str, Any]


def _note_link(link: Link) -> _LinkState:
    attributes, contents = vars(link).copy(), {}
    for name in link._persistent:
        if is_array(value := attributes.get(name)) and not _is_large(value):
            contents[name] = attributes[name].copy()
    return _LinkState(attributes, contents)


def _restore_link(link: Link, state: _LinkState) -> None:
    """Put back persistent values and recurrent state. What a lazy link has set up stays."""
    for name, old in state.attributes.items():
        new = vars(link).get(name)
        is_persistent = name in link._persistent and old is not None
        if new is not old and (is_persistent or _is_activation(old) or _is_activation(new)):
            setattr(link, name, old)
    for name, content in state.contents.items():
        if (state.attributes[name] != content).any():  # an array that is unchanged may be read-only
            overwrite(state.attributes[name], content)


def _is_activation(value: Any) -> bool:
    return isinstance(value, Variable) and not isinstance(value, Parameter)
