"""Time catenary beside JAX, PyTorch and Opacus. docs/performance.md gives the method.

Tables go to the standard output and progress to the standard error. A peer that is not installed
is left out. The exit status is 1 if a measurement failed or catenary's results differ.
"""

import argparse
import importlib
import math
import sys
from pathlib import Path

from benchmarks import page
from benchmarks.harness import Options, compile_to_bytecode
from benchmarks.workloads import MODELS, WORKLOADS

NAMES = [*WORKLOADS, *MODELS]
PARTS = {
    "steps": "the workloads beside every peer: time, start-up, memory and eager mode",
    "models": "other networks beside every peer",
    "scaling": "two threads, two processes, ten times the batch, float64, and privacy's cost",
    "lengths": "whole runs whose shapes keep changing, beside eager code",
    "endurance": "memory over 10,000 steps",
    "growth": "start-up and peak memory against the size of a step, beside eager code",
    "product": "a large matrix product beside OpenBLAS",
    "overhead": "a tiny operation and its backward pass beside PyTorch",
    "clipping": "clipping by the global norm beside PyTorch, Optax and a copy",
    "taylor": "time against the order of a derivative",
    "monitor": "what a GradientMonitor adds to a step",
    "distributed": "two MPI ranks on this machine against one process",
    "trainer": "one unchanged Trainer script beside Chainer; it needs --chainer",
}


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def parse(arguments: list[str] | None) -> tuple[list[str], bool, Options]:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:13}{text}" for name, text in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", help="all by default")
    add("--workloads", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    add("--rounds", type=int, default=3, help="the processes for each figure (3)")
    add("--seconds", type=positive, default=1.0, help="the length of each timing (1)")
    add("--batch", type=positive, default=1.0, metavar="FACTOR", help="scale each batch")
    add("--width", type=positive, default=1.0, metavar="FACTOR", help="scale each hidden layer")
    add("--device", type=int, default=-1, help="a GPU for the part steps, or -1 for the CPU (-1)")
    add("--skip", nargs="+", default=[], metavar="LIBRARY[:VARIANT]", help="as in torch:compile")
    add("--chainer", metavar="PYTHON", help="a Python that has Chainer")
    add("--out", type=Path, default=Path("result"), help="the folder for charts (result)")
    add("--publish", action="store_true", help="write the results into the manual and README")
    given = vars(parser.parse_args(arguments))
    parts, publishes, options = given.pop("parts"), given.pop("publish"), Options(**given)
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: choose among {', '.join(PARTS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if "trainer" in parts and not options.chainer:
        parser.error("the part trainer needs --chainer")
    if options.device >= 0:
        if publishes or set(parts) - {"steps"}:
            parser.error("--device goes only with the part steps, and not with --publish")
        parts = ["steps"]
    if publishes and (options.batch, options.width, options.workloads) != (1, 1, NAMES):
        parser.error("--publish needs every workload, at its usual size")
    return parts or [x for x in PARTS if x != "trainer" or options.chainer], publishes, options


def main(arguments: list[str] | None = None) -> int:
    parts, publishes, options = parse(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    compile_to_bytecode()
    print(machine := page.machine(), flush=True)
    for part in parts:
        print(f"{part}:", file=sys.stderr)
        with options.going_on():
            sections = importlib.import_module(f"benchmarks.parts.{part}").run(options)
            for name, text in sections.items():
                print(f"\n## {name}\n\n{text}", flush=True)
            if publishes:
                page.publish({"machine": machine, **sections}, options.out)
    if options.failures:
        print(f"error: the tables lack {len(options.failures)} measurements", file=sys.stderr)
    return 1 if options.failures else 0


if __name__ == "__main__":
    sys.exit(main())
