"""Devices, links, trees and transforms on the GPU, each against the CPU."""

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary import cuda
from tests.cuda.twins import CPU, assert_twins, data, on_both, state_of, trained


def test_names_and_transfers(cupy):
    device = ct.get_device(0)
    names = "@cupy:0", "0", np.int64(0), cupy.cuda.Device(0), (cupy, 0), device
    assert {ct.get_device(name) for name in names} == {device} != {CPU}
    with pytest.raises(ValueError, match=r"^\(cupy, -1\) names no GPU"):
        ct.get_device((cupy, -1))
    assert (device.xp, device.device.id, cuda.cupy, cuda.available) == (cupy, 0, cupy, True)
    x, nothing, number = cuda.to_gpu((np.arange(3.0), None, 2))
    assert isinstance(x, cuda.ndarray) and nothing is None and number.get() == 2
    assert device.send(x) is x and cuda.to_cpu(x).tolist() == [0, 1, 2]
    assert cuda.get_device_from_array(np.ones(1), x).id == cuda.get_device_from_id(0).id == 0
    assert cuda.get_array_module(np.ones(1), ct.Variable(x)) is cupy
    assert repr(ct.Variable(x)) == "variable([0., 1., 2.])"
    with pytest.raises(ValueError, match="there is no GPU 999"):
        ct.get_device(999)


@pytest.mark.parametrize("dtype", ["e", "f", "d"])
def test_a_transfer_keeps_every_bit(device, dtype):
    for value in -0.0, np.finfo(dtype).smallest_subnormal, -np.nan:
        for x in np.array(value, dtype), np.full((2, 1), value, dtype):
            back = CPU.send(device.send(x))
            assert (back.shape, back.tobytes()) == (x.shape, x.tobytes())


def test_mixed_devices_are_refused_and_change_nothing(device):
    model, optimizer = trained(device, steps=1)
    before, (x, t), on_host = state_of(model, optimizer), data(device), data(CPU)
    v = ct.Variable(x)
    for mistake in [
        lambda: optimizer.update(model, on_host[0], t),
        lambda: optimizer.update(model, x, on_host[1]),
        lambda: v + on_host[0],
        lambda: ct.Variable(on_host[0]) * x,
        lambda: F.concat([v, on_host[0]]),
        lambda: ct.Variable(on_host[0])[t],
        lambda: setattr(v, "grad", on_host[0]),
        lambda: ct.full_norm([x, on_host[0]]),
    ]:
        with ct.using_config("train", False), pytest.raises(TypeError, match="different devices"):
            mistake()
    assert_twins(state_of(model, optimizer), before, 0)


def test_work_happens_on_the_gpu_in_use(machine):
    model, x = L.Linear(2).to_gpu(1), cuda.to_gpu(np.ones((1, 3), "f"), 1)
    assert model.device == model.W.device == ct.Variable(x).device == ct.get_device(1)
    with ct.using_device(1):
        assert model(x).device.name == "@cupy:1"
    with pytest.raises(ValueError, match=r"on GPU 1, but GPU 0 is in use.*using_device\(1\)"):
        model(x)
    with pytest.raises(TypeError, match="@cupy:0 and @cupy:1"):
        F.concat([cuda.to_gpu(x, 0), x])


def test_an_index_out_of_range_does_not_wrap_round(device):
    x = ct.Variable(device.send(np.ones((3, 4), "f")))
    bad, mask = device.send(np.array([0, -5, 1])), np.array([True, False, True])
    for mistake in [
        lambda: x[[0, 3]],
        lambda: x[..., bad],
        lambda: x[mask, [0, 4]],
        lambda: F.embed_id(bad, x),
        lambda: F.select_item(x, bad),
        lambda: F.scatter_add(x, [3], x[:1]),
    ]:
        with pytest.raises(IndexError, match="out of bounds"):
            mistake()
    assert x[mask, [-4, 3]].shape == (2,)


def test_users_nodes_and_kernels_are_dispatched(device):
    class Leak(ct.FunctionNode):
        def forward_gpu(self, inputs):
            return (cuda.elementwise("T x", "T y", "y = x > 0 ? x : x / 2", "leak")(*inputs),)

        def backward(self, indexes, grads):
            return (grads[0] * 3,)

    class Squares(ct.Function):
        def forward_gpu(self, inputs):
            return (cuda.reduce("T x", "T y", "x * x", "a + b", "y = a", "0", "squares")(*inputs),)

        def backward_gpu(self, inputs, grads):
            return (2 * inputs[0] * grads[0],)

    x = ct.Variable(device.send(np.array([-2, 3], "f")))
    y = Squares()(*Leak().apply((x,)))
    y.backward()
    assert (y.item(), x.grad.tolist()) == (10, [-6, 18])
    assert cuda.elementwise("T x", "T y", "y = x", "a") is cuda.elementwise(
        "T x", "T y", "y = x", "a"
    )


def sequences(x):
    return [x[:2], x[:4], x[1:2]]


def spectral():
    return L.Linear(3).add_hook(ct.link_hooks.SpectralNormalization(use_gamma=True))


