"""Finding, guarding and backing up a model's state take work in proportion to its size."""

import collections
import sys

import numpy as np
import pytest

import catenary as ct
import catenary.links as L
from catenary._src.compiler.capture.discovery.discovery import discover
from catenary._src.compiler.capture.effects.snapshot import Backup
from catenary._src.compiler.capture.guards import guards
from tests.compiler.capture.twins import SETTLE, Net, batches, like_eager, state_of, training_step


def work_for(layers, monkeypatch):
    """Count the lines of Python that are run, and those that are generated for the guard."""
    model = ct.ChainList(*[L.Linear(1, 1) for _ in range(layers)])
    optimizer = ct.optimizers.Adam().setup(model)
    call, work, define = (lambda: optimizer.update(), (), {}), collections.Counter(), guards.define

    def count(frame, event, _):
        work["run"] += 1
        return count

    def counting(lines, constants):
        work["generated"] += len(lines)
        return define(lines, constants)

    previous = sys.gettrace()
    with monkeypatch.context() as patcher:
        patcher.setattr(guards, "define", counting)
        sys.settrace(count)
        try:
            layout, values = discover(call, (), is_lazy=True)
            assert guards.compile_guard(layout)(call) is not None
            assert not guards.differences(layout, layout)
            assert not list(Backup(layout, values).bindings.changes())
        finally:
            sys.settrace(previous)
    return work


def test_the_work_is_linear_and_the_guard_has_a_fixed_length(monkeypatch):
    monkeypatch.setattr(guards, "MAX_UNROLLED", 100)
    _, small, large = (work_for(layers, monkeypatch) for layers in (1, 6, 60))
    assert large["run"] < 10.5 * small["run"]
    assert large["generated"] == small["generated"]


CHANGES = {
    "a number": lambda model, _: setattr(model, "gain", 2.0),
    "a frozen layer": lambda model, _: model.hidden.disable_update(),
    "a new hook": lambda _, optimizer: optimizer.add_hook(ct.optimizer_hooks.WeightDecay(0.5)),
    "shared memory": lambda model, _: setattr(model, "second", model.first),
    "separate memory": lambda model, _: setattr(model, "third", model.first.copy()),
    "an item": lambda model, _: model.scales.reverse(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_guard_of_loops_sees_each_kind_of_change(name, monkeypatch):
    monkeypatch.setattr(guards, "MAX_UNROLLED", 0)

    def scenario(wrap):
        model, (x, t) = Net(), next(batches(1))
        model.first, model.second, model.scales = np.ones(1, "f"), np.ones(1, "f"), [*range(99)]
        model.third = model.first
        optimizer = ct.optimizers.SGD(0.1).setup(model)
        train = training_step(model, optimizer)

        @wrap
        def step(i):
            model.first += 1
            return train(x, t) + model.second + 2 * model.third + model.scales[i]

        yield [step(i) for i in range(SETTLE + 2)]
        CHANGES[name](model, optimizer)
        yield [step(i) for i in range(SETTLE)], state_of(optimizer)

    like_eager(scenario)
