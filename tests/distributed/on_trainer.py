import functools
import io
import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary import distributed
from catenary.training import extensions
from tests.distributed.tools import assert_identical, data, everyones, weights

GOLDEN = Path(__file__).parents[1] / "golden" / "snapshot_of_2_ranks"


def make_trainer(comm, out, stop, compile=False):
    """Dropout, running statistics and shuffled shards of unequal lengths. `comm` may be None."""
    layers = L.Linear(4, 4), L.BatchNormalization(4), F.dropout, L.Linear(4, 3)
    optimizer = ct.optimizers.Adam(0.05).setup(L.Classifier(ct.Sequential(*layers)))
    train = ct.datasets.TupleDataset(*data(0, 25, np.float32))
    if comm is not None:
        optimizer = distributed.create_multi_node_optimizer(optimizer, comm)
        train = distributed.scatter_dataset(train, comm, force_equal_length=False)
    iterator = ct.iterators.SerialIterator(train, 4)
    updater = ct.training.StandardUpdater(iterator, optimizer, compile=compile)
    trainer = ct.training.Trainer(updater, stop, out)
    trainer.extend(extensions.ExponentialShift("alpha", 0.5), trigger=(1, "epoch"))
    trainer.extend(extensions.LogReport())
    return trainer


def optimizer_of(trainer):
    return trainer.updater.get_optimizer("main")


def add_snapshots(trainer, **options):
    trainer.extend(extensions.snapshot(filename="at_{.updater.iteration}", **options), "snapshot")
    entry = trainer._extensions["snapshot"]
    trainer._extensions["snapshot"] = entry._replace(trigger=lambda t: t.updater.iteration == 5)


def check_only_rank_0_writes_and_its_epochs_count(comm, folder):
    trainer, printed = make_trainer(comm, folder / str(comm.rank), (2, "epoch")), io.StringIO()
    trainer.extend(extensions.PrintReport(["epoch"], out=printed))
    trainer.extend(extensions.ProgressBar(update_interval=1, out=printed))
    trainer.extend(extensions.DumpGraph("main/loss", "graph.png"))
    trainer.extend(extensions.snapshot())
    trainer.extend(extensions.snapshot_object(optimizer_of(trainer).target, "model"))
    trainer.run()
    iterations = {2: [4, 7], 3: [3, 5]}[comm.size]  # rank 0 has 13 or 9 examples
    written = sorted(path.name for path in (folder / str(comm.rank)).iterdir())
    expected = ["graph.png", "log", "model", *(f"snapshot_iter_{i}" for i in iterations)]
    assert written == ([] if comm.rank else expected)
    assert bool(printed.getvalue()) == (comm.rank == 0)
    assert (trainer.updater.iteration, optimizer_of(trainer).alpha) == (iterations[1], 0.0125)
    assert_identical(comm, optimizer_of(trainer))


def check_a_resumed_run_repeats_the_first_on_every_rank(comm, folder):
    def state(trainer):
        optimizer = optimizer_of(trainer)
        return weights(optimizer).tobytes(), optimizer.target.predictor[1].avg_var.tobytes()

    for compile, savefun in (False, ct.serializers.save_hdf5), (True, None):
        first = make_trainer(comm, folder, (9, "iteration"), compile)
        add_snapshots(first, savefun=savefun)
        first.run()
        again = make_trainer(comm, folder, (9, "iteration"), compile)
        add_snapshots(again, autoload=True)
        seen = []
        again.extend(lambda trainer, seen=seen: seen.append(trainer.updater.iteration), "seen")
        again.run()
        assert seen == [6, 7, 8, 9]
        assert state(again) == state(first)
        assert len(set(everyones(comm, state(again)))) == comm.size
        assert not compile or again.updater._compiled.compilations == 1


