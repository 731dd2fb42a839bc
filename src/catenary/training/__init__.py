"""The training loop: a `Trainer` runs an updater, and calls extensions when their triggers fire.

Start with `Trainer`. A `StandardUpdater` fetches each batch and steps the optimizer.
`ct.training.extensions` holds evaluation, logs, schedules and snapshots, and `ct.training.triggers`
holds the conditions that run an extension or stop the run. See docs/training.md.
"""

from catenary._src.base.provenance import publish as _publish
from catenary._src.training.extension import (
    PRIORITY_EDITOR,
    PRIORITY_READER,
    PRIORITY_WRITER,
    Extension,
    make_extension,
)
from catenary._src.training.trainer import Trainer
from catenary._src.training.triggers.schedule import IntervalTrigger, get_trigger
from catenary._src.training.updater import StandardUpdater, Updater
from catenary.training import extensions, triggers, updaters

__all__ = [
    "PRIORITY_EDITOR",
    "PRIORITY_READER",
    "PRIORITY_WRITER",
    "Extension",
    "IntervalTrigger",
    "StandardUpdater",
    "Trainer",
    "Updater",
    "extensions",
    "get_trigger",
    "make_extension",
    "triggers",
    "updaters",
]

_publish(globals())
