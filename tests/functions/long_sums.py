"""Functions that add up very many tenths, each with its exact result."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import catenary as ct
import catenary.functions as F

#: What a sum may lose, however long. Adding 100,000 terms in turn loses 1e-4 and 2e-12.
TOLERANCES = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-13}


class LongSum(NamedTuple):
    """`function` of an array of tenths of `shape(n)` gives `expected(n, tenth)` everywhere."""

    function: Callable
    shape: Callable
    expected: Callable = lambda n, tenth: n * tenth


def leaf(x, *shape):
    return ct.Variable(ct.backend.get_array_module(x).ones(shape, x.dtype))


def pulled_back(function, x, *shape):
    """The gradient of a leaf of ones, where `x` is the gradient of `function(leaf)`."""
    weight = leaf(x, *shape)
    return ct.grad([function(weight)], [weight], [ct.Variable(x)])[0]


def same_ids(x):
    """Each names row 1."""
    return (x[:, 0] > 0).astype(np.int32)


def softmax_gradient(x):
    """That of the first score, for equal scores and a gradient of the others' probabilities."""
    scores = leaf(x, *x.shape)
    return ct.grad([F.log_softmax(scores, 0)[1:]], [scores], [ct.Variable(x[1:])])[0][0]


def cross_entropy_gradient(x):
    """That of the first score, for equal scores and another label."""
    scores = ct.Variable(x.T.astype(np.promote_types(x.dtype, "f")))
    losses = F.softmax_cross_entropy(scores, same_ids(x[:3]), reduce="no")
    return ct.grad([F.sum(losses)], [scores])[0][:, 0]


def ramp(x):
    """Zero, and then tenths."""
    return F.concat([x[:1] * 0, x[1:]], 0)


def rows(n):
    return n, 3


def middle(n):
    return 2, n, 3


def images(n):
    return n // 100, 2, 10, 10


CASES = {
    "middle axis": LongSum(lambda x: F.sum(x, 1), middle),
    "first axis": LongSum(lambda x: F.sum(x, 0), rows),
    "outer axes": LongSum(lambda x: F.sum(x, (0, 2, 3)), images),
    "transposed": LongSum(lambda x: F.sum(x.T, 1), rows),
    "reversed": LongSum(lambda x: F.sum(x[::-1, ::2], 0), rows),
    "all of a slice": LongSum(lambda x: F.sum(x[:, :2]) / 2, rows),
    "broadcast": LongSum(lambda x: F.sum(F.broadcast_to(x[0], x.shape), 0), rows),
    "sum_to": LongSum(lambda x: F.sum_to(x, (2, 1, 3)), middle),
    "mean": LongSum(lambda x: F.mean(x, 1), middle, lambda n, tenth: tenth),
    "einsum": LongSum(lambda x: F.einsum("bij->bj", x), middle),
    "matrix by vector": LongSum(lambda x: F.matmul(x, leaf(x, len(x)), transa=True), rows),
    "vector by vector": LongSum(lambda x: F.matmul(x[:, 0], leaf(x, len(x))), rows),
    "stack of products": LongSum(lambda x: F.matmul(leaf(x, 2, 2, x.shape[1]), x), middle),
    "wide product": LongSum(lambda x: F.matmul(leaf(x, 9, len(x)), x), lambda n: (n, 9)),
    "linear bias": LongSum(
        lambda x: pulled_back(lambda b: F.linear(x, leaf(x, 3, 3), b), x, 3), rows
    ),
    "linear weight": LongSum(
        lambda x: pulled_back(lambda W: F.linear(leaf(x, len(x), 1), W), x, 3, 1), rows
    ),
    "convolution bias": LongSum(
        lambda x: pulled_back(lambda b: F.convolution_2d(x, leaf(x, 2, 2, 1, 1), b), x, 2), images
    ),
    "convolution weight": LongSum(
        lambda x: pulled_back(
            lambda W: F.convolution_2d(leaf(x, len(x), 1, 11, 11), W), x, 2, 1, 2, 2
        ),
        images,
    ),
    "cumsum": LongSum(lambda x: F.cumsum(x, 0)[-1], rows),
    "cumsum gradient": LongSum(
        lambda x: pulled_back(lambda v: F.cumsum(v - 1, 0), x, *x.shape)[0], rows
    ),
    "small embedding": LongSum(
        lambda x: pulled_back(lambda W: F.embed_id(same_ids(x), W), x, 4, 3)[1], rows
    ),
    "large embedding": LongSum(
        lambda x: pulled_back(lambda W: F.embed_id(same_ids(x), W), x, 3 * len(x), 3)[1], rows
    ),
    "two indices": LongSum(
        lambda x: pulled_back(lambda W: W[same_ids(x), :, -same_ids(x)], x, 2, 3, 2)[1, :, 1], rows
    ),
    "scatter_add": LongSum(lambda x: F.scatter_add(x[:2] * 0, same_ids(x), x)[1], rows),
    "logsumexp": LongSum(
        lambda x: F.logsumexp(-ramp(x), 0), rows, lambda n, t: math.log1p((n - 1) * math.exp(-t))
    ),
    "softmax": LongSum(
        lambda x: F.softmax(F.cast(-ramp(x), np.promote_types(x.dtype, "f")), 0)[0],
        rows,
        lambda n, t: 1 / (1 + (n - 1) * math.exp(-t)),
    ),
    "softmax gradient": LongSum(softmax_gradient, rows, lambda n, t: -t * (n - 1) / n),
    "cross entropy gradient": LongSum(cross_entropy_gradient, rows, lambda n, tenth: 1 / n),
    "norm": LongSum(lambda x: F.norm(x, 0), rows, lambda n, tenth: n**0.5 * tenth),
    "pooling": LongSum(
        lambda x: F.average_pooling_1d(x, x.shape[2]), lambda n: (1, 2, n), lambda n, tenth: tenth
    ),
}


def check(case, n, dtype, run=lambda function, x: function(x)):
    tenths = np.full(case.shape(n), 0.1, dtype)
    found = ct.get_device(-1).send(run(case.function, tenths).array)
    expected = case.expected(n, float(tenths.flat[0]))
    np.testing.assert_allclose(found.astype(float), expected, rtol=TOLERANCES[dtype])
