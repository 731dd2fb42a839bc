"""Kinks, extremes and mistakes, for the functions in rows_arrays.py and rows_models.py."""

import functools

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary.utils.type_check import InvalidType
from tests.functions.table import MODES, run

M, IMAGES = np.ones((2, 3)), np.ones((1, 3, 2, 2))


def slopes(function, values, dtype=float):
    x = ct.Variable(np.array(values, dtype))
    return ct.grad([function(x)], [x])[0].array


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (F.relu6, [0, 6, 3], [0, 0, 1]),
        (lambda x: F.clipped_relu(x, 2.0), [0, 2], [0, 0]),
        (F.hard_sigmoid, [-2.5, 2.5, 0], [0, 0, 0.2]),
        (lambda x: F.selu(x, 3.0, 2.0), [0, np.inf], [6, 2]),
        (lambda x: F.prelu(x, np.array(0.0)), [0, np.inf], [1, 1]),
        (lambda x: F.maxout(x, 2), [[1, 1, 2, 3]], [[0.5, 0.5, 0, 1]]),
        (lambda x: F.normalize(x, 0.5), [[0, 0]], [[2, 2]]),
        (lambda x: F.contrastive(x, M[:1], np.array([0])), M[:1], [[0, 0, 0]]),
        (lambda x: F.huber_loss(x, 0 * M[:1], 2.0), [[2, -np.inf, 1]], [[2, -2, 1]]),
        (lambda d: F.fmod(np.array([1.0]), d), [0.1], [-9]),
    ],
)
def test_the_slope_at_an_edge(function, values, expected):
    np.testing.assert_array_equal(slopes(function, values), expected)


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (lambda x: F.normalize(x), np.float32([[3e38, 3e38]]), [[0.5**0.5] * 2]),
        (lambda x: F.mean_absolute_error(x, -x), np.float16([6e4, 0, 0, 0]), 3e4),
        (lambda x: F.triplet(x * 0, x, -x), np.float32([[1e30]]), 0.2),
        (lambda x: F.local_response_normalization(x, 1, 0, 1, 0.5), np.float32([[1e30]]), [[1]]),
        (lambda x: F.gaussian_nll(x, x * 0, x / 20, "no"), np.float16([400]), [10.919]),
        (F.det, np.diag(np.float16([1e3, 1e3, 1e-2])), 1e4),
        (
            lambda x: F.resize_images(x, (1, 3))[0, 0, 0],
            np.float32([[[[1, np.inf]]]]),
            [1, np.inf, np.inf],
        ),
    ],
)
def test_no_intermediate_overflows(function, values, expected):
    y = function(values)
    assert y.dtype == values.dtype
    np.testing.assert_allclose(y.array, expected, 1e-3)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *[(mode, {}) for mode in "constant edge wrap reflect symmetric linear_ramp".split()],
        *[(mode, {}) for mode in "maximum minimum mean median".split()],
        ("constant", {"constant_values": ((1, 2), (3, 4), (5, 6))}),
        ("linear_ramp", {"end_values": (1, -2)}),
        ("reflect", {"reflect_type": "odd"}),
        ("median", {"stat_length": ((1, 9), (2, 2), (3, 2))}),
    ],
)
def test_pad_agrees_with_numpy(mode, options):
    x, widths = np.random.default_rng(0).normal(size=(1, 2, 3)), ((2, 0), (1, 5), (0, 2))
    expected = np.pad(x, widths, mode, **options)
    np.testing.assert_allclose(F.pad(x, widths, mode, **options).array, expected, 0, 1e-14)


MOVES = {
    "fliplr": np.fliplr,
    "flipud": np.flipud,
    "moveaxis": lambda x: np.moveaxis(x, 1, -1),
    "depth2space": lambda x: F.depth2space(x, 2),
    "space2depth": lambda x: F.space2depth(x, 2),
    "im2col": lambda x: F.im2col(x, 2, pad=1),
    "pad with ones": lambda x: F.pad(x, 1, "constant", constant_values=1),
    **{
        f"pad by {mode}": functools.partial(F.pad, pad_width=1, mode=mode)
        for mode in ("constant", "edge", "wrap", "reflect", "symmetric")
    },
}


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
@pytest.mark.parametrize("name", MOVES)
def test_a_function_that_only_moves_elements_takes_any_dtype(name, dtype):
    x = np.random.default_rng(0).integers(0, 2 if dtype is bool else 99, (2, 4, 2, 2)).astype(dtype)
    expected = MOVES[name](ct.Variable(x.astype(float))).array.astype(dtype)
    step = ct.compile(lambda x: MOVES[name](ct.Variable(x)))
    for _ in range(3 if dtype is np.uint8 else 1):
        np.testing.assert_array_equal(step(x).array, expected, strict=True)


