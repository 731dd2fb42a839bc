"""Each workload in every library: the time of a step, start-up, memory, and eager mode."""

import statistics
import sys
import tempfile
from typing import NamedTuple

import numpy as np

from benchmarks import charts
from benchmarks.harness import (
    LIBRARY_NAMES,
    Failure,
    Figures,
    Job,
    Options,
    measure,
    median,
    number,
    ratio,
    table,
    take_turns,
)
from benchmarks.workloads import SUBJECTS, Workload

PEERS = "jax", "torch", "opacus"
#: A variant this many times slower than its library's best is run in the first round only.
OUTCLASSED = 1.5
#: How far two libraries' results may differ, relative to their length.
TOLERANCES = {"losses": 1e-3, "movement": 2e-2}
#: A peer may differ this many times as much, since leaving it out can only flatter catenary.
PEERS_LEEWAY = 4


class Entry(NamedTuple):
    library: str
    variant: str

    def __str__(self) -> str:
        return f"{LIBRARY_NAMES[self.library]} {self.variant}"

    @property
    def is_eager(self) -> bool:
        return "eager" in self.variant


Runs = dict[Entry, list[Figures]]


def compiled_variant(workload: Workload) -> str:
    """How catenary's manual would have it written."""
    return "taylor" if workload.task == "pde" else "compile"


def entries(workload: Workload) -> list[Entry]:
    """The ways to write a workload."""
    ways = {"catenary": ["compile", "eager"], "jax": ["jit"], "torch": ["eager"]}
    if workload.update == "private":
        # With channels last, Opacus's hooks give other gradients than every other way.
        ghosts = ["ghost", *["ghost+channels_last"] * workload.has_images]
        ways = {"catenary": ["compile"], "jax": ["jit"], "opacus": ["hooks", *ghosts]}
    elif workload.task == "pde":
        ways["catenary"].append("taylor")
        ways["jax"] = ["reverse", "forward", "jet"]
    else:
        # `torch.compile` takes neither a gradient inside the loss nor a hook on one.
        modes = ["eager", *["compile"] * (workload.task == "classify")]
        ways["torch"] = modes + [f"{mode}+channels_last" for mode in modes] * workload.has_images
    return [Entry(library, variant) for library in ways for variant in ways[library]]


def agreeing(name: str, runs: Runs) -> Runs:
    """The runs with the first peer's losses and movement of weights. Catenary's must be so."""
    reference = min(runs, key=lambda entry: entry.library == "catenary")
    kept, expected = dict(runs), runs[reference][0]
    for entry, (found, *_) in runs.items():
        leeway = 1 if entry.library == "catenary" else PEERS_LEEWAY
        for key, tolerance in TOLERANCES.items():
            error = np.linalg.norm(found[key] - expected[key]) / np.linalg.norm(expected[key])
            if not error <= leeway * tolerance:
                problem = f"{name}: {entry} and {reference} differ by {error:.2g} in their {key}"
                if entry.library == "catenary":
                    raise Failure(problem)
                print(f"{problem}, so the former is left out", file=sys.stderr)
                kept.pop(entry, None)
    return kept


def best(runs: Runs, *libraries: str, eager: bool | None = None) -> Entry | None:
    """The quickest variant of these libraries."""
    among = [x for x in runs if x.library in libraries and eager in (None, x.is_eager)]
    return min(among, key=lambda entry: median(runs[entry]), default=None)


def compare(name: str, workload: Workload, options: Options) -> Runs:
    """The runs of each variant."""
    print(f" {name}", file=sys.stderr)
    jobs = {
        entry: Job("steps.measure", (*entry, workload, options.seconds))
        for entry in entries(workload)
        if options.includes(*entry)
    }
    runs = take_turns(jobs, 1, options.going_on)  # `torch.compile` needs a C++ compiler, for one
    if best(runs, "catenary", eager=False) is None:
        raise Failure(f"{name}: no compiled variant of catenary ran")
    runs = agreeing(name, runs)
    contenders = {}
    for entry in runs:
        rival = best(runs, entry.library, eager=entry.is_eager or None)
        if median(runs[entry]) <= OUTCLASSED * median(runs[rival]):
            contenders[entry] = jobs[entry]
    for entry, more in take_turns(contenders, options.rounds - 1).items():
        runs[entry] += more
    return runs


