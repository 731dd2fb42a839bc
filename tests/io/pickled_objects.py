"""Objects of every kind that users may pickle, each after some use.

`python tests/io/pickled_objects.py FILE` stores them, which is how a release makes its golden file.
"""

import gzip
import importlib
import pickle
import pkgutil
import sys

import numpy as np

import catenary as ct
import catenary.functions as F
import catenary.links as L

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)
T = (X[:, 0] > 0).astype(np.int32)


def public_objects():
    """Each public class and function, by its path."""
    inner = [x.name for x in pkgutil.walk_packages(ct.__path__, "catenary.") if "._" not in x.name]
    modules = map(importlib.import_module, ["catenary", *inner])
    for name in ct.optimizer.__all__:  # its hooks are bound on first use
        getattr(ct.optimizer, name)
    named = [(module, name) for module in modules for name in module.__all__]
    return {f"{m.__name__}.{name}": x for m, name in named if callable(x := vars(m).get(name))}


def classifier():
    layers = [L.Linear(4), F.relu, L.BatchNormalization(4), L.LayerNormalization(), L.Linear(2)]
    layers[0].add_hook(ct.link_hooks.SpectralNormalization())
    return L.Classifier(ct.Sequential(*layers))


def trained(optimizer, *hooks):
    optimizer.setup(model := classifier())
    for hook in hooks:
        optimizer.add_hook(hook)
    for _ in range(2):
        optimizer.update(model, X, T)
    return optimizer


def optimizers():
    names = [name for name in ct.optimizers.__all__ if not name.endswith("Rule")]
    found = {name: trained(getattr(ct.optimizers, name)()) for name in names}
    hooks = ct.optimizer_hooks
    found["hooks"] = trained(
        ct.optimizers.SGD(),
        *(hooks.GradientClipping(1.0), hooks.GradientHardClipping(-1, 1), hooks.AutoClip()),
        *(hooks.ZClip(), hooks.WeightDecay(0.1), hooks.Lasso(0.1), hooks.GradientNoise(0.1)),
        *(hooks.GradientLARS(), hooks.GradientMonitor()),
    )
    found["loss_scaling"] = ct.optimizers.SGD().setup(classifier())
    found["loss_scaling"].loss_scaling()
    settings = {"max_norm": 1.0, "noise_multiplier": 1.0, "batch_size": 4, "dataset_size": 8}
    private = ct.privacy.PrivateOptimizer(
        ct.optimizers.Adam().setup(L.Classifier(L.Linear(4, 2))), **settings
    )
    for batch in private.batches(ct.datasets.TupleDataset(X, T), steps=2):
        private.update(private.target, *batch)
    return found | {"private": private}


def trainer(folder):
    extensions, triggers = ct.training.extensions, ct.training.triggers
    data, optimizer = ct.datasets.TupleDataset(X, T), ct.optimizers.Adam().setup(classifier())
    updater = ct.training.StandardUpdater(ct.iterators.SerialIterator(data, 4), optimizer)
    run = ct.training.Trainer(updater, (2, "epoch"), out=folder)
    held_out = ct.iterators.SerialIterator(data, 4, repeat=False)
    run.extend(extensions.Evaluator(held_out, optimizer.target))
    run.extend(extensions.LogReport())
    run.extend(extensions.ExponentialShift("alpha", 0.9), trigger=triggers.OnceTrigger())
    run.extend(extensions.snapshot(), trigger=triggers.MinValueTrigger("main/loss"))
    run.extend(extensions.FailOnNonNumber())
    return run


def stored_objects(folder):
    np.random.seed(0)
    data = ct.datasets.TupleDataset(X, T)
    with ct.using_config("dtype", ct.mixed16):
        half = L.BatchNormalization(2)
    recurrent = ct.Chain(lstm=L.LSTM(4, 2), gru=L.GRU(4, 2), stack=L.NStepLSTM(1, 4, 2, 0.0))
    recurrent.lstm(X), recurrent.gru(X)
    summary = ct.DictSummary()
    summary.add({"loss": 1.0})
    return optimizers() | {
        "variable": ct.Variable(X, name="x", grad=X * 2),
        "lazy": ct.ChainList(L.Convolution2D(2, 3), L.Deconvolution2D(2, 3), L.EmbedID(3, 2)),
        "initializers": [L.Linear(2, initialW=ct.initializers.HeNormal()), L.Scale(W_shape=2)],
        "parameter_link": L.Parameter(X),
        "recurrent": recurrent,
        "half": half,
        "settings": [ct.mixed16, ct.get_device(-1), ct.backends.cuda.DummyDevice],
        "compiled": ct.compile(F.tanh),
        "data": [ct.datasets.split_dataset_random(data, 3), ct.datasets.DictDataset(x=X)],
        "iterators": [
            ct.iterators.MultithreadIterator(data, 4),
            ct.iterators.MultiprocessIterator(data, 4),
        ],
        "summary": summary,
        "timers": [ct.function_hooks.TimerHook(), ct.link_hooks.TimerHook()],
        "trainer": trainer(folder),
    }


def continued(name, thing):
    """Numbers from going on with a stored object, which must not change from one release on."""
    np.random.seed(1)
    if name == "private":  # its noise is secret
        for batch in thing.batches(ct.datasets.TupleDataset(X, T), steps=1):
            thing.update(thing.target, *batch)
        return [thing.t, thing.epsilon(1e-5)]
    if name == "trainer":
        thing.run()
        return [p.array for p in thing.updater.get_optimizer("main").target.params()]
    if isinstance(thing, ct.Optimizer):
        thing.update(thing.target, X, T)
        return [p.array for p in thing.target.params()]
    if name == "recurrent":
        return [thing.lstm(X).array, thing.gru(X).array]
    if name == "iterators":
        with thing[0] as threads:
            return [x for x, _ in threads.next()]
    return {
        "variable": lambda: [thing.array, thing.grad],
        "lazy": lambda: [thing[0](X.reshape(1, 2, 4, 4)).array],
        "initializers": lambda: [thing[0](X).array],
        "parameter_link": lambda: [thing().array],
        "compiled": lambda: [thing(X).array],
        "data": lambda: [thing[0][0][1][0], thing[1][2]["x"]],
        "summary": lambda: [thing.compute_mean()["loss"]],
    }.get(name, list)()


if __name__ == "__main__":
    objects = stored_objects("result") | {"public": public_objects()}
    pickles = {name: pickle.dumps(x) for name, x in objects.items()}
    answers = {name: continued(name, x) for name, x in objects.items()}
    with gzip.open(sys.argv[1], "wb") as file:
        pickle.dump((pickles, answers), file)
