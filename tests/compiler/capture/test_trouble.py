"""Steps that stay eager say why; and interruptions, shortages and odd names do no harm."""

import contextlib
import itertools
import random
import re
import shutil
import signal
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.compiler import backends
from catenary._src.compiler.capture import trace_lock, variants
from catenary._src.compiler.cpu import program
from catenary._src.compiler.cpu.runtime import arenas, jit, pool
from catenary.computational_graph import build_computational_graph
from tests.compiler.capture.twins import (
    SETTLE,
    Net,
    assert_same,
    batches,
    hidden,
    marked_line,
    state_of,
    training_step,
)

X = np.linspace(-1, 2, 6, dtype="f")


def only_warning(step, *args, calls=40):
    with pytest.warns(ct.CompileWarning) as caught:
        for _ in range(calls):
            step(*args)
    (warning,) = caught
    return str(warning.message)


def test_a_hook_around_the_step_is_named_once():
    step = ct.compile(lambda x: F.tanh(x))
    with ct.function_hooks.TimerHook() as hook:
        assert "the hook TimerHook" in only_warning(step, X)
    assert len(hook.call_history) == 40


def test_a_hook_on_a_link_is_named_once():
    link, hook = L.Linear(6, 1), ct.link_hooks.TimerHook()
    link.add_hook(hook)
    assert "the hook TimerHook" in only_warning(ct.compile(lambda x: link(x)), X[None])
    assert len(hook.call_history) == 40


def test_setting_up_on_every_call_is_named_once():
    def function(x):
        return L.Linear(None, 3)(x)  # here

    message = only_warning(ct.compile(function), X[None])
    assert marked_line(function).removesuffix(r"\b") + " sets up" in message


def test_a_rare_case_that_comes_to_be_the_rule_stops_the_tracing():
    runs = hidden(itertools.count())

    @ct.compile
    def step(x, i):
        next(runs())
        with contextlib.suppress(IndexError):
            return x[i]

    step(X, np.array([0])), step(X, np.array([0]))
    assert "raises IndexError" in only_warning(step, X, np.array([9]))
    assert next(runs()) == 42


def test_a_library_that_turns_a_stand_in_down_says_so():
    step = ct.compile(lambda x: memoryview(x).nbytes)
    step(X)
    with pytest.raises(ct.CompileError, match=r"test_trouble\.py:\d+ .*ct\.opaque"):
        step(X)


def test_a_step_may_wait_for_a_thread_that_calls_another(monkeypatch):
    monkeypatch.setattr(trace_lock, "TIMEOUT_SECONDS", 0.01)
    inner, results = ct.compile(lambda x: x + 1), []

    @ct.compile
    def outer():
        worker = threading.Thread(target=lambda: results.append(inner(X)), daemon=True)
        worker.start()
        worker.join(30)
        assert not worker.is_alive()

    outer()
    assert_same(results, [X + 1])


def trainer():
    np.random.seed(0)
    model = Net()
    model.hidden.W.initialize((6, 4))
    optimizer = ct.optimizers.Adam().setup(model)
    return optimizer, training_step(model, optimizer)


@contextlib.contextmanager
def ctrl_c_at(event):
    """Send SIGINT at one call or return in the compiler's front, and yield their running count."""
    events = itertools.count()

    def profile(frame, *_):
        name = frame.f_code.co_filename.replace("\\", "/")
        if ("compiler/capture" in name or name == "<catenary>") and next(events) == event:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(profile)
    try:
        yield events
    finally:
        sys.setprofile(None)
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


@pytest.mark.parametrize(("call", "tries"), [(0, 6), (1, 12), (2, 12), (3, 25)])
def test_ctrl_c_leaves_the_step_done_or_undone(call, tries):
    batch = next(batches(1))
    optimizer, function = trainer()
    function(*batch)  # so that there is state to compare
    expected = [state_of(optimizer)]
    expected += [(function(*batch), state_of(optimizer))[1] for _ in range(call + 2)]

    def settled():
        optimizer, function = trainer()
        function(*batch)
        step = ct.compile(function)
        for _ in range(call):
            step(*batch)
        return optimizer, step

    _, step = settled()
    with ctrl_c_at(None) as events:
        step(*batch)
    outcomes = set()
    for event in np.linspace(0, next(events) - 1, tries).astype(int):
        optimizer, step = settled()
        with contextlib.suppress(KeyboardInterrupt), ctrl_c_at(event):
            step(*batch)
        done = optimizer.t - 1
        outcomes.add(done)
        assert_same(state_of(optimizer), expected[done], rtol=1e-3, atol=1e-6)
        step(*batch)
        assert_same(state_of(optimizer), expected[done + 1], rtol=1e-3, atol=1e-6)
    assert outcomes == {call, call + 1}


@pytest.mark.parametrize("calls", [0, 1, 2])
def test_ctrl_c_in_the_steps_own_code_stops_it_at_once_and_undoes_it(calls):
    optimizer, function = trainer()
    batch, went_on = next(batches(1)), itertools.count()
    function(*batch)

    @ct.compile
    def step(is_interrupted):
        function(*batch)
        if is_interrupted:
            signal.raise_signal(signal.SIGINT)
            next(went_on)

    for _ in range(calls):
        step(False)
    before = state_of(optimizer)
    with pytest.raises(KeyboardInterrupt), ctrl_c_at(None):
        step(True)
    assert_same(state_of(optimizer), before)
    assert next(went_on) == 0


