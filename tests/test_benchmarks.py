"""The harness measures what it says, and refuses results that differ. Nothing here is timed."""

import contextlib
import itertools
import shutil
import types

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import harness, page, ranks
from benchmarks.harness import Failure, Job, measure, take_turns
from benchmarks.parts import growth, steps
from benchmarks.workers import growth as growth_worker
from benchmarks.workers import in_catenary, timing
from benchmarks.workloads import MODELS, WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS | MODELS)
def test_each_workload_learns_its_batch_at_odd_sizes(name):
    workload = (WORKLOADS | MODELS)[name].scaled(width=0.1).with_loop(7)
    workload = workload.but(batch=3, dtype="float64")
    step, first_weights = in_catenary.build(workload, "eager", 0.0)
    losses = [step(*workload.data(0)) for _ in range(3)]
    assert losses[2] < losses[0]
    assert first_weights().dtype == np.float64


@pytest.mark.parametrize("fault", [{"losses": np.full(8, 1.01)}, {"movement": np.full(5, np.nan)}])
def test_results_that_differ_are_refused(fault):
    ours, jax, torch = map(steps.Entry, ["catenary", "jax", "torch"], ["eager", "jit", "eager"])
    usual = {"losses": np.ones(8), "movement": np.ones(5)}
    runs = {ours: [usual | {"losses": np.full(8, 1.0001)}], jax: [usual], torch: [usual | fault]}
    assert list(steps.agreeing("mlp", runs)) == [ours, jax]
    with pytest.raises(Failure, match="mlp: catenary eager and JAX jit differ"):
        steps.agreeing("mlp", runs | {ours: [usual | fault]})


def test_a_drift_that_fails_catenary_does_not_cost_a_peer_its_place():
    ours, jax, torch = map(steps.Entry, ["catenary", "jax", "torch"], ["eager", "jit", "eager"])
    usual = {"losses": np.ones(8), "movement": np.ones(5)}
    drifted = usual | {"movement": np.full(5, 1.03)}
    runs = {ours: [usual], jax: [usual], torch: [drifted]}
    assert steps.agreeing("mlp", runs).keys() == runs.keys()
    with pytest.raises(Failure, match="in their movement"):
        steps.agreeing("mlp", runs | {ours: [drifted]})


def test_a_worker_that_fails_shows_why():
    with pytest.raises(Failure, match="has no attribute 'absent'"):
        measure(Job("steps.absent", ()))


LOGGING_WORKER = """
import os, time
from benchmarks.workers import timing

def work(log, name, dies=False):
    def write(text):
        with open(log, "a") as file:
            file.write(text)

    def call():
        write(name)
        if dies:
            os._exit(3)
        time.sleep(0.01)
        write(name)

    return {"ms": timing.median_ms_in_turns(call, 6 * timing.TURN_SECONDS)}
"""


@pytest.fixture
def log(tmp_path, monkeypatch):
    """A file in which the worker `logging.work` marks the start and the end of each call."""
    shutil.copytree(harness.ROOT / "benchmarks", tmp_path / "benchmarks")
    (tmp_path / "benchmarks" / "workers" / "logging.py").write_text(LOGGING_WORKER)
    monkeypatch.setattr(harness, "ROOT", tmp_path)
    return tmp_path / "log"


def test_jobs_share_out_their_timings_and_never_overlap(log):
    runs = take_turns({name: Job("logging.work", (log, name)) for name in "abc"}, 1)
    assert [len(runs[name]) for name in "abc"] == [1, 1, 1]
    marks = log.read_text()
    assert marks[::2] == marks[1::2]
    # Two turns of a job may meet, but three cannot.
    stretches = [name for name, _ in itertools.groupby(marks)]
    assert all(3 <= stretches.count(name) <= 6 for name in "abc")


def test_a_job_that_dies_in_its_turn_does_not_cost_the_others(log):
    jobs = {
        "a": Job("logging.work", (log, "a", True)),
        "b": Job("logging.work", (log, "b"), copies=2),
    }
    assert list(take_turns(jobs, 1, lambda: contextlib.suppress(Failure))) == ["b"]
    with pytest.raises(Failure, match=r"a: logging\.work failed with status 3"):
        take_turns(jobs, 1)


