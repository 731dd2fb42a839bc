import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from tests.functions.table import MODES, run


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ratio", [0, 0.25, 0.875])
def test_the_stated_share_is_dropped_and_the_gradient_has_the_same_mask(mode, ratio):
    def step(array):
        x = ct.Variable(array)
        y, mask = F.dropout(x, ratio, return_mask=True)
        return y, mask, ct.grad([y], [x])[0]

    x = np.full((200, 200), 3, np.float32)
    y, mask, gradient = run(mode, step, [x], [x])
    assert set(np.unique(mask)) <= {0, np.float32(1 / (1 - ratio))}
    assert (mask == 0).mean() == pytest.approx(ratio, abs=0.01)
    np.testing.assert_array_equal(y.array, x * mask, strict=True)
    np.testing.assert_array_equal(gradient.array, mask, strict=True)


def test_masks_are_fresh_and_follow_numpys_seed():
    def two_masks():
        np.random.seed(5)
        return [F.dropout(np.ones(64)).array.tolist() for _ in range(2)]

    first, second = two_masks()
    assert first != second
    assert two_masks() == [first, second]


def test_nothing_is_dropped_outside_training():
    x = ct.Variable(np.ones(64))
    with ct.using_config("train", False):
        assert F.dropout(x).array is x.array
        y, mask = F.dropout(x, return_mask=True)
        assert y.array is x.array and mask is None


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalar_and_empty_inputs(shape):
    y = F.dropout(np.ones(shape, np.float16))
    assert (y.shape, y.dtype) == (shape, np.float16)
