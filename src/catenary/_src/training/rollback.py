"""Rolling back an update that raised, so that a resumed run trains on that update's batches.

Weights are too large to copy before each update. The rollback records only the state that changes
before an optimizer steps: iterators, the global random generators, running statistics and recurrent
state. A completed optimizer step is kept, and is skipped when the update is retried.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import is_array
from catenary._src.base.devices import overwrite
from catenary._src.io.protocol.base import Deserializer, Serializer
from catenary._src.nn.containers import Chain, ChainList
from catenary._src.nn.link import Link, persistent_names
from catenary._src.nn.parameter import Parameter
from catenary._src.nn.saving.recurrent_state import copied_state, restore_state
from catenary._src.optim.control import can_skip_steps, skip_steps, was_stopped_midway
from catenary._src.training.resume_state import random_state_restorer

#: Larger arrays are not copied before each update, since that would slow training down.
_MAX_COPIED_ELEMENTS = 2**14
_PLAIN = frozenset([type(None), bool, int, float, str])


class Rollback:
    """Records an updater's state before each update, and restores it if the update raises."""

    def __init__(self, updater: Any) -> None:
        self._updater = updater
        self._named_optimizers = {str(k): x for k, x in updater.get_all_optimizers().items()}
        self._optimizers = list(self._named_optimizers.values())
        self._links: list[Link] = []
        self._structure: list[Any] = []
        self._iterators: dict[int, _IteratorState] = {}

    def mark(self, steps_taken: dict[str, int]) -> None:
        """Record the state just before an update.

        Args:
            steps_taken: By optimizer name, the steps completed in earlier attempts at this update.
                The optimizers skip that many steps until `release` or `commit_or_undo` is called.
                Both methods update this dict in place.
        """
        self._steps_taken = steps_taken
        self._iteration = self._updater.iteration
        self._step_counts = self._count_steps()
        self._epochs = [getattr(each, "epoch", None) for each in self._optimizers]
        self._iterators = {
            id(each): _IteratorState(each, self._iterators.get(id(each)))
            for each in _iterators_of(self._updater)
        }
        self._refresh_links()
        self._link_states = [*map(_record_link, self._links)]
        self._restore_random_state = random_state_restorer()
        for name, count in steps_taken.items():
            if name in self._named_optimizers:
                skip_steps(self._named_optimizers[name], count)

    def _refresh_links(self) -> None:
        """Refresh the list of links if a link was added or replaced since the last update."""
        if not self._links or any(tuple(x.children()) != old for x, old in self._structure):
            self._links = [link for each in self._optimizers for link in each.target.links()]
            containers = [link for link in self._links if isinstance(link, Chain | ChainList)]
            self._structure = [(link, tuple(link.children())) for link in containers]

    def release(self) -> None:
        """End the update: stop skipping optimizer steps, and clear `steps_taken`."""
        for name in self._steps_taken.keys() & self._named_optimizers.keys():
            skip_steps(self._named_optimizers[name], 0)
        self._steps_taken.clear()

    def _count_steps(self) -> list[int]:
        return [getattr(each, "t", 0) for each in self._optimizers]

    def is_reversible(self) -> bool:
        """Whether no optimizer has stepped since `mark`, so that a rollback would undo all."""
        # While a step is being traced, `t` is a symbolic scalar that must not be compared.
        counts = self._count_steps()
        return all(type(count) is int for count in counts) and counts == self._step_counts

    def commit_or_undo(self, error: BaseException) -> bool:
        """Commit or roll back an update that raised `error`. Return True if it was committed.

        The update is committed only if every optimizer completed a step and at most one batch was
        fetched, so that nothing was left to learn. In any other case the batches are repeated.
        """
        finished = self._finished_steps(error)
        self.release()
        batches = sum(state.batches_taken() for state in self._iterators.values())
        is_counted = bool(finished) and all(finished.values()) and batches <= 1
        if self._updater.iteration != self._iteration + is_counted:  # may be read-only
            self._updater.iteration = self._iteration + is_counted
        if is_counted:
            return True
        for name, count in finished.items():
            if count and can_skip_steps(self._named_optimizers[name]):
                self._steps_taken[name] = int(count)
        for state in self._iterators.values():
            is_put_back = state.restore() or _reuse_batch(self._updater, state.iterator)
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

    def _finished_steps(self, error: BaseException) -> dict[str, int]:
        """Count each optimizer's completed steps, over all attempts at this update."""
        finished = {}
        counts = zip(self._step_counts, self._count_steps(), strict=True)
        for (name, each), (before, now) in zip(self._named_optimizers.items(), counts, strict=True):
            completed = max(now - before - was_stopped_midway(each, error), 0)
            finished[name] = self._steps_taken.get(name, 0) + completed
        return finished


