"""Runs with several optimizers, state of their own or changing layers, against unbroken ones."""

import copy
import pickle

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary.iterators import SerialIterator
from catenary.serializers import load_npz, save_npz
from catenary.training import StandardUpdater, Trainer, triggers
from catenary.training import extensions as X
from tests.training.test_interrupted import Fault

DATA = np.random.default_rng(0).normal(size=(12, 3)).astype("f")


class Net(ct.Chain):
    def __init__(self):
        np.random.seed(0)
        super().__init__(body=ct.Sequential(L.Linear(3, 3)), head=L.Linear(3, 3))

    def forward(self, x):
        return F.mean((self.head(F.tanh(self.body(x))) - 1) ** 2)


def trainer_of(model, out, fault=None, compile=False):
    def loss(x):
        value = model(x)
        fault.visit("loss")
        return value

    optimizer = ct.optimizers.Adam(0.01).setup(model)
    batches = SerialIterator(DATA, 4)
    updater = StandardUpdater(batches, optimizer, loss_func=fault and loss, compile=compile)
    trainer = Trainer(updater, (6, "iteration"), out)
    trainer.extend(X.snapshot(), trigger=(2, "iteration"))
    return trainer


def final_values(trainer):
    trainer.run()
    saved = ct.serializers.DictionarySerializer()
    for name, optimizer in trainer.updater.get_all_optimizers().items():
        optimizer.target.serialize(saved[name])
    return {key: value.tolist() for key, value in saved.target.items()}


def require_gradients(link, flag):
    for parameter in link.params():
        parameter.requires_grad = flag


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("starts_frozen", [False, True])
@pytest.mark.parametrize(
    "switch", [require_gradients, lambda x, on: x.enable_update() if on else x.disable_update()]
)
def test_freezing_and_thawing_survive_snapshots(tmp_path, switch, starts_frozen, compile):
    def build():
        switch((model := Net()).body, not starts_frozen)
        trainer = trainer_of(model, tmp_path, compile=compile)
        once = triggers.ManualScheduleTrigger(1, "iteration")
        trainer.extend(lambda _: switch(model.body, starts_frozen), trigger=once)
        return trainer

    expected = final_values(build())
    for name in "snapshot_iter_2", "snapshot_iter_4":  # the first resumed run writes the second
        load_npz(tmp_path / name, resumed := build())
        assert final_values(resumed) == expected


def test_a_layer_that_only_the_new_run_freezes_stays_frozen(tmp_path):
    trainer_of(Net(), tmp_path).run()
    (model := Net()).body.disable_update()
    load_npz(tmp_path / "snapshot_iter_2", resumed := trainer_of(model, tmp_path))
    loaded = model.body[0].W.array.copy()
    resumed.run()
    assert (model.body[0].W.array == loaded).all()


