"""Per-example gradients and gradient norms, for inspection. They get no clipping or noise."""

import weakref
from collections.abc import Callable
from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array
from catenary._src.compiler.api import Batch, IsolationPolicy, PerExample, compiling_separately
from catenary._src.nn.link import Link
from catenary._src.privacy.example import ExampleLoss, Weight, arrays_of, weights_for

#: The compiled programs of each live model, keyed by the model's `id`.
_programs: dict[int, PerExample] = {}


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
        runner, function, examples, weights = _prepared(model, lossfun, batch, named)
        rows = runner.gradients(function, examples, arrays_of(weights.values()))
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
    with compiling_separately():
        runner, function, examples, _ = _prepared(model, lossfun, batch, named)
        return runner.norms(function, examples)


def _prepared(
    model: Link, lossfun: Callable[..., Variable], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[PerExample, ExampleLoss, Batch, dict[str, Weight]]:
    if not isinstance(model, Link):
        raise TypeError(f"model must be a Link, not {type(model).__name__}")
    batch = Batch(args, kwargs)
    weights = weights_for(model, lossfun, batch, IsolationPolicy())
    if id(model) not in _programs:
        _programs[id(model)] = PerExample()
        weakref.finalize(model, _programs.pop, id(model), None)
    return _programs[id(model)], ExampleLoss(lossfun, (*weights.values(),), None), batch, weights
