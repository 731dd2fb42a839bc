"""Ways for one example to reach another's loss, other than through the weights."""

import functools
import operator
import random
import types

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary.datasets import ConcatenatedDataset, SubDataset, TransformDataset, TupleDataset
from tests.privacy.models import normal
from tests.privacy.reference import assert_close, clipped_sum, one_by_one, private, summed

X, T = np.random.default_rng(0).normal(size=(2, 40, 3)).astype("f")
DATASET = TupleDataset(X, T)


def drawn(dataset=DATASET, **settings):
    model = L.Linear(3, 3)
    defaults = {"noise_multiplier": 1, "batch_size": 10, "dataset_size": 40, "seed": 0}
    optimizer = private(model, **defaults | settings)
    return model, optimizer, optimizer.batches(dataset)


def refused(name):
    return pytest.raises(ValueError, match=rf"the loss reads .*\b{name}\b")


def by_closure(x):
    return lambda: x


def by_default(x):
    def read(held=x):
        return held

    return read


def by_partial(x):
    return functools.partial(lambda held: held, x)


def by_attribute(x):
    holder = types.SimpleNamespace(held=x)
    return lambda: holder.held


def by_link(x):
    link = ct.Link()
    link.held = x
    return lambda: link.held


def by_nest(x):
    nest = {"a": [(1, x)]}
    return lambda: nest["a"][0][1]


def by_object_array(x):
    ragged = np.array([x, None], object)
    return lambda: ragged[0]


def by_variable(x):
    variable = ct.Variable(x)
    return lambda: variable + 0


def by_view(x):
    view = x[::-1, None][:1, 0]
    return lambda: view


def by_copy(x):
    copy = x.astype("d")
    return lambda: copy.astype("f")


def by_method(x):
    method = x.copy
    return lambda: method()


def by_cache(x):
    left = [x]
    cached = functools.cache(lambda: left.pop())
    cached()
    return lambda: cached()


def by_another_librarys_object(x):
    getter = operator.methodcaller("__call__", x)
    return lambda: getter(lambda held: held)


def by_length(x):
    return lambda: np.ones((1, 3), "f") / len(x)


def by_shape(x):
    return lambda: np.ones((1, 3), "f") / x.shape[0]


def despite_errors(x):
    def read():
        try:
            return x + 0
        except ValueError:
            return np.ones((1, 3), "f")

    return read


@pytest.mark.parametrize("whole", [False, True], ids=["batch", "dataset"])
@pytest.mark.parametrize(
    ("reaching", "name"),
    [
        (by_closure, "x"),
        (by_default, "read"),
        (by_partial, "args"),
        (by_attribute, "holder.held"),
        (by_link, "link.held"),
        (by_nest, "nest"),
        (by_object_array, "ragged"),
        (by_variable, "variable"),
        (by_view, "view"),
        (by_copy, "copy"),
        (by_method, "method"),
        (by_cache, "cached"),
        (by_another_librarys_object, "getter"),
        (by_length, "x"),
        (by_shape, "x"),
        (despite_errors, "x"),
    ],
)
def test_a_loss_that_reads_other_examples_is_refused_by_name(reaching, name, whole, path):
    model, optimizer, batches = drawn()
    x, t = next(batches)
    read = reaching(X if whole else x)
    with refused(name):
        optimizer.update(lambda xi, ti: F.sum(model(read())), x, t)
    assert optimizer.t == 0 and optimizer.epsilon(1e-5) == 0
    assert type(ct.as_array(read())) is np.ndarray  # the real thing is back in its place


class Images(ct.dataset.DatasetMixin):
    def __init__(self):
        self.images, self.class_weights = X, np.arange(3, dtype="f")

    def __len__(self):
        return 40

    def get_example(self, i):
        return self.images[i], self.images[i]


