"""Means over batches weigh examples alike."""

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary.training import StandardUpdater, Trainer, triggers
from catenary.training import extensions as X

VALUES = np.arange(11.0) ** 2


def measure(x):
    odd = x[x % 2 == 1]
    ct.report({"mean": x.mean()} | ({"odd": (odd.mean(), odd.size)} if odd.size else {}))


@pytest.mark.parametrize("size", [1, 4, 10, 11, 99])
@pytest.mark.parametrize("is_stacked", [False, True])
def test_an_evaluators_result_does_not_depend_on_the_batch_size(size, is_stacked):
    batches, options = ct.iterators.SerialIterator(VALUES, size, repeat=False), {}
    if is_stacked:
        batches = [{"x": np.array(batch)} for batch in [*batches, []]]
        options = {"converter": lambda batch, device: batch}
    evaluator = X.Evaluator(
        batches, ct.Link(), eval_func=lambda x: x.size and measure(x), **options
    )
    assert evaluator() == pytest.approx({"mean": VALUES.mean(), "odd": VALUES[1::2].mean()})


def test_logs_and_triggers_weigh_a_short_last_batch_by_its_length(tmp_path):
    def loss(x):
        ct.report({"mean": x.mean()}, model)
        return F.sum(model.W)

    model, batches = L.Linear(1, 1), ct.iterators.SerialIterator(VALUES, 5, False, False)
    updater = StandardUpdater(batches, ct.optimizers.SGD().setup(model), loss_func=loss)
    stop = triggers.EarlyStoppingTrigger(monitor="main/mean", patience=0)
    trainer = Trainer(updater, stop, tmp_path)
    best = triggers.MinValueTrigger("main/mean")
    trainer.extend(X.observe_value("step", lambda _: updater.iteration), trigger=(1, "iteration"))
    trainer.extend(log := X.LogReport())
    trainer.extend(lambda _: None, trigger=best)
    trainer.run()
    found = [log.log[0]["main/mean"], stop.best, best._best_value]
    assert found == pytest.approx([VALUES.mean()] * 3)
    assert log.log[0]["step"] == 2
