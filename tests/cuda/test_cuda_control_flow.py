"""`scan`, `while_loop` and `cond` on a GPU, against Python loops on the CPU."""

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from tests.transforms.test_control_flow import OURS, PYTHON, first_order, natively, points


def loss(m, w, x):
    def shrink(h):
        return m.while_loop(lambda v: F.sum(v * v).array > 0.5, lambda v: v * 0.7, h, max_steps=9)

    def body(h, row):
        h = m.cond(row.array[0] > 0, shrink, lambda h: F.tanh(w @ h), h + row)
        return h, h[0]

    h, ys = m.scan(body, x[0], x)
    return F.sum(h) + F.sum(m.vmap(lambda row: F.sum(shrink(row)))(x) * ys)


@pytest.mark.parametrize("wrap", [lambda f: f, natively])
def test_values_and_gradients(device, wrap):
    step = wrap(lambda w, x: first_order(lambda w, x: loss(OURS, w, x), w, x))
    for point in points():
        y, slopes = step(*device.send(point))
        value, gradients = first_order(lambda w, x: loss(PYTHON, w, x), *point)
        for found, expected in zip([y, *slopes], [value, *gradients], strict=True):
            assert ct.get_device(found.device) == device
            np.testing.assert_allclose(found.array.get(), expected.array, 1e-9, 1e-12)