def check_each_rank_resumes_with_its_own_recurrent_state(comm, folder):
    def with_lstm(trainer):
        optimizer_of(trainer).target.add_link("memory", lstm := L.LSTM(2, 2))
        optimizer_of(trainer).setup(optimizer_of(trainer).target)
        return trainer, lstm

    first, lstm = with_lstm(make_trainer(comm, folder, (5, "iteration")))
    lstm.set_state(*np.full((2, 1, 2), comm.rank, np.float32))
    add_snapshots(first)
    first.run()
    again, lstm = with_lstm(make_trainer(comm, folder, (6, "iteration")))
    ct.serializers.load_npz(folder / "at_5", again)
    assert lstm.h.array.tolist() == [[comm.rank] * 2]
    fewer = distributed.create_communicator(mpi_comm=comm.mpi_comm.Split(comm.rank > 0))
    other, lstm = with_lstm(make_trainer(fewer, folder, (6, "iteration")))
    ct.serializers.load_npz(folder / "at_5", other)
    assert lstm.h is None


def check_a_snapshot_resumes_on_another_number_of_ranks(comm, folder):
    fewer = distributed.create_communicator(mpi_comm=comm.mpi_comm.Split(comm.rank > 0))
    for name, source in ("fewer", fewer), ("plain", None), ("all", comm):
        saved = None
        if source is comm or (comm.rank > 0 and (source or comm.rank == 1)):
            first = make_trainer(source, folder / name, (5, "iteration"))
            if source is None or source.rank == 0:  # as ChainerMN's programs do
                add_snapshots(first)
            first.run()
            saved = weights(optimizer_of(first)), first.updater.epoch_detail
        expected, detail = everyones(comm, saved)[source is not comm]
        again = make_trainer(comm, folder / name, (8, "iteration"))
        ct.serializers.load_npz(folder / name / "at_5", again)
        np.testing.assert_array_equal(weights(optimizer_of(again)), expected)
        assert again.updater.epoch_detail == pytest.approx(detail, abs=1 / 8)
        assert len(set(everyones(comm, np.random.rand()))) == comm.size
        again.run()
        assert optimizer_of(again).t == 8
        assert_identical(comm, optimizer_of(again))


def check_a_stored_snapshot_of_two_ranks_loads(comm, folder):
    trainer = make_trainer(comm, folder, (9, "iteration"))
    ct.serializers.load_npz(GOLDEN, trainer)
    with np.load(GOLDEN) as stored:
        own = comm.rank == 1 and comm.size == 2
        key = "_ranks/1/model:main/predictor/1" if own else "updater/model:main/predictor/2"
        model = optimizer_of(trainer).target
        np.testing.assert_array_equal(model.predictor[1].avg_var, stored[f"{key}/avg_var"])
    position = trainer.updater.get_iterator("main").current_position
    assert everyones(comm, position) == {2: [7, 8], 3: [4, 4, 4]}[comm.size]
    trainer.run()
    assert optimizer_of(trainer).t == 9


def check_ranks_that_resume_from_different_places_are_refused(comm, folder):
    trainer = make_trainer(comm, folder, (9, "iteration"))
    if comm.rank == 0:
        ct.serializers.load_npz(GOLDEN, trainer)
    with pytest.raises(RuntimeError, match="load the same snapshot on every rank"):
        trainer.run()


def check_triggers_on_values_follow_the_epochs_of_rank_0(comm, folder):
    def report(trainer):
        ct.report({"score": [3, 1, 2, 2, 2][len(seen)]})
        seen.append(trainer.updater.iteration)

    triggers, seen, best = ct.training.triggers, [], []
    stop = triggers.EarlyStoppingTrigger(monitor="score", patience=2, mode="min")
    trainer = make_trainer(comm, folder, stop)
    trainer.extend(report, trigger=(1, "epoch"), priority=300)
    trainer.extend(lambda _: best.append(len(seen)), trigger=triggers.MinValueTrigger("score"))
    saver = extensions.snapshot_object(optimizer_of(trainer).target, "best")
    trainer.extend(saver, trigger=triggers.MinValueTrigger("score"))
    trainer.extend(lambda _: None, "collective", trigger=lambda _: comm.allreduce_obj(False))
    trainer.run()
    assert (len(seen), best) == (4, [1, 2])


