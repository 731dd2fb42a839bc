"""The ways in which one example could move the sum by more than `max_norm`, or escape the noise."""

import contextlib

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.base.tracing_hooks import tracing
from catenary.func import cond, while_loop
from tests.privacy.models import MODELS, SIZE, chain, normal
from tests.privacy.reference import assert_close, clipped_sum, one_by_one, private, summed

slow = pytest.mark.slow
EXTREMES = [np.inf, -np.inf, np.nan, 3e38, 1e30, -1e20, 1e12, 1e6, 1e-30, 1e-44, 0]


@pytest.mark.parametrize(
    ("name", "clipping"),
    [
        ("mlp", "flat"),
        ("mlp", "automatic"),
        ("tied_autoencoder", "flat"),
        pytest.param("cnn", "per_layer", marks=slow),
        pytest.param("transformer_block", "flat", marks=slow),
        pytest.param("parameters_used_directly", "flat", marks=slow),
        pytest.param("gradient_penalty", "automatic", marks=slow),
    ],
)
def test_neighbouring_batches_differ_by_at_most_max_norm(name, clipping, path):
    model, loss, batch = MODELS[name]()
    optimizer = private(model, max_norm=0.25, clipping=clipping)
    for turn, value in enumerate(EXTREMES):
        row, changed = turn % SIZE, [x.copy() for x in batch]
        changed[0][row].reshape(-1)[:: 1 + turn % 2] = value
        with_it = summed(optimizer, loss, *changed)
        without = summed(optimizer, loss, *(np.delete(x, row, 0) for x in batch))
        assert np.linalg.norm(with_it - without) <= 0.25 * (1 + 1e-6), value


def test_a_huge_example_is_clipped_and_one_that_is_not_finite_dropped(path):
    model = L.Linear(2, 1, nobias=True)
    x = np.array([[np.nan, 1], [3e30, 4e30], [np.inf, 1], [0.3, 0], [-3e-30, 0]], "f")
    np.testing.assert_allclose(summed(private(model), model, x), [0.9, 0.8], rtol=1e-6)
    assert not summed(private(model), model, x[[0, 2, 0, 2]]).any()


def test_factors_whose_squares_leave_float32(path):
    model = L.Linear(8, 8, nobias=True)
    optimizer = private(model, max_norm=1e-12)
    for size, slope in (1e-25, 1e18), (1e18, 1e-25), (1e11, 1e11), (1e-25, 1e-15):
        x, g = np.full((1, 8), size, "f"), np.full((1, 8), slope, "f")
        found = summed(optimizer, lambda x, g: F.sum(model(x) * g), x, g)
        assert np.linalg.norm(found) == pytest.approx(min(1e-12, 8 * size * slope), 1e-4, abs=0)


def test_uses_of_a_weight_that_cancel():
    model = L.Linear(16, 16, nobias=True)
    optimizer = private(model)

    def loss(x, g):
        return F.sum(model(x[0]) * g[0])

    others = normal(3, 2, 16), normal(3, 2, 16)
    without = summed(optimizer, loss, *others)
    for scale in 1, 10, 1e2, 1e3, 1e4, 1e6, 1e9:
        for gap in 0, 1e-7, 1e-5, 1e-3:
            x, g = normal(16) * scale, normal(16)
            hostile = np.stack([x, x + gap * scale * normal(16)]), np.stack([g, -g])
            batch = [np.concatenate([a[None], b]) for a, b in zip(hostile, others, strict=True)]
            assert np.linalg.norm(summed(optimizer, loss, *batch) - without) <= 1 + 1e-5


def test_an_example_that_fails_a_native_check_takes_its_eager_path_with_its_own_mask():
    class Guarded(ct.FunctionNode):
        def forward(self, inputs):
            is_small = tracing.expect(inputs[0].max() < 50)
            return (inputs[0] if is_small else -inputs[0] / 100,)

    model = L.Linear(5, 2)
    x = normal(SIZE, 5)
    x[[0, 4], 0] = 100

    def loss(x):
        return F.sum(model(F.dropout(Guarded().apply((x,))[0])) ** 2)

    np.random.seed(1)
    rows, _ = one_by_one(model, loss, x)
    np.random.seed(1)
    optimizer = private(model)
    assert_close(summed(optimizer, loss, x), clipped_sum(rows, 1), 1e-5)
    assert optimizer._each_example.compilations == 1