class Remembering(Net):
    """It carries state in each form that a user may choose."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = np.full(3, scale, "f")
        self.reset_state()

    def reset_state(self):
        self.array, self.pair, self.listed, self.named, self.count = None, None, [None], {}, 0
        self.total = np.zeros((4, 3), "f")

    def forward(self, x):
        self.count += 1
        x = x * self.scale / self.count + self.total
        if self.array is not None:
            x = x + self.array + self.pair[0] + self.listed[0] + self.named["h"] + self.named[1]
        h = F.tanh(self.body(x)).array
        self.total += h
        self.array, self.pair, self.listed[0] = h, (ct.Variable(h / 2), None), ct.Variable(h / 3)
        self.named.update({"h": ct.Variable(h / 4), 1: h / 5})
        return super().forward(x)


def test_recurrent_state_in_any_form_survives_a_snapshot(tmp_path):
    expected = final_values(trainer_of(Remembering(), tmp_path))
    load_npz(tmp_path / "snapshot_iter_2", resumed := trainer_of(Remembering(), tmp_path))
    assert final_values(resumed) == expected
    load_npz(tmp_path / "snapshot_iter_2", trainer_of(other := Remembering(2), tmp_path))
    assert other.scale.tolist() == [2, 2, 2]


@pytest.mark.parametrize("count", [1, 3])
def test_recurrent_state_in_any_form_goes_back_after_an_error(tmp_path, count):
    expected = final_values(trainer_of(Remembering(), tmp_path))
    trainer = trainer_of(Remembering(), tmp_path, Fault("loss", count))
    with pytest.raises(OSError, match="away"):
        trainer.run(False)
    assert final_values(trainer) == expected


def test_the_statistics_of_a_late_layer_go_back_after_an_error(tmp_path):
    def build(fault):
        trainer = trainer_of(model := Net(), tmp_path, fault)
        once = triggers.ManualScheduleTrigger(2, "iteration")
        trainer.extend(lambda _: model.body.append(L.BatchNormalization(3)), trigger=once)
        return trainer

    expected = final_values(build(Fault()))
    with pytest.raises(OSError, match="away"):
        (trainer := build(Fault("loss", 3))).run(False)
    assert final_values(trainer) == expected


def alternating(out, faults, compile=False):
    """Two steps of one optimizer and then one of another, as for a critic and a generator."""
    model = Net()
    first, second = ct.optimizers.Adam(0.01).setup(model), ct.optimizers.SGD().setup(model.head)
    steps = [lambda x, each=each: each.update(model, x) for each in (first, second)]
    critic, generator = map(ct.compile, steps) if compile else steps

    class Alternating(StandardUpdater):
        def update_core(self):
            for step in critic, critic, generator:
                batch = np.stack(self.get_iterator("main").next())
                for fault in faults:
                    fault.visit("step")
                step(batch)

    updater = Alternating(SerialIterator(DATA, 4), {"main": first, "second": second})
    return Trainer(updater, (5, "iteration"), out)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("counts", [[2], [11], [12], [11, 13], [12, 12], [12, 13]])
def test_an_error_between_steps_makes_none_of_them_happen_twice(tmp_path, counts, compile):
    expected = final_values(alternating(tmp_path, [], compile))
    trainer = alternating(tmp_path, [Fault("step", count) for count in counts], compile)
    for _ in counts:
        with pytest.raises(OSError, match="away"):
            trainer.run(False)
    save_npz(tmp_path / "broken", trainer)
    assert final_values(trainer) == expected
    load_npz(tmp_path / "broken", resumed := alternating(tmp_path, [], compile))
    assert final_values(resumed) == expected


def test_steps_outside_the_trainer_are_never_passed_over(tmp_path):
    with pytest.raises(OSError, match="away"):
        (trainer := alternating(tmp_path, [Fault("step", 3)])).run(False)
    optimizer = trainer.updater.get_optimizer("main")
    optimizer.update(optimizer.target, DATA)
    assert optimizer.t == 3


COPIES = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


@pytest.mark.parametrize("duplicate", COPIES)
def test_an_optimizer_keeps_its_state_when_its_target_is_replaced_by_a_copy(duplicate):
    def weights(replace):
        optimizer = ct.optimizers.Adam(0.1).setup(Net())
        for batch in np.split(DATA, 3):
            optimizer.update(optimizer.target, batch)
            optimizer.target = replace(optimizer.target)
        return [parameter.array.tolist() for parameter in optimizer.target.params()]

    assert weights(duplicate) == weights(lambda model: model)


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_of_a_trainer_runs_and_reports(tmp_path, duplicate):
    model = L.Classifier(L.Linear(3, 2))
    batches = SerialIterator([(x, np.int32(x[0] > 0)) for x in DATA], 4, shuffle=False)
    updater = StandardUpdater(batches, ct.optimizers.Adam().setup(model))
    trainer = Trainer(updater, (2, "epoch"), tmp_path, [X.LogReport(), X.snapshot(n_retains=1)])
    twin = duplicate(trainer)
    twin.out = tmp_path / "twin"
    assert final_values(twin) == final_values(trainer)
    logs = [each.get_extension("LogReport").log for each in (twin, trainer)]
    assert logs[0][-1]["main/loss"] == logs[1][-1]["main/loss"]
    assert sorted(path.name for path in twin.out.iterdir()) == ["log", "snapshot_iter_6"]
