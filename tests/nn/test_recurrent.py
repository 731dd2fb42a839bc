"""The NStep and GRU links, against what Chainer 7.8.1 computed from the same seeds."""

from pathlib import Path

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary.utils.type_check import InvalidType
from tests.compiler.capture.twins import like_eager

GOLDEN = Path(__file__).parents[1] / "golden"
KINDS = ["LSTM", "GRU", "RNNTanh", "RNNReLU"]
NAMES = [f"NStep{both}{kind}" for both in ("", "Bi") for kind in KINDS]


def golden(name):
    with np.load(GOLDEN / f"{name}.npz") as archive:
        return dict(archive)


def sequences(*lengths, features=2):
    return [np.random.randn(length, features).astype("f") for length in lengths]


@pytest.mark.parametrize("name", [*NAMES, "GRU", "StatelessGRU"])
def test_first_weights_outputs_and_gradients_are_chainers(name, monkeypatch):
    monkeypatch.setattr(ct.global_config, "dtype", np.float64)
    random, bias = np.random.RandomState(1), ct.initializers.Normal(0.5)

    def draw(*shapes):
        return [ct.Variable(random.randn(*shape)) for shape in shapes]

    if name in NAMES:
        link = getattr(L, name)(2, 2, 3, 0.0, initial_bias=bias)
        states = draw(*[(len(link), 4, 3)] * (1 + ("LSTM" in name)))
        xs = draw((2, 2), (4, 2), (1, 2), (2, 2))
        *final, ys = link(*states, xs)
        ys = final + ys
    else:
        link, ys = getattr(L, name)(2, 3, bias_init=bias), []
        states, xs = draw(*[(2, 3)] * (name != "GRU")), draw(*[(2, 2)] * 3)
        for x in xs:
            ys.append(link(x) if name == "GRU" else link((states + ys)[-1], x))
    link.cleargrads()
    y = F.concat([y.reshape(-1) for y in ys], 0)
    F.sum(F.sin(y + np.arange(y.size))).backward()
    gradient = np.concatenate([v.grad.ravel() for v in (*states, *xs, *link.params())])
    recorded = golden("recurrent")
    np.testing.assert_allclose(y.array, recorded[f"{name}/y"], atol=1e-13)
    np.testing.assert_allclose(gradient, recorded[f"{name}/grad"], atol=1e-12)


def test_a_file_that_chainer_saved():
    link, io = L.NStepLSTM(2, 4, 5, 0.0), golden("nstep_lstm_io")
    ct.serializers.load_npz(GOLDEN / "nstep_lstm.npz", link)
    hy, cy, ys = link(None, None, [io["x0"], io["x1"], io["x2"]])
    for key, y in zip(["hy", "cy", "y0", "y1", "y2"], [hy, cy, *ys], strict=True):
        np.testing.assert_allclose(y.array, io[key], rtol=1e-4, atol=1e-6, strict=True)


@pytest.mark.parametrize("lengths", [(0, 2), (0, 0)])
def test_an_empty_sequence_keeps_its_state(lengths):
    hx = np.random.randn(2, 2, 3).astype("f")
    hy, ys = L.NStepBiGRU(1, 2, 3, 0.0)(hx, sequences(*lengths))
    np.testing.assert_array_equal(hy.array[:, 0], hx[:, 0])
    assert [y.shape for y in ys] == [(length, 6) for length in lengths]


def test_dropout_acts_between_layers_and_only_in_training():
    link, xs = L.NStepRNNReLU(2, 1, 1, 0.5, initialW=1), [np.ones((1, 1), "f")] * 30
    first, second = link(None, xs)[0].array[..., 0]
    assert (set(first), set(second)) == ({1}, {0, 2})
    with ct.using_config("train", False):
        assert (link(None, xs)[0].array == 1).all()


def test_a_training_step_compiles_whole():
    def scenario(wrap):
        model = ct.Chain(stack=L.NStepBiRNNTanh(2, 2, 3, 0.25), top=L.GRU(None, 2))
        optimizer = ct.optimizers.SGD(0.1).setup(model)

        @wrap
        def step(xs):
            hy, ys = model.stack(None, xs)
            loss = F.sum(model.top(hy[-1])) + F.sum(F.concat(ys, 0) ** 2)
            optimizer.update(lambda: loss)
            loss.unchain_backward()
            return loss.array

        for _ in range(5):
            yield step(sequences(1, 2)), model.top.h

    assert "call" not in like_eager(scenario, compilations=1).graph()


@pytest.mark.parametrize("name", ["NStepGRU", pytest.param("NStepBiLSTM", marks=pytest.mark.slow)])
def test_long_sequences_compile_to_loops(name):
    def graph_lines(length):
        def scenario(wrap):
            link = getattr(L, name)(1, 2, 3, 0.0)
            states = [None] * link.n_cells

            @wrap
            def step(xs):
                hy, *_, ys = link(*states, xs)
                link.cleargrads()
                (F.sum(hy) + F.mean(F.concat(ys, 0) ** 2)).backward()
                return [p.grad for p in link.params()]

            for _ in range(4):
                yield step(sequences(length, 2 * length, length + 1))

        return like_eager(scenario, compilations=1).graph().count("\n")

    assert graph_lines(40) < 1.1 * graph_lines(4)


def test_a_gru_continues_from_a_state_and_forgets_it():
    link, (x,) = L.GRU(2, 3), sequences(4)
    first, second = link(x).array, link(x).array
    link.reset_state()
    np.testing.assert_array_equal(link(x).array, first)
    link(x)
    link.set_state(first)
    np.testing.assert_array_equal(link(x).array, second)
    with pytest.raises(InvalidType, match=r"state of shape \(1, 3\), not \(4, 3\)"):
        link(x[:1])


def zeros(*shape, dtype="f"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"xs": []}, "at least one array"),
        ({"xs": [zeros(1, 2), zeros(2, 2)]}, "must fall"),
        ({"xs": [zeros(3, 2)]}, "at most the 2 rows"),
        ({"xs": [zeros(2, 2), zeros(2, 3)]}, "same features"),
        ({"xs": [zeros(2, 4)]}, r"ws\[0\]\[0\] needs the shape \(3, 4\)"),
        ({"xs": [zeros(2, 2, dtype="d")]}, "dtypes"),
        ({"cx": zeros(1, 1, 3)}, "cx must have the shape"),
        ({"n_layers": 2}, r"hx must have the shape \(2,"),
        ({"bs": [[zeros(3)] * 7]}, "bs must hold 1 lists, of 8"),
    ],
)
def test_bad_input_is_named(change, message):
    link, state = L.NStepLSTM(1, 2, 3, 0.0), zeros(1, 2, 3)
    good = {"n_layers": 1, "hx": state, "cx": state, "ws": link.ws, "bs": link.bs}
    with pytest.raises(InvalidType, match=message):
        F.n_step_lstm(dropout_ratio=0, **(good | {"xs": [zeros(2, 2)]} | change))


def test_a_state_for_another_number_of_sequences():
    with pytest.raises(InvalidType, match="hx is for 3 sequences, but xs has 2"):
        L.NStepGRU(1, 2, 3, 0.0)(zeros(1, 3, 3), sequences(1, 2))