@pytest.mark.parametrize(
    "dataset",
    [
        DATASET,
        list(zip(X, T, strict=True)),
        Images(),
        TransformDataset(SubDataset(DATASET, 0, 38), lambda pair: (pair[0] * 2, pair[1])),
        ConcatenatedDataset(TupleDataset(X[:20], T[:20]), TupleDataset(X[20:], T[20:])),
    ],
)
def test_any_data_set_and_its_arrays_are_private(dataset, loop_only):
    model, optimizer, batches = drawn(dataset)
    x, t = next(batches)
    with refused("dataset"):
        optimizer.update(lambda x, t: F.sum(model(x) * dataset[0][0]), x, t)
    with refused("X"):
        optimizer.update(lambda x, t: F.sum(model(x - X.mean(0))), x, t)
    weights = getattr(dataset, "class_weights", 1)
    optimizer.update(lambda x, t: F.sum(model(x) * weights), x, t)


def test_the_drawn_batch_is_private_when_a_scaled_one_is_passed_and_afterwards(loop_only):
    model, optimizer, batches = drawn()
    first, _ = next(batches)
    for x in first, next(batches)[0]:
        with refused("first"):
            optimizer.update(lambda xi: F.sum(model(first)), x / 255)


def test_a_list_of_examples_is_private(loop_only):
    model, optimizer, _ = drawn()
    examples = [normal(n, 3) for n in (1, 2)]
    with refused("examples"), pytest.warns(ct.CompileWarning, match="list"):
        optimizer.update(lambda xs: F.sum(model(examples[0])), examples)


def test_a_lazy_parameter_is_not_made_from_the_batch(loop_only):
    model = L.Linear(3)
    with refused("X"):
        private(model).update(lambda x: F.sum(model(X + 0)), X)
    assert model.W.array is None


def test_a_compiled_loss_is_refused_once_its_array_is_the_batch():
    model, optimizer, _ = drawn()
    other = normal(8, 3)

    def loss(x):
        return F.sum(model(x - other.mean(0)))

    for _ in range(3):
        optimizer.update(loss, X[:8])
    other = X[8:16]
    with refused("other"):
        optimizer.update(loss, X[8:16])


@pytest.mark.filterwarnings("ignore::catenary.CompileWarning")
@pytest.mark.parametrize(
    ("make", "use", "updates"),
    [
        (lambda x: x / 255, lambda made: made.sum(), 1),
        (lambda x: x.T / 255, lambda made: made.sum(), 1),
        (lambda x: x[:, 0].tolist(), sum, 2),
        (lambda x: F.mean(ct.Variable(x) + 1), lambda made: made, 1),
        (len, lambda made: 1 / made, 2),
    ],
)
def test_a_value_made_from_each_batch_is_found_by_its_length(make, use, updates, path):
    """By then it has been used, so the accounting ends."""
    model, optimizer, _ = drawn()

    def loss(x):
        return F.sum(model(x)) * use(made)

    def prepare(x):  # no caller of the update has this assignment
        nonlocal made
        made = make(x)

    made = None
    with refused("made"):
        for x in (X[:n] for n in (9, 12, 7)):
            prepare(x)
            optimizer._ledger.mismatch = ""
            optimizer.update(loss, x)
    with pytest.raises(RuntimeError, match=f"update {updates} had a loss that read made"):
        optimizer.epsilon(1e-5)


def test_the_length_of_the_batch_is_no_shared_argument(loop_only):
    model, optimizer, batches = drawn()
    with refused("its argument 'n"):
        for _, (x, _) in zip(range(9), batches, strict=False):
            optimizer.update(lambda x, n: F.sum(model(x)) / n, x, n=len(x))


def test_lengths_that_match_by_chance_are_no_fault(loop_only):
    def scaling(table):
        return lambda y: y * table.sum()

    model, optimizer, _ = drawn()
    first, second, table = scaling(normal(4)), scaling(normal(5)), normal(4, 5)
    for step in range(1, 8):
        optimizer.update(
            lambda x, n: F.sum(first(second(model(x)))) * table[0, 0] / n, X[:step], step
        )
    for length, own in (3, 9), (4, 4), (6, 6), (2, 2), (5, 5):
        table = normal(own, 1)
        optimizer.update(lambda x: F.sum(model(x)) * table.sum(), X[:length])  # noqa: B023
    assert optimizer.t == 12


@pytest.mark.filterwarnings("ignore::catenary.CompileWarning")
def test_a_loss_of_the_whole_batch_from_before_the_update_is_refused(path):
    model, optimizer, batches = drawn()
    x, t = next(batches)
    whole = F.mean_squared_error(model(x), t)
    for loss in lambda x: whole, lambda x: whole + F.sum(model(x)):
        with refused("whole"):
            optimizer.update(loss, x)
    public = F.sum(model(normal(2, 3)))
    optimizer.update(lambda x: public + F.sum(model(x)), x)