def _iterators_of(updater: Any) -> Iterator[Any]:
    """Yield the iterators among any updater's attributes, and in its dict attributes."""
    for value in vars(updater).values():
        for each in value.values() if isinstance(value, dict) else [value]:
            if type(each) not in _PLAIN and _is_iterator(each):
                yield each


def _is_iterator(value: Any) -> bool:
    gives_batches = hasattr(type(value), "__next__") or hasattr(type(value), "next")
    return gives_batches and (hasattr(value, "serialize") or hasattr(value, "epoch_detail"))


def _reuse_batch(updater: Any, iterator: Any) -> bool:
    """Ask a `StandardUpdater` to reuse its last batch of `iterator`. Return whether it will."""
    return hasattr(updater, "_repeat_batch_of") and updater._repeat_batch_of(iterator)


class _Saved(NamedTuple):
    """A value that an iterator saved, and a copy. A large value is copied only once an epoch."""

    value: Any
    copy: Any


class _IteratorState:
    """An iterator's position, as saved by its `serialize` method."""

    def __init__(self, iterator: Any, earlier: _IteratorState | None) -> None:
        self.iterator = iterator
        self._epoch = getattr(iterator, "epoch", None)
        self._epoch_detail = getattr(iterator, "epoch_detail", None)
        reusable = earlier._saved if earlier is not None and earlier._epoch == self._epoch else {}
        self._saved: dict[str, _Saved] = {}
        try:
            iterator.serialize(_MemorySerializer(self._saved, reusable))
        except Exception:  # a run without snapshots does not need a working `serialize`
            self._saved = {}

    def batches_taken(self) -> int:
        """Count the batches fetched since this state was recorded: 0, 1, or 2 for two or more."""
        if getattr(self.iterator, "epoch_detail", None) == self._epoch_detail:
            return 0
        is_one = getattr(self.iterator, "previous_epoch_detail", None) == self._epoch_detail
        return 1 if is_one else 2

    def restore(self) -> bool:
        """Restore the iterator's position. Return False if the iterator saves no position."""
        if not self._saved:
            return False
        # At the end of an epoch, an iterator may shuffle its order in place.
        is_same_epoch = getattr(self.iterator, "epoch", None) == self._epoch
        values = {
            key: saved.value if is_same_epoch and _is_large(saved.value) else saved.copy
            for key, saved in self._saved.items()
        }
        self.iterator.serialize(_MemoryDeserializer(values))
        return True


def _is_large(value: Any) -> bool:
    size = len(value) if isinstance(value, list) else getattr(value, "size", 0)
    return size > _MAX_COPIED_ELEMENTS


class _MemorySerializer(Serializer):
    """An in-memory serializer. For a large value, it reuses the copy in `earlier`."""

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


class _MemoryDeserializer(Deserializer):
    """An in-memory deserializer for the values that a `_MemorySerializer` saved."""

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
    recurrent: dict[str, Any] | None


def _record_link(link: Link) -> _LinkState:
    attributes, contents = vars(link).copy(), {}
    for name in persistent_names(link):
        if is_array(value := attributes.get(name)) and not _is_large(value):
            contents[name] = attributes[name].copy()
    recurrent = copied_state(link) if hasattr(link, "reset_state") else None
    return _LinkState(attributes, contents, recurrent)


def _restore_link(link: Link, state: _LinkState) -> None:
    """Restore persistent values and recurrent state, but keep a lazy link's initialization."""
    for name, old in state.attributes.items():
        new = vars(link).get(name)
        is_persistent = name in persistent_names(link) and old is not None
        if new is not old and (is_persistent or _is_activation(old) or _is_activation(new)):
            setattr(link, name, old)
    if state.recurrent is not None:
        restore_state(link, state.attributes, state.recurrent)
    for name, content in state.contents.items():
        if (state.attributes[name] != content).any():  # an array that is unchanged may be read-only
            overwrite(state.attributes[name], content)


def _is_activation(value: Any) -> bool:
    return isinstance(value, Variable) and not isinstance(value, Parameter)
