"""DP-SGD written out with `backward` and NumPy, as the oracle, and helpers to compare with it."""

import numpy as np

import catenary as ct
from catenary._src.compiler.api import ClippedSums


def private(model, optimizer=None, **settings):
    """Without noise and with a rate of 0 by default, so that `grad` is the clipped mean."""
    defaults = {"max_norm": 1.0, "noise_multiplier": 0, "batch_size": 8, "dataset_size": 100}
    optimizer = optimizer or ct.optimizers.SGD(0.0).setup(model)
    return ct.privacy.PrivateOptimizer(optimizer, **defaults | settings)


def trained(model):
    return [p for p in model.params() if p.update_rule is None or p.update_rule.enabled]


def flat_gradient(model):
    parts = [np.zeros(p.size) if p.grad is None else p.grad.ravel() for p in trained(model)]
    return np.concatenate(parts, dtype=np.float64)


def one_by_one(model, loss, *batch):
    """Each example's flat gradient, and each loss."""
    rows, losses = [], []
    for i in range(len(batch[0])):
        model.cleargrads()
        value = loss(*(x[i : i + 1] for x in batch))
        value.backward()
        rows.append(flat_gradient(model))
        losses.append(value.item())
    return np.array(rows), np.array(losses)


def clipped_sum(rows, max_norm):
    return (max_norm / np.maximum(np.linalg.norm(rows, axis=1), max_norm)) @ rows


def summed(optimizer, loss, *batch):
    """The sum that an update divides by `batch_size`."""
    optimizer.update(loss, *batch)
    return flat_gradient(optimizer.target) * optimizer.batch_size


def assert_close(found, expected, tolerance):
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def assert_native_equals_loop(model, loss, batch, tolerance, monkeypatch):
    """With about half of the examples clipped, and with none of them left to the loop."""
    size = len(batch[0])
    optimizer = private(model, getattr(model, "optimizer", None), batch_size=size)
    np.random.seed(1)
    rows, losses = one_by_one(model, loss, *batch)
    optimizer.max_norm = np.median(np.linalg.norm(rows, axis=1))
    np.random.seed(1)
    with monkeypatch.context() as patch:
        patch.setattr(ClippedSums, "add_example", None)
        patch.setattr(optimizer._release, "_compiles", False)  # only for the time that it takes
        mean = optimizer.update(loss, *batch)
    assert_close(flat_gradient(model) * size, clipped_sum(rows, optimizer.max_norm), tolerance)
    assert_close(mean.array, losses.mean(), 10 * tolerance)
    return optimizer