def warm_start(entry: Entry, workload: Workload, rounds: int) -> float:
    """The start-up of a variant whose code an earlier process has left in the cache."""
    with tempfile.TemporaryDirectory() as cache:
        job = Job("steps.measure", (*entry, workload, 0.0), cache=cache)
        measure(job)
        return median((measure(job) for _ in range(rounds)), "start")


def figure(runs: Runs, entry: Entry | None, key: str = "ms") -> float | None:
    return None if entry is None else median(runs[entry], key)


def leaders(runs: Runs) -> list[Entry | None]:
    """The best compiled variant of catenary, and the best of JAX and of PyTorch."""
    return [best(runs, "catenary", eager=False), best(runs, "jax"), best(runs, "torch", "opacus")]


def speed_table(results: dict[str, Runs]) -> str:
    rows = []
    for name, runs in results.items():
        times = [figure(runs, entry) for entry in leaders(runs)]
        peer = best(runs, *PEERS)
        gain = ratio(figure(runs, peer), times[0])
        rows.append([name, str(peer or "-"), *map(number, times), gain])
    libraries = ["catenary (ms)", "JAX (ms)", "PyTorch or Opacus (ms)"]
    return table(["Workload", "Fastest peer", *libraries, "Speed-up"], rows, 2)


def headline_table(results: dict[str, Runs]) -> str:
    rows = []
    for name, runs in results.items():
        ours, peer = best(runs, "catenary", eager=False), best(runs, *PEERS)
        library = LIBRARY_NAMES[peer.library] if peer else "-"
        rows.append([name, SUBJECTS[name], library, ratio(figure(runs, peer), figure(runs, ours))])
    return table(["Workload", "What it is", "Fastest peer", "Speed-up"], rows, 3)


def costs_table(results: dict[str, Runs], warm_starts: dict[str, float]) -> str:
    rows = []
    for name, runs in results.items():
        ours, jax, _ = leaders(runs)
        starts = figure(runs, ours, "start"), warm_starts[name], figure(runs, jax, "start")
        peaks = [median(runs[entry], "mb") for entry in runs if entry.library != "catenary"]
        memory = figure(runs, ours, "mb"), min(peaks, default=None)
        rows.append([name, *map(number, starts + memory)])
    header = ["Workload", "Cold start (s)", "Warm start (s)", "JAX's start (s)"]
    return table([*header, "Peak memory (MB)", "Leanest peer (MB)"], rows)


def eager_table(results: dict[str, Runs]) -> str:
    rows, ratios = [], []
    for name, runs in results.items():
        ours, theirs = (figure(runs, best(runs, x, eager=True)) for x in ("catenary", "torch"))
        if ours is not None:
            rows.append([name, number(ours), number(theirs), ratio(theirs, ours)])
            ratios += [theirs / ours] if theirs else []
    if ratios:
        rows.append(["Geometric mean", "", "", number(statistics.geometric_mean(ratios), "x")])
    return table(["Workload", "catenary (ms)", "PyTorch (ms)", "Relative speed"], rows)


def run(options: Options) -> dict[str, str]:
    results, warm_starts = {}, {}
    for name, workload in options.chosen().items():
        with options.going_on():
            runs = compare(name, workload, options)
            ours = best(runs, "catenary", eager=False)
            warm_starts[name] = warm_start(ours, workload, options.rounds)
            results[name] = runs
    if not results:
        return {}
    bars = {
        name: {LIBRARY_NAMES[x.library]: median(runs[x]) for x in leaders(runs) if x}
        for name, runs in results.items()
    }
    return {
        **charts.steps(bars, options.out),
        "headline": headline_table(results),
        "steps": speed_table(results),
        "costs": costs_table(results, warm_starts),
        "eager": eager_table(results),
    }
