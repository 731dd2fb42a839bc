import contextlib
import json
import os
import sys
import threading

import numpy as np
import pytest

import catenary as ct
from catenary.training import extensions as X
from catenary.training.extensions import snapshot_writers as writers
from tests.training.scenarios import Terminal, make_trainer, model_of

EACH = (1, "iteration")


def held_out(trainer, **options):
    data = trainer.updater.get_iterator("main").dataset
    return ct.iterators.SerialIterator(data, 4, **{"repeat": False, "shuffle": False} | options)


def test_an_evaluator_works_alone_in_test_mode_and_weighs_examples_alike(tmp_path, capsys):
    trainer, seen = make_trainer(ct, tmp_path), []

    def measure(x, t):
        seen.append((ct.config.train, ct.config.enable_backprop))
        ct.report({"size": len(x)}, model_of(trainer).predictor)

    evaluator = X.Evaluator(
        held_out(trainer),
        model_of(trainer),
        eval_hook=seen.append,
        eval_func=measure,
        progress_bar=True,
    )
    assert evaluator() == evaluator() == {"main/predictor/size": (4 * 4 + 4 * 4 + 2 * 2) / 10}
    assert seen == [evaluator, *[(False, False)] * 3] * 2
    assert f"validation [{'#' * 16}....] 80.00% 8 / 10 " in capsys.readouterr().out
    with contextlib.redirect_stdout(Terminal()) as out:
        evaluator()
    assert f"validation [{'#' * 40}{'.' * 10}] 80.00%\n         8 / 10 " in out.getvalue()


def test_a_subclass_of_evaluator_reports_its_own_result(tmp_path):
    class Count(X.Evaluator):
        def evaluate(self):
            return {"examples": sum(map(len, self.get_iterator("main")))}

    trainer = make_trainer(ct, tmp_path, (1, "epoch"))
    trainer.extend(Count(held_out(trainer), model_of(trainer)))
    trainer.run()
    assert trainer.observation["examples"] == 10
    with pytest.warns(UserWarning, match="repeat=False"):
        X.Evaluator(held_out(trainer, repeat=True), model_of(trainer))


def test_a_progress_bar_takes_its_stream_and_its_lengths(tmp_path):
    trainer, out = make_trainer(ct, tmp_path, lambda t: t.updater.iteration == 3), Terminal()
    trainer.extend(X.ProgressBar((4, "iteration"), 3, 8, out))
    trainer.run()
    assert out.getvalue().startswith("\033[J     total [######..] 75.00%\nthis epoch [#.......] 20")


def test_a_log_that_cannot_be_written_leaves_the_last_one_whole(tmp_path):
    def spoil(entry):
        entry["note"] = "fine" if entry["epoch"] == 1 else object()

    trainer = make_trainer(ct, tmp_path)
    trainer.extend(X.LogReport(postprocess=spoil))
    with pytest.raises(TypeError, match="JSON"):
        trainer.run(False)
    assert os.listdir(tmp_path) == ["log"]
    assert [entry["note"] for entry in json.loads((tmp_path / "log").read_text())] == ["fine"]


def test_a_plot_shows_the_logged_means_in_the_format_of_its_name(tmp_path):
    trainer, lines = make_trainer(ct, tmp_path, (1, "epoch")), []
    trainer.extend(log := X.LogReport(log_name=None))
    keep = lambda figure, axes, summary: lines.extend(axes.get_lines())  # noqa: E731
    trainer.extend(X.PlotReport("main/loss", "main/accuracy", postprocess=keep, file_name="a.svg"))
    trainer.run()
    assert lines[0].get_xydata().tolist() == [
        [log.log[0]["main/accuracy"], log.log[0]["main/loss"]]
    ]
    assert os.listdir(tmp_path) == ["a.svg"]
    assert "<svg" in (tmp_path / "a.svg").read_text()


def test_without_matplotlib_a_plot_warns_and_training_goes_on(tmp_path, monkeypatch):
    assert X.PlotReport.available()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert not X.PlotReport.available()
    trainer = make_trainer(ct, tmp_path)
    with pytest.warns(UserWarning, match=r'pip install "\.\[plot\]"'):
        trainer.extend(X.PlotReport("main/loss"))
    trainer.run()
    assert os.listdir(tmp_path) == []


def test_divergence_is_named_and_statistics_can_skip_it(tmp_path):
    trainer = make_trainer(ct, tmp_path)
    model_of(trainer).predictor.b.array[0] = np.nan
    statistics = X.ParameterStatistics(model_of(trainer), None, trigger=EACH, skip_nan_params=True)
    statistics.register_statistics("size", len)
    trainer.extend(statistics)
    trainer.extend(X.FailOnNonNumber())
    with pytest.raises(RuntimeError, match="/predictor/W of the optimizer 'main'"):
        trainer.run(False)
    assert np.isnan(trainer.observation["None/predictor/b/data/size"])


