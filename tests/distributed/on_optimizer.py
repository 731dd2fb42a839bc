import contextlib
import copy

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary.distributed import create_multi_node_optimizer
from tests.distributed.tools import (
    assert_identical,
    assert_in_step,
    batches,
    clipped_adam,
    hook_of,
    loss_of,
    network,
    twins,
    weights,
)

UNEVEN = [5, 2, 9]


def sgd(model):
    return ct.optimizers.SGD(0.5).setup(model)


def step_both(shared, alone, own, joined):
    shared.update(loss_of(shared.target), *own)
    alone.update(loss_of(alone.target), *joined)


def check_uneven_and_empty_batches_equal_one_process_from_the_first_update(comm, folder):
    for inputs in 4, None:
        shared, alone = twins(comm, inputs=inputs)
        for i, sizes in enumerate([[3, 0, 2], UNEVEN, [0, 4, 0], [1, 1, 1]]):
            step_both(shared, alone, *batches(comm, i, sizes))
            assert_in_step(comm, shared, alone)
            assert hook_of(shared).norm == pytest.approx(hook_of(alone).norm, rel=1e-12)
            assert hook_of(shared).norm > 0.3


def check_the_mean_is_weighted_as_a_plain_formula_says(comm, folder):
    model = ct.Link()
    model.add_param("w", 2, np.float32, initializer=0)
    optimizer = create_multi_node_optimizer(ct.optimizers.SGD(1.0), comm).setup(model)
    model.w.grad = np.array([10.0**comm.rank, 3e38], "f")
    optimizer.update(batch_size=comm.rank + 1)
    np.testing.assert_allclose(-model.w.array, [{2: 21 / 3, 3: 321 / 6}[comm.size], 3e38], 1e-6)
    model.w.array[...], model.w.grad = 0, np.array([comm.rank, 1], "f")
    optimizer.update()
    np.testing.assert_allclose(-model.w.array, [(comm.size - 1) / 2, 1], 1e-6)


def check_gradients_accumulate_before_they_are_reduced_and_clipped(comm, folder):
    shared, alone = twins(comm, inputs=None)
    for i in range(2):
        (x, t), joined = batches(comm, i, UNEVEN)
        shared.target.cleargrads()
        for part in slice(1), slice(1, None):
            (loss_of(shared.target)(x[part], t[part]) * len(x[part]) / len(x)).backward()
        shared.update(batch_size=len(x))
        alone.update(loss_of(alone.target), *joined)
        assert_in_step(comm, shared, alone)


def check_the_batch_size_comes_from_the_first_array_or_list(comm, folder):
    shared, alone = twins(comm, sgd)
    loss = loss_of(shared.target)
    for i, update in enumerate(
        [
            lambda x, t: shared.update(loss, t=t, x=ct.Variable(x)),
            lambda x, t: shared.update(lambda _, pair: loss(*pair), np.array(2.0), (x, t)),
            lambda x, t: shared.update(lambda rows: loss(np.stack(rows), t), list(x)),
            lambda x, t: shared.update(lambda x: loss(x.T, t), x.T, batch_size=np.int64(len(x))),
        ]
    ):
        own, joined = batches(comm, i, UNEVEN)
        update(*own)
        alone.update(loss_of(alone.target), *joined)
        assert_in_step(comm, shared, alone)
    with pytest.raises(RuntimeError, match="with no batch size"):
        shared.update(batch_size=3 if comm.rank else None)
    for bad in -1, np.nan, "3":
        with pytest.raises(Exception, match="batch_size must be"):
            shared.update(batch_size=bad if comm.rank else 1)
    assert_in_step(comm, shared, alone)


def check_a_rank_of_weight_zero_adds_nothing_even_if_it_holds_nan(comm, folder):
    shared, alone = twins(comm)
    own, joined = batches(comm, 0, [4, 0, 3])
    x, t = (joined[0] * np.nan, joined[1]) if comm.rank == 1 else own
    for _ in range(2):
        shared.update(loss_of(shared.target), x, t, batch_size=len(own[0]))
        alone.update(loss_of(alone.target), *joined)
        assert_in_step(comm, shared, alone)


def check_a_layer_that_is_replaced_starts_from_rank_0s_and_is_trained(comm, folder):
    for wrap in (lambda f: f), ct.compile:
        shared, alone = twins(comm)
        step = wrap(lambda x, t, shared=shared: shared.update(loss_of(shared.target), x, t))
        for i in range(8):
            if i == 4:
                for optimizer, seed in (shared, comm.rank), (alone, 0):
                    np.random.seed(seed)
                    optimizer.target[-1] = optimizer.target[-1].copy("init")
                    optimizer.target[0].W.requires_grad = False
            own, joined = batches(comm, i, UNEVEN)
            step(*own), alone.update(loss_of(alone.target), *joined)
            assert_in_step(comm, shared, alone)


