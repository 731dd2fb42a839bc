"""One step of a backward pass: calling a node's `backward`, and checking what it returns."""

from collections.abc import Sequence

from catenary._src.autograd.function_node import FunctionNode, GradientNaNError, NaNError, has_nan
from catenary._src.autograd.variable import Variable, check_gradient
from catenary._src.base.config import config
from catenary._src.base.modes import modes, using_modes

_SEQUENCES = (tuple, list)


def plain_step(
    function: FunctionNode, indexes: tuple[int, ...], arriving: list[Variable | None]
) -> Sequence[Variable | None]:
    """Compute the gradients of the inputs at `indexes`, and check their shapes and dtypes."""
    if arriving[0] is None and not _has_any(arriving):
        return [None] * len(indexes)
    gradients = function.backward(indexes, tuple(arriving))
    if not isinstance(gradients, _SEQUENCES):
        kind = type(gradients).__name__
        raise TypeError(f"{function.label}.backward must return a tuple, not {kind}")
    if len(gradients) != len(indexes):
        if len(gradients) != len(function.inputs):
            raise ValueError(
                f"{function.label}.backward returned {len(gradients)} gradients, but has "
                f"{len(function.inputs)} inputs, of which {len(indexes)} need one"
            )
        gradients = [gradients[i] for i in indexes]
    inputs, remaining = function.inputs, iter(gradients)
    for i in indexes:
        node, g = inputs[i], next(remaining)
        if g is not None and (
            type(g) is not Variable or g._array.shape != node.shape or g._array.dtype != node.dtype
        ):
            check_gradient(node, g, f"the gradient that {function.label} gave its input {i}")
    return gradients


def _has_any(gradients: list[Variable | None]) -> bool:
    """Whether any gradient is not None. `list.count` would call each Variable's `__eq__`."""
    return any(g is not None for g in gradients)


def watched_step(
    function: FunctionNode, indexes: tuple[int, ...], arriving: list[Variable | None]
) -> Sequence[Variable | None]:
    """`plain_step`, with hooks and the checks of debug mode."""
    if not _has_any(arriving):
        return plain_step(function, indexes, arriving)
    arrays = function._input_arrays(), tuple([None if g is None else g._array for g in arriving])
    function._notify("backward_preprocess", *arrays)
    if config.debug:
        function._check_unwritten()
    with using_modes(debug_origin=function._origin):
        step = _nan_locating_step if modes.is_locating_nan else plain_step
        gradients = step(function, indexes, arriving)
    function._notify("backward_postprocess", *arrays)
    return gradients


def _nan_locating_step(
    function: FunctionNode, indexes: tuple[int, ...], arriving: list[Variable | None]
) -> Sequence[Variable | None]:
    """`plain_step`, which blames a NaN on `function` rather than on a part of its derivative."""
    try:
        gradients = plain_step(function, indexes, arriving)
        if not any(g is not None and has_nan(g._array) for g in gradients):
            return gradients
    except GradientNaNError:  # from a pass of its own, as through the graph under `vmap`
        raise
    except NaNError:
        pass
    raise GradientNaNError(fault_message(function, "is NaN"))


def fault_message(function: FunctionNode, fault: str) -> str:
    """The message for a bad gradient, with the user's line where debug mode noted it."""
    if function._origin is None:
        return f"the gradient of {function.label} {fault}"
    name, line = function._origin
    return f"the gradient of {name} {fault}; it was applied at {line}"
