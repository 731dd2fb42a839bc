"""Telling the examples of a data set from the public values that it also holds."""

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary.datasets import SubDataset, TransformDataset, TupleDataset
from tests.privacy.reference import assert_close, clipped_sum, one_by_one, private, summed

RNG = np.random.default_rng(0)
X, TABLE = (RNG.normal(size=(n, 4)).astype("f") for n in (100, 300))
T = (X[:, 0] > 0).astype("i")
MODEL = L.Linear(4, 2)


class Held(ct.dataset.DatasetMixin):
    scale = 2.0

    def __init__(self, **attributes):
        vars(self).update({"x": X, "t": T} | attributes)

    def __len__(self):
        return 100

    def get_example(self, i):
        return self.x[i], self.t[i]

    @property
    def halved_weights(self):
        return self.weights / 2

    @property
    def mean(self):
        return self.x.mean(0)


class Scaled(Held):
    def get_example(self, i):
        return self.scaled(i), T[i]

    def scaled(self, i):
        return self.x[i + 7] / 3


def entropy(x, t, **options):
    return F.softmax_cross_entropy(MODEL(x), t, **options)


def assert_trains(dataset, loss):
    optimizer = private(MODEL, batch_size=20, dataset_size=100, seed=0)
    for batch in optimizer.batches(dataset, 2):
        rows, _ = one_by_one(MODEL, loss, *batch)
        assert_close(summed(optimizer, loss, *batch), clipped_sum(rows, 1), 1e-5)


def assert_refused(dataset, loss, name):
    optimizer = private(MODEL, batch_size=20, dataset_size=100, seed=0)
    with pytest.raises(ValueError, match=rf"the loss reads .*\b{name}\b"):
        optimizer.update(loss, *next(optimizer.batches(dataset)))


@pytest.mark.parametrize("kind", ["csr_matrix", "csr_array", "lil_matrix"])
def test_a_data_set_may_hold_a_sparse_matrix(kind, loop_only):
    class Sparse(Held):
        def get_example(self, i):
            return self.x[[i]].toarray()[0], self.t[i]

    matrix = getattr(pytest.importorskip("scipy.sparse"), kind)(X)
    assert_trains(Sparse(x=matrix), entropy)
    assert_refused(Sparse(x=matrix), lambda x, t: entropy(x - matrix.toarray()[0], t), "matrix")


def test_a_loss_may_read_the_public_attributes_of_its_data_set(path):
    data = Held(weights=np.array([1, 2], "f"), classes=2)
    assert_trains(data, lambda x, t: entropy(x, t, class_weight=data.weights) / data.classes)
    assert_trains(data, lambda x, t: entropy(x * data.scale, t, class_weight=data.halved_weights))


@pytest.mark.parametrize(
    "read",
    [
        lambda data: data.x[0],
        lambda data: data.mean,
        lambda data: data.get_example(0)[0],
        lambda data: data.nest["all"][0][0],
        lambda data: vars(data)["x"][0],
        len,
    ],
)
def test_the_examples_among_its_attributes_stay_private(read, loop_only):
    data = Held(nest={"all": [X]})
    assert_refused(data, lambda x, t: entropy(x - read(data), t), "(data|X)")


def test_a_long_table_or_vocabulary_is_public(path):
    class Words(Held):
        def get_example(self, i):
            return np.int32(self.vocabulary[self.x[i]]), self.t[i]

    vocabulary = {str(i): i for i in range(300)}
    data = Words(x=[str(i) for i in range(100)], vectors=TABLE, vocabulary=vocabulary)
    assert_trains(data, lambda x, t: entropy(F.embed_id(x, TABLE), t, ignore_label=vocabulary["7"]))


def test_a_long_array_that_the_examples_come_from_is_private(loop_only):
    assert_refused(Scaled(x=TABLE), lambda x, t: entropy(x - TABLE.mean(0), t), "TABLE")


def test_a_range_is_no_copy_of_a_data_sets_indices(loop_only):
    both = TupleDataset(np.r_[X, X], np.r_[T, T])
    long, short = np.arange(200, dtype="f"), np.arange(100, dtype="f")
    for dataset in (
        SubDataset(both, 0, 100, order=np.arange(200)),
        TransformDataset(np.arange(100), lambda i: both[i]),
    ):
        assert_trains(dataset, lambda x, t: entropy(x, t) * long.mean() / short.mean())
