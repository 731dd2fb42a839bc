"""Measuring one workload in one library.

Each library's module has `build(workload, variant, noise)`. It gives the step, which returns its
loss as a float, and a function that reads the first layer's weights. Its `place(array, device)`
puts a batch on a GPU, which is not timed.
"""

import importlib
import itertools
import time
from typing import Any

import numpy as np

from benchmarks.workers import timing
from benchmarks.workloads import NOISE_MULTIPLIER, Workload

FIRST_STEPS = 8


def _module(library: str) -> Any:
    module = "torch" if library == "opacus" else library
    return importlib.import_module(f"benchmarks.workers.in_{module}")


def measure(library: str, variant: str, workload: Workload, seconds: float) -> dict[str, Any]:
    """The first steps have no noise, so that their results can be compared between libraries."""
    build, place = _module(library).build, _module(library).place
    batches = [workload.data(number) for number in range(FIRST_STEPS)]
    if workload.device >= 0:
        batches = [[place(array, workload.device) for array in batch] for batch in batches]
    began = time.perf_counter()
    step, first_weights = build(workload, variant, 0.0)
    losses = [step(*batch) for batch in batches]
    first_seconds = time.perf_counter() - began
    movement = np.ravel(first_weights() - workload.weights()[0][0])
    if workload.update == "private":
        del step, first_weights
        step, _ = build(workload, variant, NOISE_MULTIPLIER)
        for batch in batches:
            step(*batch)

    endless = itertools.cycle(batches)
    ms = timing.median_ms_in_turns(lambda: step(*next(endless)), seconds)
    return {
        "ms": ms,
        "start": max(0.0, first_seconds - FIRST_STEPS * ms / 1e3),
        "mb": timing.peak_mb(),
        "losses": np.array(losses),
        "movement": movement[:: 1 + movement.size // 1000].copy(),
    }


def endure(variant: str, workload: Workload, marks: tuple[int, ...]) -> dict[str, Any]:
    """Catenary's peak memory after each of these numbers of steps."""
    step, _ = _module("catenary").build(workload, variant, NOISE_MULTIPLIER)
    batches = [workload.data(number) for number in range(FIRST_STEPS)]
    peaks = []
    for count in range(1, max(marks) + 1):
        step(*batches[count % FIRST_STEPS])
        if count in marks:
            peaks.append(timing.peak_mb())
    return {"peaks": peaks}
