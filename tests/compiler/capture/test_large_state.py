"""The traces of a large model leave its arrays unwritten, so they need no copies to undo them."""

import numpy as np
import pytest

import catenary as ct
from catenary._src.compiler.capture.effects import snapshot
from catenary._src.compiler.trace import undo_log
from tests.compiler.capture.twins import (
    Net,
    assert_same,
    batches,
    like_eager,
    state_of,
    training_step,
    warnings_like_eager,
)


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(snapshot, "LARGE_STATE_BYTES", 1)


def trainer():
    model = Net()
    optimizer = ct.optimizers.Adam().setup(model)
    return optimizer, training_step(model, optimizer)


def test_no_call_after_the_first_copies_the_weights_or_the_optimizers_state(monkeypatch):
    optimizer, function = trainer()
    step, copied, copy = ct.compile(function), [], undo_log._copy
    step(*next(batches(1)))
    monkeypatch.setattr(undo_log, "_copy", lambda x: (copied.append(x.shape), copy(x))[1])
    for batch in batches(20):
        step(*batch)
    assert step.compilations == 1 and copied
    assert optimizer.target.hidden.W.shape not in copied


def test_a_step_that_reads_its_updated_weights_gives_the_eager_results():
    def scenario(wrap):
        optimizer, function = trainer()
        step = wrap(lambda *batch: (function(*batch), optimizer.target.out.W.array.sum()))
        for batch in batches(20):
            yield step(*batch), state_of(optimizer)

    like_eager(scenario, compilations=1)


def test_printing_the_updated_weights_shows_their_true_values(capsys):
    def scenario(wrap):
        optimizer, function = trainer()
        step = wrap(lambda *batch: (function(*batch), print(optimizer.target.out.W.array.sum())))
        for batch in batches(5):
            yield step(*batch), state_of(optimizer), float(capsys.readouterr().out)

    warnings_like_eager(scenario)


def test_a_constant_that_is_written_is_read_back():
    def scenario(wrap):
        weight = ct.Parameter(np.ones(3))

        @wrap
        def step(x):
            weight.array += x
            weight.array[...] = 5
            return x * float(weight.array[0])

        for i in range(5):
            yield step(np.full(3, i + 1.0))

    like_eager(scenario, compilations=1)


@pytest.mark.parametrize("calls", [1, 2])
def test_an_error_after_the_update_changes_nothing(calls):
    optimizer, function = trainer()
    step = ct.compile(lambda x, t, rows: (function(x, t), x[rows]))
    batch = next(batches(1))
    for _ in range(calls):
        step(*batch, np.array([0]))
    before = state_of(optimizer)
    with pytest.raises(IndexError):
        step(*batch, np.array([999]))
    assert_same(state_of(optimizer), before)
