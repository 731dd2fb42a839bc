"""Pickles name only public paths, and those that a release wrote still load and work."""

import gzip
import io
import pickle
import re
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest

import catenary as ct
from tests.io.pickled_objects import continued, public_objects, stored_objects

with gzip.open(Path(__file__).parents[1] / "golden" / "pickles_0.1.gz") as file:
    RELEASED, ANSWERS = pickle.load(file)


def modules_in(data):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    modules = set()
    Recorder(io.BytesIO(data)).load()
    return {module for module in modules if module.startswith("catenary")}


@pytest.mark.parametrize("name", sorted(ANSWERS))
def test_an_object_of_the_release_goes_on_as_it_would_have(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert any("._" in module for module in modules_in(RELEASED[name]))
    found = continued(name, pickle.loads(RELEASED[name]))
    for got, want in zip(found, ANSWERS[name], strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-5)


def flat(path):
    """The documented path for one that only Chainer's programs use."""
    return re.sub(
        r"(?<=dataset)\.(convert|download)(?=\.)|\.(extension|trigger|updater)(?=\.)", "", path
    )


def test_each_public_class_and_function_of_the_release_is_found():
    released, today = pickle.loads(RELEASED["public"]), public_objects()
    assert len(released) > 400
    assert [path for path, x in released.items() if x is not today[flat(path)]] == []


def test_new_pickles_name_only_public_modules(tmp_path):
    tied = ct.Chain(a=ct.links.Linear(2, 2), b=ct.links.Linear(2, 2))
    tied.b.W.array = tied.a.W.array.T
    objects = [stored_objects(str(tmp_path)), public_objects(), tied]
    modules = modules_in(pickle.dumps(objects))
    assert {"catenary", "catenary.links", "catenary.pickled"} < modules
    assert [module for module in modules if "._" in module] == []


class PicklesTrainer(ct.training.Extension):
    def __call__(self, trainer):
        raise KeyboardInterrupt(pickle.dumps(trainer))


def test_a_trainer_in_the_middle_of_a_run_names_only_public_modules(tmp_path):
    data = ct.datasets.TupleDataset(np.eye(2, dtype="f"), np.arange(2, dtype="i"))
    optimizer = ct.optimizers.SGD().setup(ct.links.Classifier(ct.links.Linear(2, 2)))
    updater = ct.training.StandardUpdater(ct.iterators.SerialIterator(data, 1), optimizer)
    extensions = ct.training.extensions
    shown = [extensions.PrintReport(["epoch"]), extensions.ProgressBar((1, "epoch"))]
    trainer = ct.training.Trainer(updater, None, tmp_path, [extensions.LogReport(), *shown])
    trainer.extend(PicklesTrainer())
    with pytest.raises(KeyboardInterrupt) as stop:
        trainer.run()
    modules = modules_in(stop.value.args[0])
    assert "catenary.pickled" in modules
    assert [module for module in modules if "._" in module] == []


@pytest.mark.parametrize("is_released", [True, False])
def test_a_pickle_loads_in_a_process_that_has_not_imported_catenary(is_released):
    data = RELEASED["private"]
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).t)"
    data = data if is_released else pickle.dumps(pickle.loads(data))
    done = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True)
    assert done.stdout.split() == [b"2"], done.stderr


@pytest.mark.parametrize("module", ["catenary.links._link", "catenary.pickled"])
def test_an_unknown_class_is_named_in_the_error(module):
    with pytest.raises(AttributeError, match="Unheard"):
        pickle.loads(f"c{module}\nUnheard\n.".encode())


def test_a_public_path_leaves_type_hints_readable():
    class Net(ct.Chain):
        width: int

    assert typing.get_type_hints(Net)["width"] is int
    assert typing.get_type_hints(ct.Parameter)["_first_device"] is ct.backend.Device
