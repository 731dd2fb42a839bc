"""Other networks than the workloads, to show how far their speed-ups carry."""

import dataclasses

from benchmarks.harness import Options
from benchmarks.parts import steps
from benchmarks.workloads import MODELS


def run(options: Options) -> dict[str, str]:
    options = dataclasses.replace(options, skip=[*options.skip, "catenary:eager"])
    results = {}
    for name, workload in options.chosen(*MODELS).items():
        with options.going_on():
            results[name] = steps.compare(name, workload, options)
    return {"models": steps.speed_table(results)} if results else {}
