"""Counting and explaining compilations, the caches, the switches, threads and processes."""

import concurrent.futures
import copy
import functools
import gc
import io
import itertools
import multiprocessing
import os
import queue
import threading
import weakref

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.base.modes import using_modes
from catenary._src.compiler.capture import variants
from catenary._src.compiler.capture.variant import FIRST_AUDIT
from catenary._src.compiler.cpu import target
from catenary._src.compiler.cpu.runtime import jit
from catenary._src.compiler.trace.recording import Recording
from tests.compiler.capture.twins import (
    SETTLE,
    Net,
    assert_same,
    batches,
    hidden,
    like_eager,
    state_of,
    training_step,
)

X = np.linspace(-1, 2, 6, dtype="f")


def settled(function, *args):
    step = ct.compile(function)
    for _ in range(SETTLE):
        step(*args)
    return step


def test_python_runs_at_most_once_a_call_and_then_ever_more_rarely():
    runs, seen = hidden(itertools.count()), []
    step = ct.compile(lambda x: (next(runs()), x + 1)[1])
    for call in range(200):
        step(X)
        seen.append(next(runs()) - call)
    assert seen[:4] == [1, 2, 3, 3]
    assert set(np.diff(seen)) == {0, 1}
    assert 4 <= seen[-1] <= 3 + 200 // 16


def test_each_compilation_has_its_reason():
    options = {"mode": "add"}
    step = settled(lambda x: x + 1 if options["mode"] == "add" else x * 2, X)
    for argument in X[:4], X[:4]:
        step(argument)
    options["mode"] = "multiply"
    for _ in range(SETTLE):
        step(X[:4])
    assert step.reasons == (
        "the first compilation",
        "args[0] changed from an array of shape (6,) and dtype float32 "
        "to an array of shape (4,) and dtype float32",
        "options['mode'] changed from 'add' to 'multiply'",
    )
    assert step.compilations == 3


def test_the_graph_can_be_printed():
    step = ct.compile(lambda x: np.tanh(x))
    with pytest.raises(RuntimeError, match="not been compiled"):
        step.graph()
    assert settled(np.tanh, X).graph().splitlines() == [
        "%0 = float32[6] input 0",
        "%1 = float32[6] tanh %0",
        "return %1",
    ]


def test_a_step_that_keeps_recompiling_warns_once_and_runs_eagerly():
    step = ct.compile(lambda x: x.sum())
    with pytest.warns(ct.CompileWarning, match=r"args\[0\] changed .* shape") as caught:
        for n in range(1, 60):
            assert [step(np.ones(n)) for _ in range(3)] == [n] * 3
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert step.compilations <= variants.BUDGET


def test_a_side_effect_that_cannot_be_replayed_still_happens():
    calls = []
    step = ct.compile(lambda x: (calls.append("call"), x + 1)[1])
    with pytest.warns(ct.CompileWarning, match="calls changed from a list"):
        for _ in range(40):
            assert_same(step(X), X + 1)
    assert len(calls) == 40


def test_the_least_recently_used_variant_is_dropped(monkeypatch):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 2)
    step = ct.compile(lambda x: x.sum())
    counts = []
    for n in 2, 3, 2, 4, 2, 3:
        assert [step(np.ones(n)) for _ in range(3)] == [n] * 3
        counts.append(step.compilations)
    assert counts == [1, 2, 2, 3, 3, 4]


def test_a_dropped_step_lets_its_model_go():
    model = Net()
    step = settled(training_step(model, ct.optimizers.Adam().setup(model)), *next(batches(1)))
    alive = weakref.ref(model), weakref.ref(model.out.W.array)
    del model, step
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def _plain(optimizer, loss):
    return ct.compile(lambda x, t: optimizer.update(loss, x, t))


def _monitored(optimizer, loss):
    optimizer.add_hook(ct.optimizer_hooks.GradientMonitor())
    optimizer.add_hook(ct.optimizer_hooks.AutoClip())
    return _plain(optimizer, loss)


def _mapped(optimizer, loss):
    return _plain(optimizer, lambda x, t: F.sum(ct.func.vmap(loss)(x[:, None], t[:, None])))


def _private(optimizer, loss):
    settings = {"max_norm": 1.0, "noise_multiplier": 1.0, "batch_size": 4, "dataset_size": 40}
    return functools.partial(ct.privacy.PrivateOptimizer(optimizer, **settings).update, loss)


@pytest.mark.parametrize("make", [_plain, _monitored, _mapped, _private])
def test_a_retrace_leaves_no_arrays_to_the_cycle_collector(make):
    model = L.Classifier(ct.Sequential(L.Linear(3, 5), F.tanh, F.dropout, L.Linear(5, 2)))
    step, reporter = make(ct.optimizers.Adam().setup(model), model), ct.Reporter()
    reporter.add_observer("main", model)
    x, t = np.ones((4, 3), "f"), np.zeros(4, "i")

    def recordings_after(calls):
        for _ in range(calls):
            with reporter.scope({}):
                step(x, t)
        return sum(type(each) is Recording for each in gc.get_objects())

    recordings_after(SETTLE)
    gc.collect()
    gc.disable()
    try:
        assert recordings_after(0) == recordings_after(4 * FIRST_AUDIT)
    finally:
        gc.enable()


