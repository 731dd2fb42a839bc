"""What a private run reports and writes."""

import pickle

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary.privacy import NoisyLoss, QuantileClipping, epsilon_for
from catenary.training import extensions, triggers
from tests.privacy.reference import private, summed


def files_of_a_run(folder, size, **settings):
    """Its gradients are all zero, so with one seed only a leak can tell two data sets apart."""
    np.random.seed(0)
    rng = np.random.default_rng(size)
    rows = ct.datasets.TupleDataset(np.zeros((size, 2), "f"), rng.integers(0, 2, size, "i"))
    dataset = ct.datasets.TransformDataset(rows, lambda row: (row[0] * np.random.rand(), row[1]))

    def converter(batch, device):
        np.random.rand(len(batch))  # as an augmentation of the whole batch would
        return ct.dataset.concat_examples(batch, device)

    layers = ct.Sequential(
        F.dropout, L.Linear(2, 2, nobias=True), lambda y: y + np.arange(2.0, dtype="f")
    )
    model = L.Classifier(layers)
    settings |= {"noise_multiplier": 1, "batch_size": 20, "dataset_size": 100, "seed": 0}
    optimizer = private(model, ct.optimizers.Adam().setup(model), **settings)
    optimizer.add_hook(ct.optimizer_hooks.GradientMonitor())
    updater = ct.training.StandardUpdater(optimizer.iterator(dataset), optimizer, converter)
    trainer, each = ct.training.Trainer(updater, (6, "iteration"), folder), (1, "iteration")
    trainer.extend(extensions.ParameterStatistics(model, trigger=each))
    trainer.extend(extensions.LogReport(trigger=(4, "iteration")))
    trainer.extend(extensions.snapshot(filename="snapshot"), trigger=each, priority=1000)
    trainer.run()
    with np.load(folder / "snapshot") as saved:
        entries = {key: saved[key].tobytes() for key in saved}
    return entries | {"log": (folder / "log").read_bytes()}


def test_no_file_depends_on_the_data_except_through_the_noise(tmp_path, path):
    one, other = (files_of_a_run(tmp_path / str(size), size) for size in (95, 104))
    assert one.keys() == other.keys() and [key for key in one if one[key] != other[key]] == []


def test_exact_reports_come_on_request(tmp_path, loop_only):
    files = files_of_a_run(tmp_path, 100, reports="exact")
    assert all(name in files["log"] for name in (b"main/loss", b"main/accuracy", b"elapsed_time"))
    assert "_random_state" in files


def test_tensorboard_gets_the_noisy_loss_and_no_times(tmp_path, loop_only):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    optimizer = private(L.Linear(1, 1), noise_multiplier=1, reports=NoisyLoss(1.0))
    updater = ct.training.StandardUpdater(optimizer.iterator(np.ones((100, 1), "f")), optimizer)
    trainer = ct.training.Trainer(updater, (3, "iteration"), tmp_path)
    trainer.extend(extensions.TensorBoardReport(trigger=(1, "iteration")))
    trainer.run()
    data, written = next((tmp_path / "tensorboard").iterdir()).read_bytes(), []
    while data:  # a length and its checksum, and then an event and its checksum
        end = 12 + int.from_bytes(data[:8], "little")
        written.append(events.Event.FromString(data[12:end]))
        data = data[end + 4 :]
    points = [(event.wall_time, value.tag) for event in written for value in event.summary.value]
    assert len(points) == 6 and len({time for time, _ in points}) == 1
    assert {tag for _, tag in points} == {"epoch", "main/loss"}


def test_a_pickle_holds_neither_examples_nor_lengths(loop_only):
    def pickled(size):
        model = L.Linear(1, 1, nobias=True, initialW=0)
        optimizer = private(model, noise_multiplier=1, batch_size=50, seed=0)
        batches = optimizer.batches(np.zeros((size, 1), "f"))
        optimizer.update(model, next(batches)[3:])
        next(batches)
        return pickle.dumps(optimizer)

    assert pickled(91) == pickled(109)


def test_the_noisy_loss_is_the_clamped_sum_over_batch_size(path):
    model, reporter = L.Linear(1, 1, nobias=True, initialW=1), ct.Reporter()
    reporter.add_observer("main", model)
    optimizer = private(model, noise_multiplier=1e-9, reports=NoisyLoss(upper=5, lower=-1))

    def loss(x):
        ct.report({"secret": x}, model)
        return model(x)

    x = np.array([[0.5], [2], [-3], [1e30], [np.nan], [-np.inf]], "f")
    with reporter:
        optimizer.update(loss, x)
    assert reporter.observation == {"main/loss": pytest.approx((0.5 + 2 - 1 + 5 + 5 - 1) / 8)}
    assert optimizer.noisy_loss == reporter.observation["main/loss"]
    assert optimizer.update(loss, x[:3]).item() == pytest.approx(-0.5 / 3)
    with (stranger := ct.Reporter()):
        optimizer.update(loss, x[:0])
    assert stranger.observation == {"loss": pytest.approx(0, abs=1e-6)}


