"""Small runs that are written against Chainer's API, so that either library can make them.

`python tests/training/scenarios.py`, with real Chainer and matplotlib, writes chainer_runs.json.
"""

import contextlib
import io
import json
import os
import re
import tempfile
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_name("chainer_runs.json")

SHIFTS = [
    ("ExponentialShift", 0.5),
    ("ExponentialShift", 0.5, None, 0.2),
    ("ExponentialShift", 2, -0.1, -0.5),
    ("ExponentialShift", 1, None, 2),
    ("InverseShift", 0.5, 2, None, 0.2),
    ("InverseShift", 0.5, -2, 0.2, 0.9),
    ("LinearShift", (2, 1), (2, 6)),
    ("LinearShift", (1, 0), (3, 3)),
    ("MultistepShift", 0.5, [2, 5], 3),
    ("MultistepShift", 0.5, [0, 2, 2, 5], None),
    ("MultistepShift", 0.5, [5, 2], 3),
    ("PolynomialShift", 2, 5),
    ("PolynomialShift", 0.5, 20, 2, 1.8),
    ("PolynomialShift", -1, 9, None, 2),
    ("StepShift", 0.5, 3),
    ("StepShift", 0.5, 2, 2, 0.4),
    ("StepShift", 2, 2, None, 5),
    ("WarmupShift", 0.1, 4, 2),
]
TRIGGERS = [
    ("IntervalTrigger", 3, "iteration"),
    ("IntervalTrigger", 2.5, "iteration"),
    ("IntervalTrigger", 1, "epoch"),
    ("IntervalTrigger", 0.5, "epoch"),
    ("ManualScheduleTrigger", [0, 2, 5], "iteration"),
    ("ManualScheduleTrigger", [2, 0.5, 9], "epoch"),
    ("ManualScheduleTrigger", 1, "epoch"),
    ("OnceTrigger",),
    ("OnceTrigger", True),
    ("MaxValueTrigger", "main/loss"),
    ("MinValueTrigger", "main/loss", (2, "iteration")),
]
EARLY_STOPS = [
    {},
    {"patience": 0},
    {"patients": 2, "verbose": True},
    {"monitor": "main/accuracy", "verbose": True},
    {"mode": "max", "check_trigger": (2, "iteration")},
    {"max_trigger": (4, "iteration")},
]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def make_trainer(lib, out, stop=(8, "iteration"), **options):
    """Ten examples in batches of four, so that epochs end inside batches."""
    np.random.seed(0)
    model = lib.links.Classifier(lib.links.Linear(2, 3))
    optimizer = lib.optimizers.SGD(1.0).setup(model)
    x, t = np.random.rand(10, 2).astype("f"), np.arange(10, dtype="i") % 3
    iterator = lib.iterators.SerialIterator(lib.datasets.TupleDataset(x, t), 4)
    updater = lib.training.StandardUpdater(iterator, optimizer, **options)
    return lib.training.Trainer(updater, stop, str(out))


def model_of(trainer):
    return trainer.updater.get_optimizer("main").target


def saved(lib, thing):
    serializer = lib.serializers.DictionarySerializer()
    serializer.save(thing)
    return serializer.target


def shift(lib, out, name, *args):
    trainer, values = make_trainer(lib, out), []
    extension = getattr(lib.training.extensions, name)("lr", *args)
    trainer.extend(extension)
    optimizer = trainer.updater.get_optimizer("main")
    trainer.extend(lambda _: values.append(optimizer.lr), call_before_training=True)
    trainer.run()
    return {"values": values, "saved": {k: v.item() for k, v in saved(lib, extension).items()}}


def trigger(lib, out, name, *args):
    trainer, fired = make_trainer(lib, out), []
    made = getattr(lib.training.triggers, name)(*args)
    trainer.extend(lambda _: fired.append(trainer.updater.iteration), trigger=made)
    trainer.run()
    state = {key: value.item() for key, value in saved(lib, made).items()}
    return {"fired": fired, "saved": state, "finished": getattr(made, "finished", None)}