@pytest.mark.parametrize("ms", [4, 60])
def test_quick_and_slow_jobs_weigh_the_hosts_moods_alike(ms, monkeypatch):
    """On a made-up clock, six turns in ten run at half speed, and each starts with a cold call."""
    host, slowdowns = types.SimpleNamespace(now=0.0), itertools.cycle([1, 2, 2, 1, 2])

    def begin_a_turn():
        host.slowdown, host.cold = next(slowdowns), 0.005

    def call():
        host.now, host.cold = host.now + host.cold + host.slowdown * ms / 1e3, 0

    monkeypatch.setattr(timing, "wait_for_a_turn", begin_a_turn)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: host.now))
    assert timing.median_ms_in_turns(call, 1.0) == pytest.approx(2 * ms)


def test_publishing_replaces_only_the_sections_given_in_each_page_that_has_them(tmp_path):
    pages, charts = (tmp_path / "docs" / "page.md", tmp_path / "README.md"), tmp_path / "charts"
    charts.mkdir(), pages[0].parent.mkdir()
    (charts / "a.png").write_bytes(b"picture")
    form = "top\n<!-- a -->\n{}<!-- end -->\n<!-- {} -->\n{}<!-- end -->\n"
    pages[0].write_text(form.format("old\n", "b", "kept\n"))
    pages[1].write_text(form.format("", "c", "old\n"))
    page.publish({"a": "![new](a.png)", "c": "new"}, charts, pages)
    expected = [
        form.format("\n![new](a.png)\n\n", "b", "kept\n"),
        form.format("\n![new](docs/a.png)\n\n", "c", "\nnew\n\n"),
    ]
    assert [path.read_text() for path in pages] == expected
    assert (tmp_path / "docs" / "a.png").read_bytes() == b"picture"
    with pytest.raises(ValueError, match="no page has a section 'd'"):
        page.publish({"b": "", "d": ""}, charts, pages)
    assert [path.read_text() for path in pages] == expected


@pytest.mark.parametrize(
    "arguments", ["stpes", "--rounds 0", "--batch -1", "trainer", "--publish --width 2"]
)
def test_bad_options(arguments, capsys):
    with pytest.raises(SystemExit):
        command.parse(arguments.split())
    assert "error:" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "workload", "rows"),
    [
        ("steps scaling product overhead clipping", "mlp", 5),
        ("models", "batch_norm", 1),
        ("monitor", "cnn", 2),
        ("distributed", "cnn", 1),
    ],
)
def test_a_small_run_fills_sections_of_the_pages(parts, workload, rows, tmp_path, capsys):
    if parts == "distributed" and ranks.MPIEXEC is None:
        pytest.skip("the mpich package, which has mpiexec, is not built for this platform")
    small = "--rounds 1 --seconds 0.01 --batch 0.1 --width 0.05 --skip jax torch"
    arguments = f"{parts} --workloads {workload} {small}".split()
    assert command.main([*arguments, "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    names = [line[3:] for line in printed.splitlines() if line.startswith("## ")]
    assert set(names) >= set(parts.split())
    pages = "".join(path.read_text("utf-8") for path in page.PAGES)
    assert all(f"<!-- {name} -->" in pages for name in names)
    assert printed.count(f"\n| {workload}") == rows


@pytest.mark.slow
def test_the_growth_part_compares_each_size_with_eager_code(tmp_path, capsys, monkeypatch):
    assert growth.SIZES.keys() == growth_worker.CASES.keys()
    monkeypatch.setattr(growth, "SIZES", {"lstm": (2, 3), "parameters": (4,)})
    assert command.main(["growth", "--out", str(tmp_path)]) == 0
    rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert rows == [["| lstm", "2"], ["| lstm", "3"], ["| parameters", "4"]]
    assert "<!-- growth -->" in page.PAGES[0].read_text("utf-8")
