import pytest

import catenary as ct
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
