"""Weighting a short final batch less when observations are averaged over iterations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from catenary._src.data.iterators.serial import last_batch_share
from catenary._src.reporting.summary import with_weight
from catenary._src.training.updater import iterators_of

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer


def weighted_observation(trainer: Trainer) -> dict[str, Any]:
    """Return the observation, with the models' values weighted by how full the batch was."""
    observation, updater = trainer.observation, getattr(trainer, "updater", None)
    iterator = iterators_of(updater).get("main")
    if (share := last_batch_share(iterator)) == 1:
        return observation
    models = tuple(f"{name}/" for name in trainer.updater.get_all_optimizers())
    of_batch = {key: value for key, value in observation.items() if str(key).startswith(models)}
    return observation | with_weight(of_batch, share)
