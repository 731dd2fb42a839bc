"""Looking at batches, leaving loops, and a `dataset_size` that is not exact."""

import numpy as np
import pytest

import catenary as ct
import catenary.links as L
from catenary.privacy import BudgetExhausted, epsilon_for
from tests.privacy.reference import private

pytestmark = pytest.mark.usefixtures("loop_only")
DATA = np.linspace(-1, 1, 200, dtype="f")[:, None]
each_form = pytest.mark.parametrize(
    "prepared", [lambda x: x, lambda x: 2 * x], ids=["as", "scaled"]
)


def small(**settings):
    defaults = {"noise_multiplier": 2.0, "batch_size": 10, "dataset_size": 200, "seed": 0}
    return private(L.Linear(1, 1), **defaults | settings)


def train(optimizer, batches, prepared=lambda x: x):
    for x in batches:
        optimizer.update(optimizer.target, prepared(x))


def spent(steps):
    return epsilon_for(2.0, 1e-5, batch_size=10, dataset_size=200, steps=steps)


@pytest.mark.parametrize(("prepared", "most"), [(lambda x: x, 12), (lambda x: 2 * x, 13)])
def test_batches_of_an_abandoned_loop_cost_nothing(prepared, most):
    """A scaled batch is known only by its length, which an abandoned one may share."""
    optimizer = small()
    next(optimizer.batches(DATA))
    list(optimizer.batches(DATA, 50))
    for _ in range(3):
        for step, x in enumerate(optimizer.batches(DATA)):
            if step == 4:
                break
            next(optimizer.iterator(DATA))
            train(optimizer, [x], prepared)
    assert spent(12) <= optimizer.epsilon(1e-5) <= spent(most)


@each_form
def test_a_skipped_batch_is_charged_as_a_step(prepared):
    optimizer = small()
    batches = optimizer.batches(DATA, 12)
    next(batches)
    train(optimizer, (x for step, x in enumerate(batches) if step % 5 in (0, 1)), prepared)
    assert optimizer.t == 5 and optimizer.epsilon(1e-5) == spent(12)
    assert optimizer.epsilon(1e-5, assume_poisson=True) == spent(5)


@each_form
def test_two_streams_may_take_turns(prepared):
    optimizer = small()
    for pair in zip(optimizer.batches(DATA, 6), optimizer.batches(DATA, 6), strict=True):
        train(optimizer, pair, prepared)
    assert optimizer.epsilon(1e-5) == spent(12)


def test_skipping_by_length_ends_the_accounting():
    optimizer = small()
    train(optimizer, (x for x in optimizer.batches(DATA, 200) if len(x) <= 10))
    with pytest.raises(RuntimeError, match="skipped for their lengths"):
        optimizer.epsilon(1e-5)


def test_batches_that_were_only_looked_at_do_not_vouch_for_other_data():
    optimizer = small()
    list(optimizer.batches(DATA, 100))
    train(optimizer, [DATA[:10]] * 5)
    with pytest.raises(RuntimeError, match="had 10 examples"):
        optimizer.epsilon(1e-5)


def test_a_budget_covers_skipped_batches_and_outlasts_abandoned_ones():
    budget = (spent(10) + spent(11)) / 2, 1e-5
    optimizer = small(budget=budget)
    assert len(list(optimizer.batches(DATA))) == 10
    batches = optimizer.batches(DATA)
    next(batches)
    train(optimizer, batches)
    assert optimizer.t == 9 and optimizer.is_exhausted
    optimizer = small(budget=budget)
    iterator = optimizer.iterator(DATA)
    with pytest.raises(BudgetExhausted, match="skip no batch"):
        train(optimizer, [np.array([next(iterator) for _ in range(15)][-1])])
    assert optimizer.t == 0


@pytest.mark.parametrize("size", [181, 199, 220])
def test_a_rounded_size_sets_the_rate_and_the_epochs(size):
    optimizer = small()
    iterator, counts = optimizer.iterator(np.arange(size)), np.zeros(size)
    for _ in range(2000):
        counts[next(iterator)] += 1
    assert iterator.epoch_detail == 100 and counts.min() > 50
    assert counts.mean() == pytest.approx(100, abs=2.5)


@pytest.mark.parametrize("size", [0, 179, 221, 2000])
def test_a_size_that_is_far_off_is_refused(size):
    with pytest.raises(ValueError, match=f"{size} examples, but dataset_size is 200"):
        small().batches(np.arange(size))


def test_a_trainer_that_goes_on_after_an_error_repeats_the_batch(tmp_path):
    def run(failures):
        optimizer = small()

        def converter(batch, device):
            if optimizer.t == 2 and failures:
                raise failures.pop()
            return ct.dataset.concat_examples(batch)

        updater = ct.training.StandardUpdater(optimizer.iterator(DATA), optimizer, converter)
        trainer = ct.training.Trainer(updater, (3, "iteration"), tmp_path)
        while failures:
            with pytest.raises((OSError, KeyboardInterrupt)):
                trainer.run(show_loop_exception_msg=False)
        trainer.run()
        return optimizer.target.W.grad.item(), optimizer.epsilon(1e-5)

    assert run([OSError(), KeyboardInterrupt()]) == run([])


@each_form
@pytest.mark.parametrize(("size", "least"), [(1, 1), (10, 11)])
def test_dropping_batches_by_length_across_calls_ends_the_accounting(size, least, prepared):
    optimizer = small(batch_size=size)
    next(optimizer.batches(DATA))
    batches = (next(optimizer.batches(DATA)) for _ in range(60 if size == 1 else 300))
    train(optimizer, (x for x in batches if len(x) >= least), prepared)
    with pytest.raises(RuntimeError, match="skipped for their lengths"):
        optimizer.epsilon(1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_look_before_every_tiny_batch_costs_nothing(seed):
    optimizer = small(batch_size=1, seed=seed)
    for _ in range(100):
        next(optimizer.batches(DATA))
        train(optimizer, optimizer.batches(DATA, 1))
    assert optimizer.epsilon(1e-5) == epsilon_for(
        2, 1e-5, batch_size=1, dataset_size=200, steps=100
    )


@each_form
def test_a_batch_of_the_same_length_does_not_vouch_for_a_repeat(prepared):
    optimizer = small()
    batches = [prepared(x) for x in optimizer.batches(DATA, 60)]
    last = next(i for i in range(59) if len(batches[i]) == len(batches[i + 1]))
    train(optimizer, [*batches[: last + 1], batches[last]])
    with pytest.raises(RuntimeError, match="an earlier update had the same batch"):
        optimizer.epsilon(1e-5)


def test_a_buffer_that_is_filled_anew_is_no_repeat():
    optimizer, buffers = small(), {}

    def buffered(x):
        return np.multiply(x, 2, out=buffers.setdefault(len(x), np.empty_like(x)))

    train(optimizer, optimizer.batches(DATA, 30), buffered)
    assert len(buffers) < 30 and optimizer.epsilon(1e-5) == spent(30)
