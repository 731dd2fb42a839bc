"""The `chainer` import name, and running unchanged programs."""

import importlib
import pathlib
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest

import catenary as ct


def python(*args, cwd=None):
    return subprocess.run(
        [sys.executable, *map(str, args)], cwd=cwd, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "path", ["functions", "links", "training.extensions", "utils.type_check", "backends.cuda"]
)
def test_a_submodule_is_catenarys_own(chainer, path):
    module = importlib.import_module(f"chainer.{path}")
    assert module is importlib.import_module(f"catenary.{path}")
    assert module.__spec__.name == f"catenary.{path}"
    assert chainer.Variable is ct.Variable


@pytest.mark.parametrize(
    ("path", "name", "flat"),
    [
        ("functions.connection.linear", "linear", "functions"),
        ("links.connection.convolution_2d", "Convolution2D", "links"),
        ("initializers.normal", "HeNormal", "initializers"),
        ("training.updater", "StandardUpdater", "training"),
        ("training.extension", "make_extension", "training"),
        ("training.trigger", "get_trigger", "training"),
        ("dataset.convert", "concat_examples", "dataset"),
        ("dataset.download", "cached_download", "dataset"),
        ("training.extensions.log_report", "LogReport", "training.extensions"),
        ("dataset.dataset_mixin", "DatasetMixin", "dataset"),
        ("function_node", "FunctionNode", ""),
        ("configuration", "config", ""),
    ],
)
def test_deep_paths_lead_to_the_same_objects(chainer, path, name, flat):
    expected = getattr(importlib.import_module(f"catenary.{flat}".rstrip(".")), name)
    assert eval(f"chainer.{path}.{name}") is expected
    assert getattr(importlib.import_module(f"chainer.{path}"), name) is expected


def test_names_that_only_old_code_uses(chainer):
    import chainerx
    from chainer import backend, cuda, initializers

    assert chainerx.is_available() is False and backend.chainerx is chainerx
    assert not isinstance(np.ones(1), backend.intel64.mdarray | chainerx.ndarray)
    assert chainer.__version__ == "7.8.1"
    assert "float" not in vars(np)  # `install` leaves other libraries alone
    initializers._get_initializer(2.5)(array := np.empty(2))
    assert array.tolist() == [2.5, 2.5]
    for call in cuda.init, lambda: cuda.gpuarray.minimum(array, 1):
        with pytest.raises(RuntimeError, match="GPU"):
            call()


def test_hints_for_speed_change_no_result(chainer):
    @chainer.static_graph
    @chainer.static_code()
    @chainer.cuda.fuse(kernel_name="twice")
    def twice(x):
        return 2 * x

    chainer.cuda.set_max_workspace_size(512)
    assert (twice(4), chainer.backends.cuda.get_max_workspace_size()) == (8, 512)


def test_what_libraries_on_top_of_chainer_reach_into(chainer):
    layer = ct.links.NStepBiLSTM(1, 2, 3, 0)
    assert (layer.n_cells, layer.n_weights, layer.use_bi_direction) == (2, 8, True)
    layer = ct.links.NStepGRU(1, 2, 3, 0)
    assert (layer.n_cells, layer.n_weights, layer.use_bi_direction) == (1, 6, False)
    assert layer._device_id is None
    assert ct.Sequential(layer, abs)._layers == [layer, abs]
    assert isinstance(layer[0].w0.node, chainer.variable.VariableNode)
    chainer.backend.copyto(array := np.zeros((2, 2)), np.arange(2))
    assert isinstance(array, chainer.get_array_types())
    assert chainer.utils.sum_to(array, (1, 2)).tolist() == [[0, 2]]
    assert chainer.utils.force_type(np.dtype("e"), 0.1) == np.float16(0.1)
    assert chainer.dataset.convert._concat_arrays([[1, 2], [3]], -1).tolist() == [[1, 2], [3, -1]]
    device = chainer.get_device(-1)
    assert ct.initializers.generate_array(ct.initializers.One(), 1, np, device=device) == 1


def test_a_child_that_is_replaced_through_the_private_list_is_the_one_that_runs(chainer):
    model, new = chainer.ChainList(ct.links.Linear(1, 1)), ct.links.Linear(1, 1)
    model._children[0] = new
    assert model[0] is next(iter(model)) is next(model.children()) is new


def test_a_summarys_count_is_saved_as_the_integer_that_chainer_can_load():
    for weight, kind in (2, "i"), (0.5, "f"):
        summary, loaded, saved = ct.Summary(), ct.Summary(), ct.serializers.DictionarySerializer()
        summary.add(3.0, weight)
        saved.save(summary)
        ct.serializers.NpzDeserializer(saved.target).load(loaded)
        assert (saved.target["_n"].dtype.kind, loaded.compute_mean()) == (kind, 3)


