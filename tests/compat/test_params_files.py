"""MXNet's .params files, in both directions."""

import pathlib
import struct

import numpy as np
import pytest

from catenary import using_config

GOLDEN = pathlib.Path(__file__).parents[1] / "golden"
DTYPES = pathlib.Path(__file__).with_name("dtypes.params")


def mlp(mx, last=3):
    nn = mx.gluon.nn
    net = nn.Sequential()
    net.add(nn.Dense(8, activation="relu"), nn.Dense(6, activation="tanh"), nn.Dense(last))
    return net


def test_mxnets_file_gives_its_outputs_gradients_and_update(mx):
    with np.load(GOLDEN / "gluon_mlp_io.npz") as file:
        recorded = dict(file)
    net = mlp(mx)
    net.load_parameters(GOLDEN / "gluon_mlp.params")
    with mx.autograd.record():
        y = net(mx.nd.array(recorded["x"]))
        loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()(y, mx.nd.array(recorded["t"]))
    loss.backward()
    mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1}).step(5)
    found = {"y": y, "loss": loss}
    for i, layer in enumerate(net):
        for name, parameter in ("weight", layer.weight), ("bias", layer.bias):
            found |= {f"grad/{i}.{name}": parameter.grad(), f"after1/{i}.{name}": parameter.data()}
    for key, array in found.items():
        np.testing.assert_allclose(array.asnumpy(), recorded[key], 1e-4, 1e-5, err_msg=key)


def test_we_write_the_bytes_that_mxnet_does(mx, tmp_path):
    net = mlp(mx)
    net.load_parameters(GOLDEN / "gluon_mlp.params")
    net.save_parameters(tmp_path / "net")
    assert (tmp_path / "net").read_bytes() == (GOLDEN / "gluon_mlp.params").read_bytes()
    arrays = mx.nd.load(DTYPES)
    for dtype, array in arrays.items():
        np.testing.assert_array_equal(array, np.arange(6, dtype=dtype).reshape(2, 3), strict=True)
    mx.nd.save(tmp_path / "arrays", arrays)
    assert (tmp_path / "arrays").read_bytes() == DTYPES.read_bytes()


def test_lists_and_files_by_full_name(mx, tmp_path):
    mx.nd.save(tmp_path / "list", [mx.nd.ones(2), mx.nd.zeros((1, 3))])
    assert [x.shape for x in mx.nd.load(tmp_path / "list")] == [(2,), (1, 3)]
    first, second = (mx.gluon.nn.Dense(2, in_units=3, prefix="d_") for _ in range(2))
    first.initialize()
    exported = {f"arg:{name}": p.data() for name, p in first.collect_params().items()}
    mx.nd.save(tmp_path / "exported", exported)
    second.load_parameters(tmp_path / "exported")
    assert mx.test_utils.same(second.weight.data(), first.weight.data())


@pytest.mark.parametrize("fault", ["shape", "missing", "extra", "dtype"])
def test_a_file_that_does_not_fit_changes_nothing(mx, tmp_path, fault):
    arrays = mx.nd.load(GOLDEN / "gluon_mlp.params")
    bias = arrays.pop("2.bias")
    faults = {"shape": mx.nd.ones(4), "extra": bias, "dtype": bias.astype("float64")}
    arrays |= {"2.bias": faults[fault]} if fault in faults else {}
    arrays |= {"3.bias": bias} if fault == "extra" else {}
    mx.nd.save(tmp_path / "bad", arrays)
    net = mlp(mx)
    net.initialize(mx.init.One())
    with pytest.raises(mx.MXNetError, match=r"nothing was loaded from .*bad: .*bias"):
        net.load_parameters(tmp_path / "bad")
    assert net[0].weight.shape == (8, 0)
    assert not net[0].bias.data().asnumpy().any()


def test_each_truncation_and_random_damage_gives_a_clean_error(mx, tmp_path):
    whole, path, rng = DTYPES.read_bytes(), tmp_path / "damaged", np.random.default_rng(0)
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(mx.MXNetError, match=r"damaged is not a whole \.params file"):
            mx.nd.load(path)
    refused = 0
    for _ in range(500):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(len(whole), size=2)] = rng.integers(256, size=2)
        path.write_bytes(damaged)
        try:
            mx.nd.load(path)
        except mx.MXNetError:
            refused += 1
    assert 100 < refused < 500


def test_a_header_that_claims_too_much_is_refused_before_allocating(mx, tmp_path):
    header = struct.pack("<3QI2i2q3i", 0x112, 0, 1, 0xF993FAC9, 0, 2, 2**30, 2**30, 1, 0, 0)
    (tmp_path / "huge").write_bytes(header)
    with pytest.raises(mx.MXNetError, match=r"array 0 needs 4,611,686,018,427,387,904 bytes"):
        mx.nd.load(tmp_path / "huge")


def test_a_failed_save_leaves_the_old_file(mx, tmp_path):
    mx.nd.save(tmp_path / "file", [mx.nd.ones(2)])
    with pytest.raises(mx.MXNetError, match="int16"):
        mx.nd.save(tmp_path / "file", [mx.nd.zeros(2), mx.nd.zeros(2, dtype="int16")])
    assert mx.nd.load(tmp_path / "file")[0].sum() == 2
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_limit_on_a_load_applies(mx):
    size = DTYPES.stat().st_size
    with using_config("max_load_bytes", size // 2), pytest.raises(mx.MXNetError, match="limit"):
        mx.nd.load(DTYPES)
    with using_config("max_load_bytes", size):
        assert len(mx.nd.load(DTYPES)) == 7


@pytest.mark.parametrize(
    ("saved", "options", "message"),
    [
        ({"0.weight": 1.0, "1.weight": 2.0}, {}, "0.weight and 1.weight differ"),
        ({"arg:0.weight": 1.0, "aux:0.weight": 2.0}, {}, "one name twice"),
        ({"0.weight": 1e300}, {"cast_dtype": True}, "0.weight has values that do not fit"),
        ({"fc.weight": 1.0}, {"allow_missing": True, "ignore_extra": True}, "none of its names"),
    ],
)
def test_a_file_that_would_lose_a_value_is_refused(mx, tmp_path, saved, options, message):
    net, first = mx.gluon.nn.Sequential(), mx.gluon.nn.Dense(1, in_units=1, use_bias=False)
    net.add(first, mx.gluon.nn.Dense(1, in_units=1, use_bias=False, params=first.params))
    dtype = "float64" if options.get("cast_dtype") else "float32"
    mx.nd.save(tmp_path / "once", {"1.weight": mx.nd.array([[5]])})
    mx.nd.save(tmp_path / "bad", {k: mx.nd.array([[x]], dtype=dtype) for k, x in saved.items()})
    net.load_parameters(tmp_path / "once")
    with pytest.raises(mx.MXNetError, match=message):
        net.load_parameters(tmp_path / "bad", **options)
    assert first.weight.data().asscalar() == 5