def check_the_evaluator_equals_one_process(comm, folder):
    def evaluator(dataset):
        iterator = ct.iterators.SerialIterator(dataset, 99, repeat=False, shuffle=False)
        return extensions.Evaluator(iterator, model)

    trainer = make_trainer(comm, folder, (1, "epoch"))
    model = optimizer_of(trainer).target
    for size, is_padded in (1, False), (1, True), (11, False), (11, True):
        test = ct.datasets.TupleDataset(*data(1, size, np.float32))
        shard = distributed.scatter_dataset(test, comm, force_equal_length=is_padded)
        backwards = ct.datasets.SubDataset(shard, 0, len(shard), np.arange(len(shard))[::-1])
        for dataset in ct.datasets.TransformDataset(shard, tuple), backwards, shard:
            shared = distributed.create_multi_node_evaluator(evaluator(dataset), comm)
            assert shared() == pytest.approx(evaluator(test)(), rel=1e-6)
    trainer.extend(shared)
    trainer.run()
    if comm.rank == 0:
        assert "validation/main/accuracy" in json.loads((folder / "log").read_text())[0]
    with pytest.raises(TypeError, match="no evaluator"):
        distributed.create_multi_node_evaluator(model, comm)


def check_the_evaluator_weighs_short_batches_and_reported_weights(comm, folder):
    def measure(x):
        ct.report({"mean": x.mean()})
        if (odd := x[x % 2 == 1]).size:
            ct.report({"odd": (odd.mean(), odd.size), "of some batches": 1.0})

    values = np.arange(23.0) ** 3 // 5
    shard = distributed.scatter_dataset(values, comm)
    batches = ct.iterators.SerialIterator(shard, 3, repeat=False)
    evaluator = extensions.Evaluator(batches, ct.Link(), eval_func=measure)
    expected = {"mean": values.mean(), "odd": values[values % 2 == 1].mean(), "of some batches": 1}
    assert distributed.create_multi_node_evaluator(evaluator, comm)() == pytest.approx(expected)


def check_a_run_resumed_after_an_error_on_one_rank_repeats_a_whole_run(comm, folder):
    def build(out, place, failing_rank):
        def visit(here):
            is_time = here == place and trainer.updater.iteration == 4
            if is_time and comm.rank == failing_rank and not failures:
                failures.append(here)
                raise OSError("the drive is away")

        def convert(batch, device):
            visit("converter")
            return ct.dataset.concat_examples(batch, device)

        np.random.seed(comm.rank)
        trainer = make_trainer(comm, out, (9, "iteration"))
        model = optimizer_of(trainer).target
        trainer.updater.converter = convert
        trainer.updater.loss_func = lambda *batch: (model(*batch), visit("loss"))[0]
        trainer.extend(lambda _: visit("extension"), "visit", priority=300)
        return trainer

    def final_state(trainer):
        trainer.run()
        optimizer = optimizer_of(trainer)
        return weights(optimizer).tobytes(), optimizer.target.predictor[1].avg_var.tobytes()

    expected = final_state(build(folder / "whole", None, None))
    cases = itertools.product(["converter", "loss", "extension"], [0, 1], [False, True])
    for place, failing_rank, is_from_file in cases:
        out, failures = folder / f"{place}{failing_rank}{is_from_file}", []
        saver = functools.partial(extensions.snapshot, snapshot_on_error=True, autoload=True)
        trainer = build(out, place, failing_rank)
        trainer.extend(saver(autoload=is_from_file), trigger=(99, "iteration"))
        with pytest.raises(OSError if comm.rank == failing_rank else RuntimeError):
            trainer.run(False)
        assert [path.name for path in out.glob("snapshot*")] == ["snapshot_iter_4"]
        if is_from_file:
            trainer = build(out, None, None)
            trainer.extend(saver(), trigger=(99, "iteration"))
        assert final_state(trainer) == expected, (place, failing_rank, is_from_file)


def check_autoload_goes_by_progress_and_not_past_the_stop(comm, folder):
    for stop in 11, 12, 7:
        trainer, seen = make_trainer(comm, folder, (stop, "iteration")), []
        trainer.extend(extensions.snapshot(autoload=True, n_retains=3), trigger=(1, "iteration"))
        trainer.extend(lambda trainer, seen=seen: seen.append(trainer.updater.iteration), "seen")
        trainer.run()
        assert seen == {11: list(range(1, 12)), 12: [12], 7: []}[stop]
        if comm.rank == 0:
            for age, path in enumerate(sorted(folder.iterdir())):
                os.utime(path, (age, age))
        comm.allreduce_obj(0)
    assert {path.name[-2:] for path in folder.glob("snapshot*")} == {"10", "11", "12"}