#: A maker, the shape of its input, and how to call it.
LINKS = {
    "Linear": (lambda: L.Linear(3), (4, 5)),
    "spectral": (spectral, (4, 5)),
    "Convolution1D": (lambda: L.Convolution1D(None, 2, 3, pad=1), (2, 2, 5)),
    "Convolution2D": (lambda: L.Convolution2D(None, 4, 3, 2, 1, groups=2), (2, 2, 5, 5)),
    "Deconvolution2D": (lambda: L.Deconvolution2D(None, 2, 3, 2), (2, 2, 3, 3)),
    "BatchNormalization": (lambda: L.BatchNormalization(axis=0, use_beta=False), (4, 3)),
    "LayerNormalization": (L.LayerNormalization, (4, 3)),
    "GroupNormalization": (lambda: L.GroupNormalization(2), (2, 4, 3)),
    "EmbedID": (lambda: L.EmbedID(3, 2, ignore_label=0), (5,), lambda f, x: f((x > 0).astype("i"))),
    "LSTM": (lambda: L.LSTM(3), (4, 2), lambda f, x: f(x) + F.sum(f(x[:2]))),
    "GRU": (lambda: L.GRU(2, 3), (4, 2), lambda f, x: f(x) + f(x)),
    "NStepBiLSTM": (
        lambda: L.NStepBiLSTM(2, 2, 3, 0.3),
        (4, 2),
        lambda f, x: f(None, None, sequences(x))[0],
    ),
    "NStepGRU": (lambda: L.NStepGRU(1, 2, 3, 0), (4, 2), lambda f, x: f(None, sequences(x))[1][1]),
    "PReLU": (lambda: L.PReLU((3,)), (4, 3)),
    "Swish": (lambda: L.Swish(None), (4, 3)),
    "Scale": (lambda: L.Scale(W_shape=(3,), bias_term=True), (4, 3)),
    "Bilinear": (lambda: L.Bilinear(3, 3, 2), (4, 3), lambda f, x: f(x, x)),
    "Maxout": (lambda: L.Maxout(3, 2, 2), (4, 3)),
    "Highway": (lambda: L.Highway(3), (4, 3)),
}


@pytest.mark.parametrize("name", LINKS)
def test_links(device, name):
    make, shape, *call = LINKS[name]

    def run(device):
        link, x = make().to_device(device), device.send(np.random.randn(*shape).astype("f"))
        y = call[0](link, x) if call else link(x)
        link.cleargrads()
        F.sum(F.sin(y)).backward()
        return [y, *(p.grad for p in link.params())], state_of(link)

    on_both(device, run)


def test_trees_transforms_and_random_numbers(device):
    def run(device):
        x, w = device.send([np.random.randn(4, 3), np.random.randn(3)])
        tree = {"a": x, "b": [ct.Variable(w), None]}

        def f(w):
            return F.sum(F.tanh(x * w))

        single = ct.func.vmap(lambda row: F.dropout(row * w))
        return [
            ct.full_norm(tree, 3),
            ct.clip_gradient(tree, 0.5)["a"],
            ct.normalize_gradient([x.astype("f")])[0],
            ct.func.grad(f)(w),
            np.concatenate([w, w * np.tanh(ct.Variable(w))]),
            ct.func.hessian(f)(w),
            ct.func.laplacian(f)(w),
            *ct.func.jvp(f, (w,), (w,)),
            ct.func.grad(lambda x: F.sum(single(x) ** 2))(x),
            ct.random.uniform(-1, 1, 5, device=device),
            ct.random.normal(w, 2),
            ct.random.randint(-5, 2**40, (2, 2), "i8", device=device),
        ], {}

    on_both(device, run, 1e-6)


def test_minimize_and_gradient_checks(device):
    link, x = L.Linear(2, 1).to_device(device), device.send(np.eye(2, dtype="f"))
    assert ct.func.minimize(lambda: F.sum((link(x) - 3) ** 2), link).fun < 1e-8
    seed = device.send(np.ones((2, 1), "f"))
    ct.gradient_check.check_backward(link, x, seed, (link.W, link.b), dtype="d")
    (slope,) = ct.gradient_check.numerical_grad(lambda: (x * x,), (x,), (x + 1,), 0.25)
    ct.gradient_check.assert_allclose(slope, 4 * x)


def test_the_paths_that_the_table_does_not_take(device):
    def run(device):
        singular = ct.Variable(device.send(np.array([[1.0, 2, 3], [2, 4, 6], [0, 1, 1]])))
        x = ct.Variable(device.send(np.random.randn(3, 2).astype("f")))
        order, limits = device.send((np.array([2, 0, 1]), np.array([0.1, 0.5], "f")))
        with ct.using_config("debug", True):
            ys = [
                F.permutate(x, order, inv=True),
                F.forget(F.dropout, x),
                F.gradient_clip(x, limits),
                F.gradient_clip_norm(x, limits[1]),
                F.split_axis(x, 2, 1)[0],
                F.gumbel_softmax(x),
                F.rrelu(x),
                F.gaussian(x, x),
                F.floor(x),
            ]
            gradients = [ct.grad([F.sum(F.sin(y))], [x])[0] for y in ys]
        with pytest.raises(np.linalg.LinAlgError):
            F.inv(singular)
        return [*ys, *gradients, *ct.grad([F.det(singular)], [singular])], {}

    on_both(device, run)