def test_a_classifier_may_still_hold_its_results_for_the_batch(path):
    model = L.Classifier(L.Linear(3, 3), F.mean_squared_error)
    model.compute_accuracy, model.inputs = False, ct.Variable(X)
    optimizer = private(model, noise_multiplier=1, batch_size=10, dataset_size=40, seed=0)
    for batch in optimizer.batches(DATASET, 4):
        loss = model(*batch)
        assert optimizer.update(model, *batch).item() == pytest.approx(loss.item())
        assert model.loss is loss and model.inputs.array is X


def test_data_within_reach_that_the_loss_does_not_read_is_no_fault(path):
    class Experiment(ct.Chain):
        def __init__(self, data):
            super().__init__(layer=L.Linear(3, 3))
            self.data = data

        def forward(self, x, t):
            x = x.reshape(-1, self.data["x"].shape[1]).astype(X.dtype)
            return F.sum(self.layer(x - self.data["public"].mean(0)) * t)

    model = Experiment({"x": X, "public": X[38:], "all": TupleDataset(X[:38], T[:38])})
    optimizer = private(model, batch_size=10, dataset_size=40)
    for batch in optimizer.batches(model.data["all"], 3):
        rows, _ = one_by_one(model, model, *batch)
        assert_close(summed(optimizer, model, *batch), clipped_sum(rows, 1), 1e-5)
    assert model.data["x"] is X and (optimizer.compilations > 0) == (path == "native")


def test_a_loss_may_read_its_updater(path, tmp_path):
    model, optimizer, _ = drawn()
    updater = ct.training.StandardUpdater(
        optimizer.iterator(DATASET),
        optimizer,
        loss_func=lambda x, t: F.sum(model(x)) * (1.0 + updater.iteration),
    )
    ct.training.Trainer(updater, (5, "iteration"), tmp_path).run()
    assert optimizer.epsilon(1e-5) > 0


@pytest.mark.parametrize("axes", [0, (0, 2), (0, 1), None])
def test_a_batch_that_was_centred_by_its_own_mean_is_refused(axes, loop_only):
    images = 3 + np.random.default_rng(0).normal(size=(40, 3, 4)).astype("f")
    model, optimizer, batches = drawn(images, batch_size=20)
    x = next(batches)

    def loss(x):
        return F.sum(model(x[:, :, 0]))

    with pytest.raises(ValueError, match="centred by its own mean"):
        optimizer.update(loss, (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True))
    assert optimizer.epsilon(1e-5) == 0
    for fair in lambda x: x - 3, lambda x: x - x.mean(2, keepdims=True):
        model, optimizer, batches = drawn(images, batch_size=20)
        optimizer.update(loss, fair(next(batches)))
    model, optimizer, batches = drawn(images - images.mean(0), batch_size=40)
    optimizer.update(loss, 2 * next(batches))


# State that would pass from one example to the next


def test_with_noise_a_log_or_a_counter_is_undone(path):
    model, seen, calls = L.Linear(3, 1), [np.zeros((1, 3), "f")], 0

    def loss(x):
        nonlocal calls
        calls += 1
        seen.append(x)
        return model(x + seen[-2]) * calls

    rows, _ = one_by_one(model, model, X)
    with pytest.warns(ct.CompileWarning, match="That is undone"):
        found = summed(private(model, noise_multiplier=1e-9), loss, X)
    assert_close(found, clipped_sum(rows, 1), 1e-5)
    assert calls == 0 and len(seen) == 1


GENERATORS = {
    "Generator": lambda: np.random.default_rng(0).random,
    "RandomState": lambda: np.random.RandomState(0).rand,
    "RandomState of PCG64": lambda: np.random.RandomState(np.random.PCG64(0)).rand,
    "Random": lambda: random.Random(0).random,
    "random": lambda: random.seed(0) or (lambda: random.random()),
    "numpy.random": lambda: np.random.seed(0) or (lambda: np.random.rand()),
}