def test_a_step_can_be_copied():
    twin = copy.deepcopy(settled(np.tanh, X))
    assert twin.compilations == 0
    assert_same(twin(X), np.tanh(X))


def test_compilation_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("CATENARY_COMPILE", "0")
    assert settled(lambda x: x[x > 0], X).compilations == 0
    monkeypatch.setenv("CATENARY_COMPILE", "maybe")
    with pytest.raises(ValueError, match="CATENARY_COMPILE"):
        ct.compile(np.tanh)(X)


def test_the_disk_cache_is_used_and_mended(monkeypatch, tmp_path):
    settled(np.exp, X)  # the thread pool has code of its own
    monkeypatch.setenv("CATENARY_CACHE_DIR", str(tmp_path))
    builds, build = [], jit.compile_module
    monkeypatch.setattr(jit, "compile_module", lambda *args: builds.append(1) or build(*args))

    def run():
        step = settled(lambda x: x * 3 + 1, X)
        assert_same(step(X), X * 3 + 1, rtol=1e-6, atol=1e-6)
        return step.compilations, len(builds)

    assert [run(), run()] == [(1, 1), (1, 1)]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-20])
    assert [run(), run()] == [(1, 2), (1, 2)]


def wide_training(wrap):
    model = Net()
    optimizer = ct.optimizers.Adam(0.01).setup(model)
    optimizer.add_hook(ct.optimizer_hooks.GradientClipping(0.1))
    step = wrap(training_step(model, optimizer))
    for batch in batches(SETTLE + 1, rows=20_011):
        yield step(*batch), state_of(optimizer)


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    results = []
    for threads in "1", "2", "3":
        monkeypatch.setenv("CATENARY_NUM_THREADS", threads)
        np.random.seed(0)
        results.append(list(wide_training(ct.compile)))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@pytest.mark.skipif("avx2" not in target.host().enabled, reason="needs AVX2")
def test_a_training_step_runs_on_avx2_alone(monkeypatch):
    monkeypatch.setenv("CATENARY_TARGET", "avx2")
    like_eager(wide_training, compilations=1)


def test_threads_share_a_step():
    model = Net()
    data = [x for x, _ in batches(64, rows=300)]
    expected = [model(x).array for x in data]
    forward = ct.compile(lambda x: model(x))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(forward, data * 3)), expected * 3, rtol=1e-4, atol=1e-5)
    assert forward.compilations == 1


def test_threads_that_share_a_training_step_lose_no_update():
    model = Net()
    optimizer = ct.optimizers.Adam().setup(model)
    step = ct.compile(training_step(model, optimizer))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda batch: step(*batch), batches(100)))
    assert (optimizer.t, model.out.W.update_rule.t, step.compilations) == (100, 100, 1)


def test_another_thread_may_use_the_model_while_it_is_traced():
    model = Net()
    x, _ = next(batches(1))
    expected, seen = model(x).array, []
    intrusions = hidden(io.StringIO("01"))
    go, done = hidden(queue.SimpleQueue()), hidden(queue.SimpleQueue())
    intruder = threading.Thread(
        target=lambda: done().put(go().get() and seen.append(model(x).array))
    )
    intruder.start()

    @ct.compile
    def step(x):
        if intrusions().read(1) == "1":
            go().put(True), done().get()
        return F.sum(model(x))

    for _ in range(SETTLE):
        assert_same(step(x), expected.sum(), rtol=1e-5)
    assert type(seen[0]) is np.ndarray
    assert_same(seen, [expected])
    assert step.compilations == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_step_works_after_fork():
    model = Net()
    x, _ = next(batches(1, rows=20_000))
    forward = settled(lambda x: model(x), x)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()

    def child():
        sender.send((forward(x).array, settled(np.exp, X)(X)))

    process = context.Process(target=child)
    process.start()
    assert receiver.poll(60)
    assert_same(receiver.recv(), (forward(x).array, np.exp(X)), rtol=1e-6)
    process.join()
    assert process.exitcode == 0


def test_a_repeatable_run_does_not_depend_on_where_it_was_restarted():
    def run(restart):
        np.random.seed(0)
        model = Net()
        optimizer = ct.optimizers.Adam().setup(model)
        for i, batch in enumerate(batches(8, rows=64)):
            if i in (0, restart):
                step = ct.compile(training_step(model, optimizer))
            with using_modes(is_repeatable=True):
                step(*batch)
        assert step.compilations == 1
        return state_of(optimizer)

    assert_same(run(restart=5), run(restart=None))


def test_a_step_that_starts_with_many_skipped_calls_compiles_in_the_end():
    model = Net()
    optimizer = ct.optimizers.SGD().setup(model)
    optimizer.add_hook(ct.optimizer_hooks.GradientClipping(1.0, nonfinite="skip"))
    step = ct.compile(training_step(model, optimizer))
    x, t = next(batches(1))
    with pytest.warns(ct.CompileWarning), np.errstate(invalid="ignore"):
        for _ in range(variants.BUDGET + 2):
            step(x * np.float32("nan"), t)
    for _ in range(variants.CALLS_PER_TRACE + SETTLE):
        step(x, t)
    assert step.compilations == 1
