"""Per-example gradients and gradient norms, for inspection. They get no clipping or noise."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.compiler.api import compiling_separately
from catenary._src.compiler.per_example.capture.examples import (
    Chunk,
    EachExample,
    Job,
    Outcome,
    Secrecy,
)
from catenary._src.compiler.per_example.passes import clip
from catenary._src.functions.clipping.trees import full_norm
from catenary._src.nn.link import Link
from catenary._src.privacy.batch import Batch
from catenary._src.privacy.example import ExampleLoss, Weight, weights_for

#: The compiled programs of each live model, keyed by the model's `id`.
_programs: dict[int, EachExample] = {}


def per_example_gradients(
    model: Link, lossfun: Callable[..., Variable], /, *batch: Any, **named: Any
) -> dict[str, Array]:
    """Compute each example's gradient with respect to the model's parameters.

    Frozen parameters are left out, a tied parameter appears once, and no `grad` changes.

    Args:
        model: The link whose parameters are differentiated.
        lossfun: Returns a Variable of size 1 for a batch of one example, as in
            `PrivateOptimizer.update`.
        *batch: The arguments of `lossfun`. Arrays have shape `(n, ...)`, with one row per
            example. Numbers and strings are shared by all examples.
        **named: The keyword arguments of `lossfun`, split in the same way.

    Returns:
        A dict from each parameter's path to an array of shape `(n, *parameter.shape)`.

    >>> model = L.Linear(2, 1, nobias=True)
    >>> per_example_gradients(model, lambda x: F.sum(model(x)), numpy.eye(2, dtype="f"))["/W"]
    array([[[1., 0.]],
    <BLANKLINE>
           [[0., 1.]]], dtype=float32)
    """
    with compiling_separately():
        examples, weights = _prepared(model, lossfun, batch, named)
        rows = [
            get_array_module(first.array).empty((examples.size, *first.shape), first.dtype)
            for first, *_ in weights.values()
        ]
        _fill(rows, model, lossfun, weights, examples, clip.gradients, lambda found: found)
    return dict(zip(weights, rows, strict=True))


def per_example_norms(
    model: Link, lossfun: Callable[..., Variable], /, *batch: Any, **named: Any
) -> Array:
    """Compute the L2 norm of each example's gradient over all trained parameters.

    Where possible, the norms are computed without materializing the gradients.

    Args:
        model: The link whose parameters are differentiated.
        lossfun: Returns a Variable of size 1 for a batch of one example, as in
            `PrivateOptimizer.update`.
        *batch: The arguments of `lossfun`. Arrays have shape `(n, ...)`, with one row per
            example. Numbers and strings are shared by all examples.
        **named: The keyword arguments of `lossfun`, split in the same way.

    Returns:
        A float64 array of shape `(n,)`.

    >>> model = L.Linear(2, 1, nobias=True)
    >>> per_example_norms(model, lambda x: F.sum(model(x)), numpy.array([[3, 4], [0, 2]], "f"))
    array([5., 2.])
    """

    def norm(gradients: list[Array]) -> list[Array]:
        return [full_norm([x.astype(numpy.float64) for x in gradients])]

    with compiling_separately():
        examples, weights = _prepared(model, lossfun, batch, named)
        norms = get_array_module(*examples.columns).empty(examples.size, numpy.float64)
        _fill([norms], model, lossfun, weights, examples, clip.norms, norm)
    return norms


def _prepared(
    model: Link, lossfun: Callable[..., Variable], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Batch, dict[str, Weight]]:
    if not isinstance(model, Link):
        raise TypeError(f"model must be a Link, not {type(model).__name__}")
    batch = Batch(args, kwargs)
    return batch, weights_for(model, lossfun, batch, Secrecy())


def _fill(
    targets: list[Array],
    model: Link,
    lossfun: Callable[..., Variable],
    weights: dict[str, Weight],
    batch: Batch,
    plan: clip.ExamplePlan,
    eagerly: Callable[[list[Array]], list[Array]],
) -> None:
    """Fill one row of each target per example.

    Compiled chunks compute their rows by `plan`. For any other example, `eagerly` computes the rows
    from its gradients.
    """

    def take_chunk(chunk: Chunk) -> None:
        start, count = chunk.rows[0], len(chunk.rows)  # `take_one` overwrites invalid rows later
        for target, rows in zip(targets, chunk.results, strict=True):
            target[start : start + count] = rows[:count]

    def take_one(row: int, outcome: Outcome) -> None:
        for target, value in zip(targets, eagerly(outcome.gradients), strict=True):
            target[row] = value

    if id(model) not in _programs:
        _programs[id(model)] = EachExample()
        weakref.finalize(model, _programs.pop, id(model), None)
    example = ExampleLoss(lossfun, tuple(weights.values()), None)
    _programs[id(model)](Job(example, batch, plan, take_chunk, take_one, max(batch.size, 32)))