def test_the_aids_to_debugging(chainer, capsys, monkeypatch):
    with chainer.DebugMode(True), chainer.using_config("of_my_own", 7):
        chainer.config.show()
    shown = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert (shown["debug"], shown["of_my_own"], shown["dtype"]) == ("True", "7", "float32")
    assert "mean=2.00000000, std=1.00000000" in ct.Variable(np.array([1.0, 3])).debug_print()
    with pytest.warns(FutureWarning, match="mine is experimental"):
        chainer.utils.experimental("mine")
    monkeypatch.setattr(chainer, "disable_experimental_feature_warning", True)
    chainer.utils.experimental("mine")


def test_a_check_that_shapes_broadcast(chainer):
    class Sum(chainer.FunctionNode):
        def check_type_forward(self, types):
            chainer.utils.type_check.expect_broadcast_shapes(types[0].shape, types[1].shape)

        def forward(self, inputs):
            return (inputs[0] + inputs[1],)

    assert Sum().apply((np.ones((2, 1)), np.ones(3)))[0].shape == (2, 3)
    with pytest.raises(chainer.utils.type_check.InvalidType, match=r"\(2,\), \(3,\)"):
        Sum().apply((np.ones(2), np.ones(3)))


def test_a_cached_file_is_made_once_and_only_whole(chainer, tmp_path):
    def make(draft, fails=False):
        pathlib.Path(draft).write_text("stored")
        return 1 / 0 if fails else "made"

    def fetch(creator):
        return chainer.dataset.cache_or_load_file(tmp_path / "a", creator, pathlib.Path.read_text)

    with pytest.raises(ZeroDivisionError):
        fetch(lambda draft: make(draft, fails=True))
    assert not any(tmp_path.iterdir())
    assert [fetch(make), fetch(make)] == ["made", "stored"]


def test_old_ways_to_cut_a_graph(chainer):
    x = ct.Variable(np.ones(1))
    for name in "creator", "creator_node":
        hidden = x * 2
        creator, y = getattr(hidden, name), hidden * 3
        setattr(hidden, name, None)
        assert ct.grad([y], [x]) == [None]
        setattr(hidden, name, creator)
        assert ct.grad([y], [x])[0].item() == 6
    extension = chainer.training.extensions.unchain_variables()
    extension(types.SimpleNamespace(observation={"y": y, "count": 3}))
    assert y.creator is hidden.creator is None


@pytest.mark.parametrize(
    "statement",
    [
        "chainer.distributions",
        "chainer.functions.roi_pooling_2d",
        "ct.links.VGG16Layers",
        "import chainer.distributions",
        "from chainer.functions import crf1d",
        "from chainer.cuda import get_cudnn_dropout_states",
    ],
)
def test_a_name_that_is_left_out_points_to_the_guide(chainer, statement):
    with pytest.raises((AttributeError, ImportError), match=r"left out: see docs/migrating\.md"):
        exec(statement, {"chainer": chainer, "ct": ct})


def test_the_names_exist_only_after_install_and_never_beside_the_real_package(tmp_path):
    (tmp_path / "mxnet.py").write_text("")
    program = """
        import importlib.util, catenary.compat
        assert importlib.util.find_spec("chainer") is None
        import mxnet
        catenary.compat.install()
    """
    error = python("-c", textwrap.dedent(program), cwd=tmp_path).stderr
    assert "RuntimeError: mxnet is already imported, from" in error


PROGRAM = """
import sys
import chainer, mxnet
import sibling

import collections, numpy
assert numpy.zeros(1, numpy.int).dtype == int and numpy.product([2, 3]) == 6
assert isinstance([], collections.Iterable)

print(__name__, sys.argv[1:], chainer.Variable.__module__.partition(".")[0])
sys.exit(3)
"""


@pytest.mark.parametrize(
    "command", [["folder/program.py"], ["-m", "program"]], ids=["script", "-m"]
)
def test_a_program_runs_with_its_arguments(tmp_path, command):
    folder = tmp_path / "folder"
    folder.mkdir()
    (folder / "program.py").write_text(PROGRAM)
    (folder / "sibling.py").write_text("")
    arguments = ["--compile", "-m", "x", "--", "-h"]
    cwd = folder if "-m" in command else tmp_path
    done = python("-m", "catenary.compat", *command, *arguments, cwd=cwd)
    assert (done.stdout, done.returncode) == (f"__main__ {arguments} catenary\n", 3)


@pytest.mark.parametrize(
    ("command", "message"),
    [([], "give a script"), (["nowhere.py"], "no file nowhere.py"), (["-m", "no"], "no module")],
)
def test_a_bad_command_is_named(command, message):
    done = python("-m", "catenary.compat", *command)
    assert done.returncode == 2 and message in done.stderr
