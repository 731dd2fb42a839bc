"""Run the job in one file, and write its figures to another. See `harness.take_turns`."""

import importlib
import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    job, result = map(Path, sys.argv[1:])
    name, args = pickle.loads(job.read_bytes())
    module, function = name.split(".")
    sys.stdout = sys.stderr  # the real one carries only the requests for a turn
    figures = getattr(importlib.import_module(f"benchmarks.workers.{module}"), function)(*args)
    if figures is not None:  # among ranks, only the first has any
        result.write_bytes(pickle.dumps(figures))