def test_an_index_out_of_range_stays_out_of_other_examples():
    class Pick(ct.FunctionNode):
        def forward(self, inputs):
            x, i = inputs
            is_valid = tracing.expect((i < 4).all())
            counts = ct.backend.get_array_module(x).zeros(4, "f")
            np.add.at(counts, i[0] if is_valid else 0, 1)
            return (x * counts,)

    model, x, i = L.Linear(4, 1), normal(3, 4), np.array([[1], [6], [3]])

    def loss(x, i):
        return model(Pick().apply((x, i))[0])

    rows, _ = one_by_one(model, loss, x, i)
    assert_close(summed(private(model), loss, x, i), clipped_sum(rows, 1), 1e-5)


@pytest.mark.parametrize("row", [0, 3])
def test_a_bad_label_raises_and_changes_nothing(row, path):
    model, loss, (x, t) = MODELS["mlp"]()
    optimizer = private(model, ct.optimizers.SGD(1.0).setup(model), noise_multiplier=1)
    optimizer.update(loss, x, t)
    before = [p.array.copy() for p in model.params()]
    t[row] = 3
    with pytest.raises(IndexError, match="label 3"):
        optimizer.update(loss, x, t)
    assert all(map(np.array_equal, before, (p.array for p in model.params())))
    assert optimizer.t == optimizer._ledger.count == 1


@pytest.mark.parametrize(
    "column", [np.array(["1", "2", "3"]), np.array([1, 2, 3], ">f4"), np.ma.array([1, 2, 3])]
)
def test_an_array_that_cannot_be_traced_is_not_taken_from_the_first_example(column):
    model = L.Linear(1, 1, nobias=True)

    def loss(x, factor):
        return model(x) * float(factor[0])

    with pytest.warns(ct.CompileWarning, match="cannot be traced"):
        assert summed(private(model, max_norm=9), loss, np.ones((3, 1), "f"), column) == 6


def test_batch_normalization_is_refused_in_training_mode(path):
    model = ct.Sequential(L.Convolution2D(1, 2, 2), L.BatchNormalization(2))
    x, optimizer = normal(SIZE, 1, 3, 3), private(model)
    with pytest.raises(ValueError, match=r"BatchNormalization.*GroupNormalization"):
        optimizer.update(lambda x: F.sum(model(x)), x)
    assert not model[1].avg_mean.any()
    with ct.using_config("train", False):
        rows, _ = one_by_one(model, lambda x: F.sum(model(x)), x)
        assert_close(summed(optimizer, lambda x: F.sum(model(x)), x), clipped_sum(rows, 1), 1e-5)
    model(x)
    assert model[1].avg_mean.any()


def test_a_recurrent_state_passes_neither_between_examples_nor_out(path):
    cell, x = L.LSTM(3, 3), normal(SIZE, 3)

    def afresh(x):
        cell.reset_state()
        return F.sum(cell(x))

    rows, _ = one_by_one(cell, afresh, x)
    cell.reset_state()
    optimizer = private(cell)
    for _ in range(2):
        assert_close(summed(optimizer, lambda x: F.sum(cell(x)), x), clipped_sum(rows, 1), 1e-5)
        assert cell.h is None and cell.c is None


def test_statistics_that_the_loss_writes_are_undone_with_a_warning(path):
    model, x = chain(layer=L.Linear(3, 1)), normal(SIZE, 3)
    model.add_persistent("mean", np.zeros(3, "f"))

    def loss(x):
        model.mean += x[0]
        x -= model.mean / 2
        return model.layer(x)

    rows, _ = one_by_one(model, lambda x: model.layer(x / 2), x)
    given = x.copy()
    with pytest.warns(ct.CompileWarning, match=r"model\.mean, which is undone") as caught:
        optimizer = private(model)
        for _ in range(2):
            assert_close(summed(optimizer, loss, given), clipped_sum(rows, 1), 1e-5)
    assert len(caught) == 1 and not model.mean.any() and np.array_equal(given, x)


def test_a_log_outside_the_model_sees_each_example_once_with_a_warning(path):
    model, x, seen = L.Linear(3, 1), normal(SIZE, 3), []
    with pytest.warns(ct.CompileWarning, match="changes seen") as caught:
        private(model).update(lambda x: seen.append(x) or model(x), x)
    assert len(caught) == 1 and np.array_equal(seen, x[:, None])