def test_a_shift_stops_at_its_target_where_the_formula_reaches_zero_or_overflows(tmp_path):
    trainer = make_trainer(ct, tmp_path)
    other = ct.optimizers.SGD(1)
    trainer.extend(X.PolynomialShift("lr", 2, 5, target=0.25))
    trainer.extend(X.ExponentialShift("lr", 1e100, target=7, optimizer=other))
    trainer.run()
    assert (trainer.updater.get_optimizer("main").lr, other.lr) == (0.25, 7)


@pytest.mark.parametrize("writer", [None, writers.ThreadWriter, writers.ThreadQueueWriter])
def test_only_the_oldest_snapshots_are_deleted(tmp_path, writer):
    mine = ["snapshot_iter_best", "snapshot_iter_1.bak", "snapshot_iter_"]
    for name in *mine, "snapshot_iter_0":
        (tmp_path / name).write_text("old")
        os.utime(tmp_path / name, (4e9, 4e9))
    trainer = make_trainer(ct, tmp_path, (11, "iteration"))
    trainer.extend(X.snapshot(n_retains=3, writer=writer and writer()), trigger=EACH)
    trainer.run()
    assert set(os.listdir(tmp_path)) == {*mine, *(f"snapshot_iter_{i}" for i in (9, 10, 11))}


def test_a_writer_that_lags_saves_the_state_of_its_own_iteration(tmp_path):
    trainer, weights, ended = make_trainer(ct, tmp_path, (3, "iteration")), [], threading.Event()
    layer = model_of(trainer).predictor

    def slow(path, arrays, **options):
        assert ended.wait(30)
        ct.serializers.save_npz(path, arrays, **options)

    writer = writers.ThreadQueueWriter(slow, compression=False)
    name = lambda trainer: f"models/{trainer.updater.iteration}"  # noqa: E731
    trainer.extend(X.snapshot_object(layer, name, writer=writer), trigger=EACH)
    trainer.extend(lambda _: weights.append(layer.W.array.copy()))
    trainer.extend(lambda _: ended.set(), trigger=(3, "iteration"))
    trainer.run()
    found = [dict(np.load(tmp_path / "models" / name))["W"] for name in "123"]
    np.testing.assert_array_equal(found, weights)


@pytest.mark.parametrize("writer", [writers.SimpleWriter, writers.ThreadQueueWriter])
def test_a_savefun_that_fails_half_way_raises_and_leaves_the_old_file(tmp_path, writer):
    def failing(path, arrays):
        with open(path, "w") as file:
            file.write("half")
        raise OSError("no space left")

    (tmp_path / "state").write_text("old")
    trainer = make_trainer(ct, tmp_path, (1, "epoch"))
    trainer.extend(X.snapshot(filename="state", writer=writer(failing)))
    with pytest.raises(OSError, match="no space"):
        trainer.run(False)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"state": "old"}


def test_a_snapshot_obeys_its_condition_except_on_an_error(tmp_path):
    trainer = make_trainer(ct, tmp_path)
    trainer.extend(X.snapshot(condition=lambda: False, snapshot_on_error=True))
    trainer.extend(lambda _: 1 / 0, trigger=(4, "iteration"))
    with pytest.raises(ZeroDivisionError):
        trainer.run(False)
    assert os.listdir(tmp_path) == ["snapshot_iter_4"]


@pytest.mark.parametrize("whole", [False, True])
def test_autoload_reads_hdf5(tmp_path, whole):
    def run(stop):
        trainer = make_trainer(ct, tmp_path, stop)
        target = None if whole else model_of(trainer)
        name = "{.updater.epoch:03d}.h5"
        trainer.extend(X.snapshot(ct.serializers.save_hdf5, name, target=target, autoload=True))
        trainer.run()
        return model_of(trainer).predictor.W.array

    np.testing.assert_array_equal(run((2, "epoch")), run(lambda _: True))


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: X.ExponentialShift("lr", -1), ValueError, "rate must not be negative"),
        (lambda: X.InverseShift("lr", -1, 1), ValueError, "gamma must not be negative"),
        (lambda: X.StepShift("lr", 0.5, 0), ValueError, "step must be above 0"),
        (lambda: X.LinearShift("rate", (1, 0), (0, 9)), AttributeError, "rate"),
        (lambda: X.snapshot(print, writer=print), TypeError, "not both"),
        (lambda: X.snapshot(filename=str, autoload=True), TypeError, "must be a str"),
        (lambda: X.PrintReport(["epoch"], out="file.txt"), TypeError, "a stream"),
        (lambda: X.PrintReport(["epoch"]), ValueError, "no extension 'LogReport'"),
        (X.ProgressBar, TypeError, "training_length"),
        (lambda: X.PlotReport("main/loss", "x"), KeyError, "x_key"),
        (lambda: X.DumpGraph("loss"), KeyError, "main/loss"),
    ],
)
def test_a_mistake_is_named(tmp_path, make, error, cause):
    trainer = make_trainer(ct, tmp_path, lambda trainer: trainer.updater.epoch)
    with pytest.raises(error, match=cause):
        trainer.extend(make())
        trainer.run(False)
    assert not ct.config.keep_graph_on_report
