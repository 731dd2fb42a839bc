"""Large programs share one arena, which is freed while a step is traced or runs eagerly."""

import gc
import weakref

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from catenary._src.compiler.capture import variant, variants
from catenary._src.compiler.cpu.runtime import arenas

X = np.random.default_rng(0).standard_normal((40, 40))


@pytest.fixture
def live(monkeypatch):
    """The large arenas that are in memory. Every arena of this file's steps counts as large."""
    found, take = weakref.WeakValueDictionary(), arenas.SharedArenas.take

    def note(self, *args):
        arena = take(self, *args)
        found[id(arena.base)] = arena.base
        return arena

    monkeypatch.setattr(arenas, "LARGE_BYTES", X.nbytes)
    monkeypatch.setattr(arenas.SharedArenas, "take", note)
    monkeypatch.setattr(arenas, "_shared", weakref.WeakValueDictionary())
    return found


def mix(x, between=lambda y: y):
    y = np.sin(x @ x)
    return np.cos(y.T @ between(y)).T @ y


def native(function, *args):
    step = ct.compile(function)
    for _ in range(3):
        step(*args)
    assert step.compilations == 1
    return step


def test_programs_share_one_arena_which_goes_with_the_last(live):
    large = np.kron(X, [[1, 2], [3, 4]])
    steps = [(native(mix, x), x) for x in (X, large)]
    for step, x in steps * 2:
        np.testing.assert_allclose(step(x), mix(x), atol=1e-9)
        assert len(live) == 1
    del steps, step
    gc.collect()
    assert not live


def test_a_step_that_a_callback_runs_has_an_arena_of_its_own(live):
    inner = native(mix, X)

    @ct.opaque
    def between(y):
        return inner(np.array(y))

    outer = native(lambda x: mix(x, between), X)
    for x in X / 2, X / 3:
        np.testing.assert_allclose(outer(x), mix(x, mix), atol=1e-8)


def test_no_arena_is_held_during_an_audit_or_an_eager_call(live, monkeypatch):
    held = []

    class Backup(variants.Backup):
        def attempt(self):
            held.append(len(live))
            return super().attempt()

    step = native(lambda x, i: F.get_item(mix(x), i).array, X, np.array([0]))
    trace = variants.trace
    monkeypatch.setattr(variants, "trace", lambda *args: held.append(len(live)) or trace(*args))
    monkeypatch.setattr(variants, "Backup", Backup)
    for _ in range(variant.FIRST_AUDIT + 1):
        np.testing.assert_allclose(step(X, np.array([1])), mix(X)[[1]], atol=1e-9)
        assert len(live) == 1
    with pytest.raises(IndexError):
        step(X, np.array([40]))
    assert held == [0, 0]