def early_stop(lib, out, options):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        stop = lib.training.triggers.EarlyStoppingTrigger(**options)
        trainer = make_trainer(lib, out, stop)
        trainer.run()
    length = list(stop.get_training_length())
    return [trainer.updater.iteration, stop.count, float(stop.best), length, printed.getvalue()]


def all_extensions(lib, out):
    X, trainer = lib.training.extensions, make_trainer(lib, out, (2, "epoch"))
    model, table = model_of(trainer), Terminal()
    held_out = lib.iterators.SerialIterator(
        trainer.updater.get_iterator("main").dataset, 3, repeat=False, shuffle=False
    )

    def weigh_batches_alike(*arrays):
        model(*arrays)
        observation = lib.reporter.get_current_reporter().observation
        observation.update({key: (value, 1) for key, value in observation.items()})

    hits = X.observe_value("hits", lambda trainer: trainer.updater.iteration % 3)
    trainer.extend(hits, trigger=(1, "iteration"))
    trainer.extend(X.observe_value("tries", lambda _: 4), trigger=(1, "iteration"))
    trainer.extend(X.observe_lr(), call_before_training=True)
    trainer.extend(X.LogReport(), call_before_training=True)
    short = X.LogReport(["main/loss", "x"], (2, "iteration"), lambda d: d.update(q=1), "l{epoch}")
    for extension in (
        X.DumpGraph("main/loss"),
        X.ExponentialShift("lr", 0.9),
        X.Evaluator(held_out, model, eval_func=weigh_batches_alike),
        X.Evaluator(
            held_out, {"main": model, "inner": model.predictor}, eval_func=weigh_batches_alike
        ),
        X.FailOnNonNumber(),
        X.MicroAverage("hits", "tries", "rate"),
        X.ParameterStatistics(model),
        X.ParameterStatistics([model.predictor], {"sum": np.sum}, report_grads=False, prefix="p"),
        X.PrintReport(["epoch", "main/loss", "x", "validation/main/accuracy", "lr"], out=table),
        X.PrintReport(["iteration", "q"], short, table),
        X.PlotReport(["main/loss", "x"], "epoch"),
        X.snapshot(),
        X.snapshot_object(model, "model_{.updater.epoch}.npz"),
    ):
        trainer.extend(extension)
    trainer.run()
    state = saved(lib, trainer)
    return {
        "files": sorted(set(os.listdir(out)) - {"cg.png"}),
        "log": [dict(entry, elapsed_time=0) for entry in json.loads(Path(out, "log").read_text())],
        "plot": json.loads(str(state["extensions/PlotReport/_plot_plot.png"])),
        "table": re.sub(r"(\.\d{3})\d*", lambda m: m[1].ljust(len(m[0])), table.getvalue()),
        "saved": dict.fromkeys(state),
    }


def progress(lib, out, stop):
    with contextlib.redirect_stdout(Terminal()) as printed:
        trainer = make_trainer(lib, out, stop)
        trainer.extend(lib.training.extensions.ProgressBar(update_interval=2))
        trainer.run()
    speed = r"[ \d.e+inf]{10} iters/sec. Estimated time to finish: 0:\d\d:\d\d(\.\d+)?\."
    return re.sub(speed, "SPEED", printed.getvalue())


CASES = {
    f"{function.__name__}{args}": (function, args)
    for function, many in [
        (shift, SHIFTS),
        (trigger, TRIGGERS),
        (early_stop, [(options,) for options in EARLY_STOPS]),
        (all_extensions, [()]),
        (progress, [((2, "epoch"),), ((5, "iteration"),)]),
    ]
    for args in many
}

if __name__ == "__main__":
    import chainer

    lines = []
    for case, (function, args) in CASES.items():
        with tempfile.TemporaryDirectory() as out:
            lines.append(f"{json.dumps(case)}: {json.dumps(function(chainer, out, *args))}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
