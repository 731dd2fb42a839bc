"""How a compiled step's start-up and peak memory grow with its size, beside eager code."""

import math

from benchmarks.harness import Failure, Job, Options, measure, number, ratio, table
from benchmarks.parts.steps import TOLERANCES

#: The sizes of each case in `workers/growth.py`.
SIZES = {
    "lstm": (2, 100, 300, 1000),
    "parameters": (200, 600, 2000),
    "embedding": (32, 320),
    "transformer": (4, 12),
    "checkpointed": (4, 12),
    "resnet": (26, 50),
}
HEADER = [
    "Case",
    "Size",
    "Start (s)",
    "Start / size (ms)",
    "Eager (s)",
    "Peak (MB)",
    "Eager peak (MB)",
    "Peak / eager",
]


def row(case: str, size: int) -> list[str]:
    compiled, eager = (measure(Job("growth.measure", (case, size, x), 1)) for x in (True, False))
    if not math.isclose(compiled["loss"], eager["loss"], rel_tol=TOLERANCES["losses"]):
        raise Failure(f"{case} {size}: the losses {compiled['loss']} and {eager['loss']} differ")
    seconds, peaks = compiled["seconds"], (compiled["mb"], eager["mb"])
    figures = seconds, 1e3 * seconds / size, eager["seconds"], *peaks
    return [case, f"{size:,}", *map(number, figures), ratio(*peaks)]


def run(options: Options) -> dict[str, str]:
    rows = []
    for case, sizes in SIZES.items():
        for size in sizes:
            with options.going_on():
                rows.append(row(case, size))
    return {"growth": table(HEADER, rows)}