@pytest.mark.filterwarnings("ignore::catenary.CompileWarning")
@pytest.mark.parametrize("where", ["loss", "dataset", "converter"])
@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
def test_a_known_seed_gives_no_examples_draws_away(make, where, path):
    def run(seed):
        model = L.Linear(4, 1, nobias=True)
        optimizer = private(model, noise_multiplier=1e-9, batch_size=4, dataset_size=4, seed=seed)
        draw, dataset = make(), np.eye(4, dtype="f")
        loss, converter = model, ct.dataset.concat_examples
        if where == "loss":
            loss = lambda x: model(x * draw())  # noqa: E731
        elif where == "dataset":
            dataset = TransformDataset(dataset, lambda x: x * draw())
        else:
            converter = lambda xs: np.array([x * draw() for x in xs])  # noqa: E731
        found = summed(optimizer, loss, next(optimizer.batches(dataset, 1, converter)))
        return found.round(5), draw()

    (first, after), (second, _) = run(None), run(None)
    assert len({*first, *second}) > 6 and after == make()()
    np.testing.assert_array_equal(run(1)[0], run(1)[0])


@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
def test_a_known_seed_gives_no_draws_of_an_updaters_converter_away(make, loop_only):
    seen = []
    for _ in range(2):
        model, optimizer, _ = drawn(seed=None)
        draw = make()
        ct.training.StandardUpdater(
            optimizer.iterator(X),
            optimizer,
            lambda xs, device: seen.append(draw()) or ct.dataset.concat_examples(xs),  # noqa: B023
            loss_func=lambda x: F.sum(model(x)),  # noqa: B023
        ).update()
    assert seen[0] != seen[1] and draw() == make()()


class NanToZero(ct.FunctionNode):
    """The identity, with a backward pass that hides a NaN."""

    def forward(self, inputs):
        return inputs

    def backward(self, indexes, gradients):
        (gy,) = gradients
        return (F.where(gy.array == gy.array, gy, np.zeros_like(gy.array)),)


@pytest.mark.filterwarnings("ignore::catenary.CompileWarning")
@pytest.mark.parametrize("is_inner", [False, True])
def test_an_example_that_needs_absorption_changes_no_other_examples_gradient(is_inner, path):
    """For the others, the plain pass hides a NaN, and the absorbing one keeps a finite slope."""
    model = ct.Link()
    model.add_param("w", (2,), initializer=1)

    def root(h):
        return F.where(h.array > 0, F.sqrt(h), np.zeros_like(h.array))

    def loss(x):
        hidden, bare = NanToZero().apply((model.w[:1] + x[:, 0],))[0], model.w[1:] + x[:, 1]
        if not is_inner:
            return F.sum(root(hidden) + hidden + root(bare))
        (slope,) = ct.grad([root(hidden) + hidden], [hidden])
        slope = np.where(slope.array == slope.array, slope.array, 0)
        return F.sum(model.w[:1] * slope + root(bare))

    others, canary = (
        np.tile(np.array([-2, 0], "f"), (20, 1)),
        np.array([[0, 0 if is_inner else -2]], "f"),
    )
    for copies in 1, 3:
        without, with_it = (private(model, noise_multiplier=1e-9) for _ in range(2))
        expected = summed(without, loss, others)
        found = summed(with_it, loss, np.concatenate([canary] * copies + [others]))
        assert np.linalg.norm(found - expected) <= copies * (1 + 1e-5)
        assert_close(summed(with_it, loss, others), expected, 1e-5)


@pytest.mark.parametrize("target", [0, np.nan])
def test_a_loss_that_always_needs_absorption_still_compiles_with_noise(target, monkeypatch):
    model, t = L.Linear(3, 3), np.where(T > 0, T, target).astype("f")

    def loss(x, t):
        return F.sum(F.where(t > 0, F.sqrt(t * model(x) ** 2), np.zeros_like(t)))

    with np.errstate(all="ignore"):
        rows, _ = one_by_one(model, loss, X, t)
    monkeypatch.setattr("catenary._src.compiler.per_example.results.ClippedSums.add_example", None)
    found = summed(private(model, noise_multiplier=1e-9), loss, X, t)
    assert_close(found, clipped_sum(rows, 1), 1e-5)
