"""Extensions for a `Trainer`: evaluation, logs, schedules and snapshots.

Add one with `trainer.extend(extension)`. Most runs start with `Evaluator`, `LogReport`,
`PrintReport` and `snapshot`. The classes whose names end in "Shift" are schedules for the learning
rate or another hyperparameter; `ExponentialShift` shows how they work.
"""

import sys as _sys

from catenary._src.base.provenance import publish as _publish
from catenary._src.exports import unsupported_names as _unsupported_names
from catenary._src.training.extensions.console import PrintReport, ProgressBar
from catenary._src.training.extensions.evaluator import Evaluator
from catenary._src.training.extensions.graph import DumpGraph, dump_graph
from catenary._src.training.extensions.observers import (
    FailOnNonNumber,
    MicroAverage,
    ParameterStatistics,
    observe_lr,
    observe_value,
)
from catenary._src.training.extensions.reports import LogReport, PlotReport
from catenary._src.training.extensions.schedules import (
    ExponentialShift,
    InverseShift,
    LinearShift,
    MultistepShift,
    PolynomialShift,
    StepShift,
    WarmupShift,
)
from catenary._src.training.extensions.snapshot import snapshot, snapshot_object
from catenary._src.training.extensions.tensorboard import TensorBoardReport
from catenary.training.extensions import snapshot_writers

_unsupported_names.explain_missing_names(_sys.modules[__name__])

__all__ = [
    "DumpGraph",
    "Evaluator",
    "ExponentialShift",
    "FailOnNonNumber",
    "InverseShift",
    "LinearShift",
    "LogReport",
    "MicroAverage",
    "MultistepShift",
    "ParameterStatistics",
    "PlotReport",
    "PolynomialShift",
    "PrintReport",
    "ProgressBar",
    "StepShift",
    "TensorBoardReport",
    "WarmupShift",
    "dump_graph",
    "observe_lr",
    "observe_value",
    "snapshot",
    "snapshot_object",
    "snapshot_writers",
]

_publish(globals())