def check_tied_frozen_unused_and_mixed_parameters(comm, folder):
    def make(seed):
        np.random.seed(seed)
        first, frozen, rare = L.Linear(4, 4), L.Linear(4, 3), L.Linear(3, 3)
        model = ct.ChainList(first, first.copy("share"), frozen, rare)
        model.add_param("gain", (), np.float64, initializer=1.0 + seed)
        optimizer = clipped_adam(model)
        frozen.disable_update()
        return optimizer

    def loss(model, x, t, rank):
        y = model[2](F.tanh(model[1](F.tanh(model[0](x)))))
        y = model[3](y) if rank == 1 else y
        return F.cast(F.softmax_cross_entropy(y, t), np.float64) * model.gain

    shared, alone = create_multi_node_optimizer(make(comm.rank), comm), make(0)
    for i in range(3):
        own, (x, t) = batches(comm, i, UNEVEN, np.float32)
        shared.update(lambda x, t: loss(shared.target, x, t, comm.rank), *own)
        alone.target.cleargrads()
        for rank, rows in enumerate(np.split(np.arange(len(x)), np.cumsum(UNEVEN))[: comm.size]):
            (loss(alone.target, x[rows], t[rows], rank) * len(rows) / len(x)).backward()
        alone.update()
        assert_in_step(comm, shared, alone, 1e-5)


def check_a_loss_scale_is_divided_out_after_the_reduction_and_before_hooks(comm, folder):
    def scaled(model):
        optimizer = clipped_adam(model)
        optimizer.loss_scaling()
        return optimizer

    shared, alone = twins(comm, scaled)
    for i, sizes in enumerate([UNEVEN, UNEVEN, [0, 3, 3], UNEVEN]):
        step_both(shared, alone, *batches(comm, i, sizes))
        assert hook_of(shared).norm == pytest.approx(hook_of(alone).norm, rel=1e-12)
    own, joined = batches(comm, 9, UNEVEN)
    own[0][0] = np.nan if comm.rank == 1 else own[0][0]
    with pytest.warns(UserWarning, match="skipped a step"):
        shared.update(loss_of(shared.target), *own)
    assert shared._loss_scale == 8
    assert_in_step(comm, shared, alone)

    shared, alone = twins(comm, sgd)
    own, joined = batches(comm, 0, UNEVEN)
    shared.target.cleargrads()
    loss_of(shared.target)(*own).backward(loss_scale=4.0**comm.rank)
    shared.update(batch_size=len(own[0]))
    alone.update(loss_of(alone.target), *joined)
    assert_in_step(comm, shared, alone)


def check_small_float16_gradients_survive(comm, folder):
    model = ct.Link()
    model.add_param("w", 1, np.float16, initializer=0)
    optimizer = create_multi_node_optimizer(ct.optimizers.SGD(2.0**28), comm).setup(model)
    optimizer.use_fp32_update()
    optimizer.set_loss_scale(2.0**15)
    optimizer.update(lambda x: F.sum(model.w * x) * 2.0**-14, np.full(1, 2.0**-14, "e"))
    assert model.w.array.tolist() == [-1]


def check_a_nonfinite_gradient_on_one_rank_skips_or_raises_on_all(comm, folder):
    shared, alone = twins(comm)
    own, joined = batches(comm, 0, UNEVEN)
    bad = own[0] * (np.nan if comm.rank == 1 else 1), own[1]
    with pytest.raises(FloatingPointError, match="holds NaN"):
        shared.update(loss_of(shared.target), *bad)
    hook_of(shared).nonfinite = "skip"
    shared.update(loss_of(shared.target), *bad)
    assert hook_of(shared).skipped == 1
    step_both(shared, alone, own, joined)
    assert_in_step(comm, shared, alone)


def check_an_error_in_one_ranks_loss_is_raised_on_all(comm, folder):
    shared, alone = twins(comm)
    own, joined = batches(comm, 0, UNEVEN)
    with pytest.raises(RuntimeError if comm.rank != 1 else ZeroDivisionError) as caught:
        shared.update(lambda x, t: loss_of(shared.target)(x, t) * (1 / (comm.rank - 1)), *own)
    assert comm.rank == 1 or "rank 1 failed with ZeroDivisionError: division" in str(caught.value)
    step_both(shared, alone, own, joined)
    assert_in_step(comm, shared, alone)


def check_a_random_hook_gives_all_ranks_the_draws_of_one_process(comm, folder):
    def noisy(model):
        optimizer = ct.optimizers.MomentumSGD(0.1).setup(model)
        optimizer.add_hook(ct.optimizer_hooks.GradientNoise(0.01))
        return optimizer

    shared, alone = twins(comm, noisy)
    for i in range(3):
        own, joined = batches(comm, i, UNEVEN)
        np.random.seed(i + 100 * comm.rank)
        shared.update(loss_of(shared.target), *own)
        np.random.seed(i)
        alone.update(loss_of(alone.target), *joined)
        assert_in_step(comm, shared, alone)


def check_batch_statistics_stay_with_each_rank(comm, folder):
    model = L.BatchNormalization(1, decay=0.5)
    optimizer = create_multi_node_optimizer(sgd(model), comm)
    optimizer.add_hook(ct.optimizer_hooks.GradientNoise(0.01))
    for _ in range(2):
        optimizer.update(lambda x: F.sum(model(x) ** 3), np.array([[-1], [1]], "f") + comm.rank)
    assert model.avg_mean.tolist() == [0.75 * comm.rank]
    assert_identical(comm, optimizer)