@pytest.mark.parametrize(
    ("calls", "place"),
    [(1, (variants, "Variant")), (2, (backends, "Compilation")), (2, (program, "Program"))],
)
def test_a_lack_of_memory_while_compiling_changes_nothing(calls, place, monkeypatch):
    optimizer, function = trainer()
    step, batch = ct.compile(function), next(batches(1))
    for _ in range(calls):
        step(*batch)
    before = state_of(optimizer)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(*place, lambda *_, **__: np.empty(2**60, np.uint8))
        step(*batch)
    assert_same(state_of(optimizer), before)
    for _ in range(SETTLE):
        step(*batch)
    assert (optimizer.t, step.compilations) == (calls + SETTLE, 1)


@pytest.mark.parametrize("fails", ["nothing", "the step", "LLVM"])
def test_llvm_works_during_the_second_trace_and_never_outlives_it(fails, monkeypatch, tmp_path):
    pool.lease(1)  # the thread pool has code of its own
    monkeypatch.setenv("CATENARY_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CATENARY_NUM_THREADS", "2")
    optimizer, function = trainer()
    step, batch = ct.compile(function), next(batches(1))
    for _ in range(2):
        step(*batch)
    before, compile_module, trace = state_of(optimizer), jit.compile_module, variants.trace
    met, threads = threading.Barrier(2, timeout=60), []

    def compiling(*args):
        threads.append(threading.current_thread())
        if len(threads) == 1:
            met.wait()
        return compile_module(*args) if fails != "LLVM" else np.empty(2**60, np.uint8)

    def tracing(*args):
        met.wait()
        return trace(*args) if fails != "the step" else np.empty(2**60, np.uint8)

    with monkeypatch.context() as patch:
        patch.setattr(jit, "compile_module", compiling)
        patch.setattr(variants, "trace", tracing)
        if fails == "nothing":
            step(*batch)
        else:
            with pytest.raises(MemoryError):
                step(*batch)
            assert_same(state_of(optimizer), before)
    assert not threads[0].is_alive()
    assert len(threads) == 1 or fails == "LLVM"
    if fails == "the step":  # its code is kept for the next call
        monkeypatch.setattr(jit, "compile_module", None)
    step(*batch)
    assert (optimizer.t, step.compilations) == (3 + (fails == "nothing"), 1)


def test_a_signal_while_waiting_for_llvm_changes_nothing(monkeypatch):
    optimizer, function = trainer()
    step, batch = ct.compile(function), next(batches(1))
    for _ in range(2):
        step(*batch)
    before = state_of(optimizer)

    @contextlib.contextmanager
    def interrupted(_):
        yield
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(backends.Compilation, "meanwhile", interrupted)
        step(*batch)
    assert_same(state_of(optimizer), before)


def test_a_failure_after_loading_spoils_neither_the_step_nor_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CATENARY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CATENARY_NUM_THREADS", "2")
    step, later = (ct.compile(lambda x: x * 3) for _ in range(2))
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(arenas, "allocate", lambda _: np.empty(2**60, np.uint8))
        for _ in range(SETTLE):
            step(X)
    shutil.rmtree(tmp_path / "cache")
    for each in step, later:
        for _ in range(SETTLE):
            np.testing.assert_array_equal(each(X), X * 3)
        assert each.compilations == 1


def test_llvms_thread_does_not_hide_a_draw_from_the_global_generator(monkeypatch, tmp_path):
    monkeypatch.setenv("CATENARY_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CATENARY_NUM_THREADS", "2")

    draw = hidden(random.random)
    step = ct.compile(lambda x: x * (draw()() < 2))

    for _ in range(2):
        step(X)
    is_traced, trace = threading.Event(), variants.trace
    monkeypatch.setattr(jit, "compile_module", lambda *_: is_traced.wait(60) and b"")
    monkeypatch.setattr(variants, "trace", lambda *args: (trace(*args), is_traced.set())[0])
    with pytest.raises(ct.CompileError, match="draws random numbers"):
        step(X)


def test_a_trace_keeps_no_more_arrays_alive_than_eager_code():
    def function(x):
        for _ in range(30):
            x = np.tanh(x) * 2 + 1
        return x

    x, step, peaks = np.ones(2**17), ct.compile(function), []
    for _ in range(2):
        tracemalloc.start()
        step(x)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 1.5 * x.nbytes  # NumPy reuses one temporary of a plain array


def test_names_never_become_code(monkeypatch, tmp_path):
    name = "odd\"]; {0} \\ \n%x = ) ' # name"
    texts, compile_module = [], jit.compile_module
    monkeypatch.setenv("CATENARY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        jit, "compile_module", lambda text, *rest: texts.append(text) or compile_module(text, *rest)
    )
    link, weights = ct.Link(), {name: 2.0}
    link.add_param(name, 6, initializer=1.0)

    def function(**arrays):
        y = F.sum(getattr(link, name) * arrays[name]) * weights[name]
        weights[name] += 1
        return {name: y}

    function.__name__ = name
    step = ct.compile(function)
    totals = [step(**{name: X})[name] for _ in range(SETTLE)]
    assert_same(totals, [X.sum() * k for k in range(2, 2 + SETTLE)], rtol=1e-5)
    assert texts and not any("odd" in text for text in texts)

    dot = build_computational_graph([F.tanh(getattr(link, name))]).dump()
    assert "odd" in dot
    assert "odd" not in re.sub(r'"(\\.|[^"\\])*"', "", dot, flags=re.DOTALL)
