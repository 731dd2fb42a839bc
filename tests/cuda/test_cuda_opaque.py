"""`ct.opaque` in a step on a GPU."""

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F


def test_it_gets_its_arrays_where_eager_code_has_them_once_a_call(device):
    seen, w = [], ct.Parameter(device.send(np.zeros(3)))

    @ct.opaque
    def solve(x, scale):
        seen.append((type(x), type(scale)))
        if len(seen) == 4:
            raise ArithmeticError
        return x * float(scale[0]), np.array(len(seen))

    @ct.compile
    def step(x, scale):
        w.cleargrad()
        y, count = solve(x + w.array, scale)
        F.sum(w * y).backward()
        w.array -= w.grad
        return count

    expected = np.zeros(3)
    for i in range(1, 7):
        x, scale = np.arange(3.0) * i, np.array([1 / i])
        if i == 4:
            with pytest.raises(ArithmeticError):
                step(device.send(x), scale)
        else:
            count = step(device.send(x), scale)
            assert type(count) is np.ndarray and count == i
            expected -= (x + expected) / i
        np.testing.assert_allclose(w.array.get(), expected, 1e-12)
    assert seen == [(device.xp.ndarray, np.ndarray)] * 6
    assert step.compilations == 1