def test_lazy_parameters_are_made_without_the_data_and_get_noise_from_an_empty_batch(loop_only):
    class Shift(ct.Link):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.b = ct.Parameter(0)

        def forward(self, x):
            if self.b.array is None:
                self.b.initialize(x.shape[1:])
                self.b.array += x[0]
            return F.sum(x - self.b)

    model = Shift()
    private(model).update(model, normal(SIZE, 3))
    assert not model.b.array.any()
    model = Shift()
    private(model, noise_multiplier=1, seed=0).update(model, normal(0, 3))
    assert model.b.grad.all()


def test_a_parameter_that_only_some_data_would_create_is_refused(loop_only):
    model = L.Linear(1)
    with pytest.raises(RuntimeError, match="Initialise it before"):
        private(model).update(lambda x: model(x) if x.any() else F.sum(x), normal(SIZE, 3))
    assert model.W.array is None


def test_hooks_see_only_the_noisy_gradient(loop_only):
    model = chain(used=L.Linear(3, 1), frozen=L.Linear(3, 1), unused=L.Linear(3, 1))
    optimizer, seen = private(model, noise_multiplier=1, max_norm=1e-3, seed=0), {}
    model.frozen.disable_update()
    optimizer.add_hook(lambda _: seen.update({k: p.grad for k, p in model.namedparams()}), "look")

    def loss(x):
        return model.used(x) + model.frozen(x)

    loss(normal(1, 3)).backward()
    optimizer.update(loss, normal(SIZE, 3))
    assert not seen["/frozen/W"].any() and seen["/unused/W"].all()
    assert np.abs(seen["/used/W"]).max() < 1e-2


def test_a_step_that_a_hook_refuses_is_still_counted(loop_only):
    def refuse(_):
        raise KeyError

    model = L.Linear(3, 1)
    optimizer = private(model, noise_multiplier=1)
    optimizer.add_hook(refuse)
    with pytest.raises(KeyError):
        optimizer.update(model, normal(SIZE, 3))
    assert optimizer.t == 0 and optimizer._ledger.count == 1


def test_a_moving_loss_scale_is_refused():
    model = L.Linear(3, 1)
    optimizer = private(model)
    optimizer.loss_scaling()
    with pytest.raises(ValueError, match="set_loss_scale"):
        optimizer.update(model, normal(SIZE, 3))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (
            (np.ones((4, 3), "f"), np.ones(3)),
            pytest.raises(ValueError, match=r"lengths are \[3, 4"),
        ),
        ((np.ones((4, 3), "f"), object()), pytest.raises(TypeError, match="cannot split a object")),
        ((2.0,), pytest.raises(ValueError, match="there is no batch")),
        ((np.ones((4, 3), "f"), None, "a", 1, np.array(2.0)), contextlib.nullcontext()),
    ],
)
def test_nothing_that_may_hold_the_batch_is_shared_by_the_examples(arguments, error, loop_only):
    model = L.Linear(3, 1)
    with error:
        np.testing.assert_allclose(
            summed(private(model), lambda x, *_: model(x), *arguments), 2, 1e-5
        )


@pytest.mark.parametrize(
    "passing",
    [lambda h: (h,), lambda h: ({"h": h},), lambda h: (list(h),), lambda h: (F.sum(h), h.array)],
)
def test_an_argument_that_the_trained_weights_made_is_refused(passing, loop_only):
    model, x = ct.Sequential(L.Linear(3, 3), L.Linear(3, 1)), normal(SIZE, 3)
    optimizer = private(model, noise_multiplier=1)
    for call in optimizer.update, lambda *given: ct.privacy.per_example_norms(model, *given):
        with pytest.raises(ValueError, match="call the model in lossfun"):
            call(F.sum, *passing(model[0](x)))
    assert optimizer.t == optimizer._ledger.count == 0


def test_the_output_of_frozen_layers_is_data(loop_only):
    model, x = ct.Sequential(L.Linear(3, 3), L.Linear(3, 1)), normal(SIZE, 3)
    optimizer = private(model)
    model[0].disable_update()
    rows, _ = one_by_one(model, model, x)
    assert_close(summed(optimizer, model[1], model[0](x)), clipped_sum(rows, 1), 1e-5)