def test_the_gradient_the_count_and_the_loss_together_cost_the_noise_multiplier(loop_only):
    style, loss = QuantileClipping(rate=1.0, count_noise=1.0), NoisyLoss(2, -4, share=0.25)
    settings = {"noise_multiplier": 1, "batch_size": 50, "clipping": style, "reports": loss}
    optimizer, seen = private(L.Linear(40, 1), seed=0, **settings), []
    for _ in range(800):
        optimizer.max_norm = 1.0
        gradient = summed(optimizer, F.sum, np.zeros((0, 40), "f"))
        count, total = np.log(optimizer.max_norm) * 50, optimizer.noisy_loss * 50
        seen.append([np.mean(gradient**2), (count / 0.5) ** 2, (total / 4) ** 2])
    np.testing.assert_allclose(1 / np.mean(seen, 0), [0.5, 0.25, 0.25], rtol=0.12)
    expected = epsilon_for(1, 1e-5, batch_size=50, dataset_size=100, steps=800)
    assert optimizer.epsilon(1e-5, assume_poisson=True) == expected


@pytest.mark.parametrize(
    "settings", [{"upper": 0}, {"upper": np.inf}, {"upper": "1"}, {"upper": 1, "share": 1}]
)
def test_invalid_bounds_are_named(settings):
    with pytest.raises(ValueError, match=list(settings)[-1]):
        NoisyLoss(**settings)


def small_trainer(folder, stop, size=100, **settings):
    """As in `files_of_a_run`, the gradients are all zero."""
    labels = np.random.default_rng(size).integers(0, 2, size, "i")
    dataset = ct.datasets.TupleDataset(np.zeros((size, 2), "f"), labels)
    layer = L.Linear(2, 2, nobias=True, initialW=0)
    model = L.Classifier(ct.Sequential(layer, lambda y: y + np.arange(2.0, dtype="f")))
    optimizer = private(model, noise_multiplier=1, seed=0, **settings)
    updater = ct.training.StandardUpdater(optimizer.iterator(dataset), optimizer)
    return ct.training.Trainer(updater, stop, folder)


def test_a_withheld_value_is_missed_with_its_cause(tmp_path, loop_only):
    each = 1, "iteration"
    trainer = small_trainer(tmp_path, (2, "iteration"))
    trainer.extend(extensions.snapshot(), trigger=triggers.MinValueTrigger("main/loss", each))
    with pytest.raises(KeyError, match="reports=NoisyLoss"):
        trainer.run(show_loop_exception_msg=False)
    stop = triggers.EarlyStoppingTrigger(each, max_trigger=(2, "iteration"))
    with pytest.warns(UserWarning, match="reports=NoisyLoss"):
        small_trainer(tmp_path, stop).run()
    pytest.importorskip("matplotlib")
    trainer = small_trainer(tmp_path, (2, "iteration"), reports=NoisyLoss(3))
    trainer.extend(extensions.PlotReport("main/loss", "elapsed_time", each))
    with pytest.raises(KeyError, match=r"private run.*reports=.*exact"):
        trainer.run(show_loop_exception_msg=False)


@pytest.mark.filterwarnings("ignore:PlotReport")
@pytest.mark.parametrize("priority", [-100, 1000], ids=["after", "before"])
def test_resuming_from_exact_reports_carries_none_over(priority, tmp_path, loop_only, monkeypatch):
    monkeypatch.setattr(extensions.PlotReport, "available", staticmethod(lambda: False))

    def run(size, steps, reports):
        folder, second = tmp_path / str(size), (2, "iteration")
        stop = triggers.EarlyStoppingTrigger(second, patience=9, max_trigger=(steps, "iteration"))
        trainer = small_trainer(folder, stop, size, reports=reports)
        trainer.extend(lambda _: ct.report({"validation/score": 7.0}), "validation", priority=300)
        trainer.extend(extensions.MicroAverage("main/loss", "main/accuracy", "ratio", second))
        trainer.extend(extensions.LogReport(trigger=second))
        trainer.extend(extensions.PlotReport("main/loss", trigger=second))
        trainer.extend(lambda _: None, "best", triggers.MinValueTrigger("main/loss", second))
        snapshot = extensions.snapshot(filename="snapshot")
        trainer.extend(snapshot, trigger=(steps, "iteration"), priority=priority)
        if reports != "exact":
            ct.serializers.load_npz(folder / "snapshot", trainer)
        trainer.run()
        with np.load(folder / "snapshot") as saved:
            return {key: saved[key].tobytes() for key in saved}, (folder / "log").read_text()

    assert run(95, 3, "exact") != run(104, 3, "exact")
    blind = NoisyLoss(upper=0, lower=-1)  # every loss counts as 0
    (one, log), (other, other_log) = (run(size, 6, blind) for size in (95, 104))
    assert one == other and log == other_log
    assert log.count("validation/score") == 3 and "elapsed_time" not in log