def test_a_numpy_scalar_on_either_side_gives_a_number_its_dtype():
    assert F.where(M > 0, 1, np.float64(2)).dtype == F.where(M > 0, np.float64(1), 2).dtype == float


def test_negative_axes_count_from_the_end():
    x, order = np.arange(6.0).reshape(3, 2), np.array([1, 0])
    np.testing.assert_array_equal(F.permutate(x, order, -1).array, x[:, ::-1])
    np.testing.assert_array_equal(F.maxout(x, 2, -1).array, x[:, 1:])


def test_a_weight_in_r2_score_repeats_its_example():
    pred, true = np.random.default_rng(0).normal(size=(2, 3, 2))
    found = F.r2_score(pred, true, np.array([2, 0, 1]), "raw_values")
    expected = F.r2_score(pred[[0, 0, 2]], true[[0, 0, 2]], None, "raw_values")
    np.testing.assert_allclose(found.array, expected.array)
    assert F.r2_score(pred[:, 0], np.full(3, 0.1)).item() == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("function", "wrong", "error"),
    [
        (lambda t: F.permutate(M, t, inv=True), [1, 1], ValueError),
        (lambda t: F.permutate(M, t, inv=True), [0, 2], ValueError),
        (lambda t: F.select_item(M, t), [0, 3], IndexError),
        (lambda t: F.hinge(M, t), [0, 3], IndexError),
        (lambda t: F.recall(M, t, 3), [0, -2], ValueError),
    ],
)
def test_a_wrong_index_raises(mode, function, wrong, error):
    with pytest.raises(error, match=r"once|out of bounds|negative"):
        run(mode, function, [np.array([1, 0])], [np.array(wrong)])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.pad(M, 1, "mirror"), ValueError, "mode must be one of"),
        (lambda: F.pad(M, 1, "edge", end_values=1), ValueError, "takes no end_values"),
        (lambda: F.pad(M, -1, "edge"), ValueError, "must not be negative"),
        (lambda: F.pad(M, (1, 2, 3), "edge"), ValueError, "no pair for each of 2 axes"),
        (lambda: F.pad(M, 1, "reflect", reflect_type="both"), ValueError, "'even' or 'odd'"),
        (lambda: F.pad(M.astype(int), 1, "mean"), InvalidType, "'mean' computes, must be float"),
        (lambda: F.resize_images(IMAGES > 0, (2, 2)), InvalidType, "must be floating-point"),
        (lambda: F.where(M > 0, 1, 2), TypeError, "where: two Python numbers give no dtype"),
        (lambda: F.maximum(1.0, 2.0), TypeError, "maximum: two Python numbers give no dtype"),
        (lambda: F.tile(M, -1), ValueError, "must not be negative"),
        (lambda: F.repeat(M, (1, 2), 1), ValueError, "2 counts for an axis of length 3"),
        (lambda: F.scatter_add(M, 0, M), ValueError, r"a\[slices\] has the shape \(3,\)"),
        (lambda: F.depth2space(IMAGES, 2), ValueError, "3 channels"),
        (lambda: F.space2depth(IMAGES, 3), ValueError, "2 by 2 pixels"),
        (lambda: F.resize_images(IMAGES, (2, 2), mode="cubic"), ValueError, "'nearest'"),
        (lambda: F.copy(M, 0), RuntimeError, "GPU"),
        (lambda: F.bias(M, np.ones(2)), InvalidType, "does not fit"),
        (lambda: F.bilinear(M, M, np.ones((3, 3, 1)), b=np.ones(1)), ValueError, "all of V1"),
        (lambda: F.rrelu(M, 0.5, 0.25), ValueError, "0 <= l < u < 1"),
        (lambda: F.gumbel_softmax(M, 0), ValueError, "tau must be positive"),
        (lambda: F.triplet(M, M, M, margin=0), ValueError, "margin must be positive"),
        (lambda: F.gaussian_nll(M, M, M, "all"), ValueError, "'sum', 'mean' or 'no'"),
        (lambda: F.forget(lambda x: [x], M), RuntimeError, "tuple of them: list"),
        (lambda: L.Bias(1, 3)(M, M), ValueError, "takes one input"),
        (lambda: L.Scale(bias_term=True), ValueError, "needs W_shape or bias_shape"),
        (lambda: L.Bilinear(1, 1, 1, initial_bias=0), ValueError, "a tuple"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