def check_what_rank_0_loads_before_the_first_update_reaches_all(comm, folder):
    shared, alone = twins(comm, inputs=None)
    own, joined = batches(comm, 0, UNEVEN)
    alone.update(loss_of(alone.target), *joined)
    if comm.rank == 0:
        for name, source, target in ("m", alone.target, shared.target), ("o", alone, shared):
            ct.serializers.save_npz(folder / name, source)
            ct.serializers.load_npz(folder / name, target)
    step_both(shared, alone, own, joined)
    assert_in_step(comm, shared, alone)


def check_gradients_from_different_weights_are_not_used(comm, folder):
    shared, alone = twins(comm)
    shared.target[0].W.array += comm.rank
    shared.target.cleargrads()
    loss_of(shared.target)(*batches(comm, 0, UNEVEN)[0]).backward()
    with pytest.warns(UserWarning, match="skipped the first update"):
        shared.update()
    assert_in_step(comm, shared, alone, 0)


def check_gradients_from_before_the_models_were_copied_are_not_used(comm, folder):
    own, joined = batches(comm, 0, UNEVEN)
    for is_repeated in False, True:
        model, alone = network(comm.rank), sgd(network(0))
        model.cleargrads()
        loss_of(model)(*own).backward()
        shared = create_multi_node_optimizer(sgd(model), comm)
        if is_repeated:
            model.cleargrads()
            loss_of(model)(*own).backward()
            alone.update(loss_of(alone.target), *joined)
        with contextlib.nullcontext() if is_repeated else pytest.warns(match="skipped the first"):
            shared.update(batch_size=len(own[0]))
        assert_in_step(comm, shared, alone)


def check_weights_that_change_on_one_rank_are_reported_unless_by_rounding(comm, folder):
    shared, alone = twins(comm, sgd)
    own, joined = batches(comm, 0, UNEVEN)
    step_both(shared, alone, own, joined)
    shared.target[0].W.array *= 1 + 1e-15 * comm.rank
    step_both(shared, alone, own, joined)
    assert_in_step(comm, shared, alone)
    shared.target[0].W.array += 0.01 * (comm.rank == 0)
    with pytest.warns(UserWarning, match="differed by more than rounding"):
        shared.update(loss_of(shared.target), *own)
    assert_identical(comm, shared)


def check_models_that_differ_are_refused_on_all_ranks(comm, folder):
    def frozen():
        optimizer = sgd(network(0))
        optimizer.target[2].disable_update()
        return optimizer

    def with_relu():
        model = network(0)
        model[1] = F.relu
        return sgd(model)

    for other, cause in [
        (with_relu, r"\[Linear, tanh, Linear\] on rank 0, but \[Linear, relu, Linear\]"),
        (lambda: sgd(network(0, inputs=6)), r"/0/W is of shape \(5, 4\) on rank 0, .*\(5, 6\)"),
        (lambda: sgd(network(0, dtype=np.float32)), "dtype of /0/W is float64"),
        (
            lambda: sgd(ct.Sequential(network(0)[0].copy())),
            "/1 is a Linear on rank 0, but missing on rank 1",
        ),
        (lambda: clipped_adam(network(0)), "is a SGD on rank 0, but a Adam"),
        (frozen, "update of /1/W is enabled on rank 0, but disabled"),
    ]:
        with pytest.raises(ValueError, match=cause):
            create_multi_node_optimizer(other() if comm.rank == 1 else sgd(network(0)), comm)
    lazy = create_multi_node_optimizer(sgd(network(0, inputs=None)), comm)
    with pytest.raises(RuntimeError, match=r"initialising /0/W with the shape \(5, 4\).*\(5, 5\)"):
        lazy.update(loss_of(lazy.target), np.ones((1, 4 + comm.rank)), np.zeros(1, "i"))


def check_a_copy_of_a_lazy_model_is_a_ranks_own(comm, folder):
    optimizer = create_multi_node_optimizer(sgd(network(0, inputs=None)), comm)
    if comm.rank == 0:
        assert copy.deepcopy(optimizer.target)(np.ones((1, 7))).shape == (1, 3)


def check_the_wrapper_stands_for_its_optimizer(comm, folder):
    shared, _ = twins(comm, sgd)
    shared.lr, before = 0.0, weights(shared)
    shared.update(loss_of(shared.target), *batches(comm, 0, UNEVEN)[0])
    assert (shared.actual_optimizer.lr, shared.t) == (0, 1)
    np.testing.assert_array_equal(weights(shared), before)
    with pytest.raises(TypeError, match="multi-node optimizer already"):
        create_multi_node_optimizer(shared, comm)
    with pytest.raises(TypeError, match="expected a GradientMethod"):
        create_multi_node_optimizer(shared.target, comm)
    with pytest.raises(ValueError, match="stale gradients"):
        create_multi_node_optimizer(ct.optimizers.SGD(), comm, double_buffering=True)
    with pytest.raises(RuntimeError, match="has no target"):
        create_multi_node_optimizer(ct.optimizers.SGD(), comm).update()
