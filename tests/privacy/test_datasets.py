"""Telling the examples of a data set from the public values that it also holds."""

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.privacy.leaks.rows import RowSearch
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


class FromGlobals(ct.dataset.DatasetMixin):
    def __len__(self):
        return 100

    def get_example(self, i):
        return X[i], T[i]


ORDER = RNG.permutation(100)
SOURCES = {
    "shuffled": lambda: TupleDataset(X[ORDER], T[ORDER]),
    "cut": lambda: TupleDataset(X[5:].astype("f"), T[5:].astype("i")),
    "globals": FromGlobals,
    "transform": lambda: TransformDataset(np.arange(100), lambda i: (X[i], T[i])),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_the_array_that_a_data_set_was_made_from_is_private(make, path):
    assert_refused(make(), lambda x, t: entropy(x - X.mean(0), t), "X")


def test_images_are_found_by_their_pixels_when_the_batch_is_scaled(loop_only):
    images = np.pad(RNG.integers(0, 256, (100, 4, 4), np.uint8), [(0, 0), (2, 2), (2, 2)])
    model = L.Linear(64, 1)
    optimizer = private(model, batch_size=20, dataset_size=100, seed=0)
    x = next(optimizer.batches(images[ORDER].reshape(100, 64).astype("f")))
    with pytest.raises(ValueError, match="the loss reads images"):
        optimizer.update(lambda x: model(x) * images.mean(), x / 255)


@pytest.mark.parametrize(
    "copy",
    [
        lambda x, t: x.flatten(),
        lambda x, t: x[t == 1],
        lambda x, t: np.concatenate([x, x]),
        lambda x, t: np.tile(x, (9, 1)),
        lambda x, t: x[2].copy(),
        lambda x, t: x[[3, 1]].astype("d"),
    ],
)
def test_copied_rows_of_the_batch_are_refused_at_once(copy, path):
    optimizer = private(MODEL, noise_multiplier=1, batch_size=20, dataset_size=100, seed=0)
    x, t = next(optimizer.batches(Held()))
    rows = copy(x, t)
    with pytest.raises(ValueError, match="the loss reads rows"):
        optimizer.update(lambda x, t: entropy(x, t) * rows.sum(), x, t)
    assert optimizer.epsilon(1e-5) == 0


def test_rows_of_short_batches_are_refused_later_and_end_the_accounting(loop_only):
    optimizer = private(MODEL, noise_multiplier=1, batch_size=4, dataset_size=100, seed=0)
    rows = {}
    with pytest.raises(ValueError, match="the loss reads rows"):
        for x, t in optimizer.batches(FromGlobals(), 200):
            rows.update(all=x.flatten())  # neither an assignment nor the data set's arrays tell
            optimizer.update(lambda x, t: entropy(x, t) * rows["all"].sum(), x, t)
    with pytest.raises(RuntimeError, match="a loss that read rows"):
        optimizer.epsilon(1e-5)


@pytest.mark.parametrize(
    "table",
    [TABLE[:3].copy(), np.eye(4, dtype="f"), RNG.integers(0, 9, (300, 4)).astype("f")],
    ids=["prototypes", "one-hot", "counts"],
)
def test_a_table_whose_rows_are_in_the_batch_by_chance_is_public(table, loop_only):
    dataset = TupleDataset(table[RNG.integers(0, len(table), 100)], T)
    assert_trains(dataset, lambda x, t: entropy(x - table.mean(0), t))


def test_an_array_is_searched_only_once_and_an_argument_never(path, monkeypatch):
    searched, search = [], RowSearch.finds_rows
    monkeypatch.setattr(RowSearch, "finds_rows", lambda *a: searched.append(a[2]) or search(*a))
    optimizer = private(MODEL, batch_size=20, dataset_size=100, seed=0)
    for batch in optimizer.batches(Held(), 5):
        optimizer.update(lambda x, t: entropy(x - TABLE.mean(0), t), *batch)
    assert len(searched) == 1 and searched[0] is TABLE


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_list_stays_private_when_a_compiled_step_draws_from_it(is_wrapped):
    values = [float(x) for x in X[:, 0]]
    optimizer = private(MODEL, batch_size=20, dataset_size=100, seed=0)
    iterator = optimizer.iterator(TupleDataset(values) if is_wrapped else values)
    with pytest.warns(ct.CompileWarning):
        draw = ct.compile(lambda: np.array(next(iterator), "f").reshape(-1, 1))
        for _ in range(3):
            batch = draw()
    with pytest.raises(ValueError, match=r"the loss reads .*\bvalues\b"):
        optimizer.update(lambda x: F.sum(MODEL(x * np.ones(4, "f")) * sum(values)), batch)