def test_an_array_too_large_to_restore_cannot_be_written(path, monkeypatch):
    monkeypatch.setattr("catenary._src.compiler.per_example.capture.isolation.LARGE_BYTES", 100)
    monkeypatch.setattr(
        "catenary._src.compiler.per_example.capture.isolation.has_other_threads", lambda: False
    )
    model, x, bank = L.Linear(3, 1), normal(SIZE, 3), np.zeros((99, 3), "f")
    part = bank[1:]

    def remembering(x):
        y = model(x + bank[1])
        part[0] = x[0]
        return y

    with pytest.raises(ValueError, match=r"(?s)read-only.*part.* could carry one example"):
        private(model).update(remembering, x)
    assert not bank.any() and bank.flags.writeable and part.flags.writeable
    rows, _ = one_by_one(model, model, x)
    found = summed(private(model), lambda x: model(x + part[0] + bank[0]), x)
    assert_close(found, clipped_sum(rows, 1), 1e-5)


@slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda layer, x, y, z: F.sum(layer(x * y - z)),
        lambda layer, x, y, z: F.sum(layer.b * x * y) - F.sum(layer.b * z),
        lambda layer, x, y, z: F.sum(layer(x) * y) - F.sum(layer(x * 3) * (y / 3)),
    ],
)
def test_a_gradient_that_is_all_rounding_error_is_clipped_as_it_is_summed(loss):
    layer, x, y = L.Linear(16, 16), 1e5 * normal(SIZE, 1, 16), 1e5 * normal(SIZE, 1, 16)
    optimizer = private(layer)
    for example in zip(x, y, x * y, strict=True):
        found = summed(optimizer, lambda *xs: loss(layer, *xs), *example)
        assert np.linalg.norm(found) <= 1 + 1e-6


@pytest.mark.filterwarnings("ignore::catenary.CompileWarning")
def test_an_opaque_function_is_watched_on_every_example():
    """A trace shows what it does with one example, and it may do something else with the next."""
    model, x = L.Linear(1, 1, nobias=True), np.array([[1], [2], [3], [90]], "f")

    @ct.opaque
    def peeking(row):
        return row + x.mean() if row.max() > 50 else row + 0

    with pytest.raises(ValueError, match="the loss reads x"):
        private(model, noise_multiplier=1).update(lambda row: F.sum(model(peeking(row))), x)


def test_the_draws_of_an_opaque_function_ignore_the_global_seed():
    model, found = L.Linear(1, 1, nobias=True), set()
    jitter = ct.opaque(lambda row: row * np.float32(np.random.rand()))
    optimizer = private(model, noise_multiplier=1e-12)
    with pytest.warns(ct.CompileWarning, match="opaque"):
        for _ in range(3):
            np.random.seed(0)
            total = summed(optimizer, lambda row: F.sum(model(jitter(row))), np.ones((4, 1), "f"))
            found.add(round(total.item(), 6))
    assert len(found) == 3


def in_a_branch(row, read):
    return cond(row[0, 0] > 50, lambda: row + read(), lambda: row)


def in_a_while_loop(row, read):
    return while_loop(lambda y: y.array[0, 0] > 50, lambda y: y - 2 * read(), row, max_steps=9)


@pytest.mark.filterwarnings("ignore::catenary.CompileWarning")
@pytest.mark.parametrize("branching", [in_a_branch, in_a_while_loop])
@pytest.mark.parametrize("name", ["x", "mean", "later"])
def test_a_read_of_the_batch_is_refused_in_code_that_the_first_example_skips(name, branching):
    model, x = L.Linear(1, 1, nobias=True), np.array([[1.3], [2.7], [3.1], [90.9]], "f")
    mean, later = float(x.mean()), np.full((4, 1), 20, "f")
    read = {"x": lambda: x.mean(), "mean": lambda: mean, "later": lambda: later.mean()}[name]
    optimizer = private(model, noise_multiplier=1)

    def loss(row):
        return F.sum(model(branching(row, read)))

    if name == "later":  # the program is built while that array is public
        optimizer.update(loss, x)
        later = x
    with pytest.raises(ValueError, match=f"the loss reads .*{name}"):
        optimizer.update(loss, x)
