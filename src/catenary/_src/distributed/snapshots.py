"""Saving and loading trainer snapshots of a run on several ranks.

A snapshot holds rank 0's trainer, in the usual format. Under `_ranks` it also holds the number of
ranks, each iterator's epoch size and, if all ranks took part, the `RankState` of the other ranks.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy

from catenary._src.data.iterators.serial import BatchIterator, epoch_size
from catenary._src.distributed.replicas import state_dict
from catenary._src.io.formats.npz import NpzDeserializer, SavedArrays
from catenary._src.io.protocol.entries import is_loading, optional
from catenary._src.io.protocol.transaction import on_commit
from catenary._src.nn.link import persistent_names
from catenary._src.nn.saving.recurrent_state import recurrent_state_kept
from catenary._src.training import resume_state
from catenary._src.training.updater import iterators_of, serialize_run_state, set_iterators

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer


class RankState:
    """The per-rank state: iterators, running statistics, recurrent state and random generators."""

    def __init__(self, trainer: Trainer) -> None:
        self._updater = trainer.updater

    def serialize(self, serializer: Any) -> None:
        for name, iterator in iterators_of(self._updater).items():
            iterator.serialize(serializer[f"iterator:{name}"])
        for name, optimizer in self._updater.get_all_optimizers().items():
            for path, link in optimizer.target.namedlinks():
                child = serializer[f"model:{name}{path}"]
                for key in sorted(persistent_names(link)):
                    setattr(link, key, child(key, getattr(link, key)))
            serialize_run_state(optimizer, serializer, name)
        resume_state.serialize_random_state(serializer, "_random_state", self._updater)


@contextlib.contextmanager
def serializing(
    trainer: Trainer,
    serializer: Any,
    rank: int,
    size: int,
    rank_states: list[dict[str, Any]] | None,
) -> Iterator[None]:
    """Save or load the ranks' state, around the trainer's own `serialize`.

    When saving, `rank_states` holds each rank's `RankState` as arrays, or None if not gathered.
    """
    ranks, updater = serializer["_ranks"], trainer.updater
    iterators = iterators_of(updater)
    if not is_loading(serializer):
        yield
        ranks("size", size)
        ranks("has_parts", rank_states is not None)
        for name, iterator in iterators.items():
            if isinstance(iterator, BatchIterator):
                ranks(f"epoch_size:{name}", epoch_size(iterator))
        for other, state in enumerate((rank_states or [])[1:], 1):
            SavedArrays(state).serialize(ranks[str(other)])
        return

    is_same_size = optional(ranks, "size", 1) == size
    if is_same_size and rank == 0:
        yield
        return
    models = [optimizer.target for optimizer in updater.get_all_optimizers().values()]
    # Rank 0's iterators and recurrent state need not fit this rank's shard.
    with _without_iterators(updater), recurrent_state_kept(models):
        yield
    if is_same_size and optional(ranks, "has_parts", False):
        RankState(trainer).serialize(ranks[str(rank)])
        return
    for name, iterator in iterators.items():
        child = serializer["updater"][f"iterator:{name}"]
        if isinstance(iterator, BatchIterator):
            # A snapshot of one plain process has no such key.
            order = optional(child, "order", None)
            whole = epoch_size(iterator) * size if order is None else len(order)
            _load_progress(iterator, child, optional(ranks, f"epoch_size:{name}", whole))
        else:
            iterator.serialize(child)
    if rank:
        on_commit(lambda: _branch_generators(rank))


@contextlib.contextmanager
def _without_iterators(updater: Any) -> Iterator[None]:
    """Replace the updater's iterators with placeholders in the block, so that none is loaded."""
    iterators = iterators_of(updater)
    set_iterators(updater, dict.fromkeys(iterators, _SkippedIterator()))
    try:
        yield
    finally:
        set_iterators(updater, iterators)


class _SkippedIterator:
    def serialize(self, serializer: Any) -> None:
        """Load nothing."""


def _load_progress(iterator: BatchIterator, serializer: Any, saved_size: int) -> None:
    """Move an iterator to the same fraction of its epoch as the saved one, keeping its order."""
    state, size = state_dict(iterator), epoch_size(iterator)
    for key in "epoch", "is_new_epoch", "previous_epoch_detail", "current_position":
        state[key] = serializer(key, state[key].item())
    position = state["current_position"] * size // max(saved_size, 1)
    state["current_position"] = min(position, max(size - 1, 0))
    iterator.serialize(NpzDeserializer(state))


def _branch_generators(rank: int) -> None:
    """Reseed this rank from rank 0's loaded generator, so that the ranks' dropout masks differ."""
    seed = (int(numpy.random.randint(2**32, dtype=numpy.int64)) + rank) % 2**32
    numpy.random.seed(seed)
    random.seed(seed)
