import numpy as np
import pytest

import catenary as ct
import catenary.links as L
from tests.functions.long_sums import CASES, check

N = 40_300
NATIVE = [
    "middle axis",
    "stack of products",
    "wide product",
    "convolution weight",
    "cumsum",
    "small embedding",
    "large embedding",
]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_eagerly(device, dtype):
    for case in CASES.values():
        check(case, N, dtype, lambda function, x: function(device.send(x)))


@pytest.mark.parametrize("name", NATIVE)
def test_compiled(device, nvrtc_too, name):
    def natively(function, x):
        step = ct.compile(function)
        results = [step(device.send(x)) for _ in range(4)]
        assert step.compilations == 1
        return results[-1]

    check(CASES[name], N, "float32", natively)


def test_statistics_whose_intermediate_values_are_out_of_range(device):
    values, summary = np.array([1.0, 2.0, 6.0]), ct.Summary()
    x = ct.Variable(device.send(values * 1e200))
    for i in range(len(x)):
        summary.add(x[i])
    found = [np.std(x).array, np.average(x, weights=x).array, *summary.make_statistics()]
    expected = [values.std(), np.average(values, weights=values), values.mean(), values.std()]
    np.testing.assert_allclose([float(y) / 1e200 for y in found], expected, 1e-14)


@pytest.mark.parametrize("wrap", [lambda f: f, ct.compile], ids=["eager", "compiled"])
def test_spectral_normalization_of_a_tiny_weight(device, wrap):
    link = L.Linear(2, 2, initialW=np.diag([4e-30, 1e-30])).to_device(device)
    link.add_hook(ct.link_hooks.SpectralNormalization())
    step = wrap(lambda x: link(x))
    y = [step(device.send(np.eye(2, dtype="f"))) for _ in range(10)][-1]
    np.testing.assert_allclose(y.array.get(), np.diag([1, 0.25]), 1e-6)
