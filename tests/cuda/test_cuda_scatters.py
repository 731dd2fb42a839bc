"""The gradient of an array that is indexed many times, on the GPU."""

import numpy as np
import pytest

import catenary as ct
from tests.compiler.passes.test_scatters import INDICES, gradient_function, operands, plain_gradient


@pytest.mark.parametrize("name", ["rows", "one row", "a fixed list", "mixed"])
def test_the_gradient_is_the_sum_over_the_reads(device, name):
    x, ids = operands()
    compiled = ct.compile(gradient_function(INDICES[name]))
    for _ in range(3):  # the first call is eager
        found = compiled(device.send(x), device.send(ids))
        np.testing.assert_allclose(found.get(), plain_gradient(INDICES[name], x, ids), atol=1e-12)
    assert compiled.compilations == 1
