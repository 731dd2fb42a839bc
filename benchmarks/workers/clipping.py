"""The ways to clip a list of arrays to a global norm of 1.

Each gives three functions: one that lays out fresh gradients, as a backward pass would, one that
clips them, and one that reads the result.
"""

import numpy as np

from benchmarks.workers import timing


def hook(arrays):
    import catenary as ct

    model = ct.ChainList(*[ct.Link() for _ in arrays])
    for link, x in zip(model, arrays, strict=True):
        with link.init_scope():
            link.W = ct.Parameter(x)
    optimizer, clip = ct.optimizers.SGD().setup(model), ct.optimizer_hooks.GradientClipping(1.0)

    def prepare():
        model.cleargrads()
        for link in model:
            ct.backward([ct.functions.identity(link.W)], [link.W.array])

    return prepare, lambda: clip(optimizer), lambda: [link.W.grad for link in model]


def _functional(prepare, clip):
    held = {}
    return (
        lambda: held.update(given=prepare(), result=None),
        lambda: held.update(result=clip(held["given"])),
        lambda: held["result"],
    )


def tree(arrays):
    import catenary as ct

    return _functional(lambda: [x.copy() for x in arrays], lambda xs: ct.clip_gradient(xs, 1.0))


def torch(arrays):
    import torch

    parameters = [torch.nn.Parameter(torch.from_numpy(x)) for x in arrays]

    def prepare():
        for parameter in parameters:
            parameter.grad = parameter.detach().clone()

    def clip():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)

    return prepare, clip, lambda: [parameter.grad.numpy() for parameter in parameters]


def optax(arrays):
    import jax
    import optax

    update = optax.clip_by_global_norm(1.0).update
    clip = jax.jit(lambda xs: update(xs, optax.EmptyState())[0], donate_argnums=0)
    return _functional(
        lambda: jax.block_until_ready([jax.numpy.array(x) for x in arrays]),
        lambda xs: jax.block_until_ready(clip(xs)),
    )


def copy(arrays):
    targets = [x.copy() for x in arrays]
    return lambda: None, lambda: list(map(np.copyto, targets, arrays)), None


def measure(way, count, size, seconds):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(size, np.float32) for _ in range(count)]
    prepare, clip, result = {f.__name__: f for f in (hook, tree, torch, optax, copy)}[way](arrays)
    for _ in range(5):  # any compilation
        prepare(), clip()
    ms = timing.median_ms_in_turns(clip, seconds, prepare)
    if result is not None:
        norm = np.linalg.norm([np.linalg.norm(x.astype(float)) for x in arrays])
        for found, x in zip(result(), arrays, strict=True):
            np.testing.assert_allclose(found, x / max(norm, 1), rtol=1e-3)
    return {"ms": ms}
