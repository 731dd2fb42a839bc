"""Checks of first and second derivatives against finite differences along a random direction."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
from numpy.typing import DTypeLike

from catenary._src.autograd.reverse.backward import grad
from catenary._src.autograd.variable import Variable, as_array
from catenary._src.base.arrays import Array, force_array, is_array
from catenary._src.base.config import force_backprop_mode
from catenary._src.base.dtypes import is_floating
from catenary._src.base.modes import using_modes
from catenary._src.testing.gradient_check.numerical import host_array, numerical_grad


def check_backward(
    func: Callable[..., Any],
    x_data: Array | Sequence[Array],
    y_grad: Array | Sequence[Array] | None,
    params: Variable | Sequence[Variable] = (),
    eps: float = 1e-3,
    atol: float = 1e-5,
    rtol: float = 1e-4,
    no_grads: Sequence[bool] | None = None,
    dtype: DTypeLike | None = None,
    detect_nondifferentiable: bool = False,
) -> None:
    """Check that backpropagation through `func` matches finite differences.

    The two are compared along one random unit direction in the space of all inputs and parameters,
    so the number of calls does not grow with their size. The inputs, the parameters and their
    stored gradients are left unchanged.

    Args:
        func: Takes a Variable for each input, and returns a Variable or a tuple of Variables.
        x_data: The input array, or a tuple of input arrays.
        y_grad: The upstream gradient of each output, with that output's shape and dtype. It may be
            None if `func` returns one scalar.
        params: Parameters that `func` uses, whose gradients are checked too.
        eps: Step of the central difference, to either side.
        atol: Absolute tolerance, 1e-5 by default.
        rtol: Tolerance relative to the finite difference, 1e-4 by default.
        no_grads: For each input, whether to leave it unchecked. By default every floating-point
            input is checked. Integer inputs never are.
        dtype: Floating-point dtype to evaluate the finite differences in, such as float64 for
            float32 inputs. By default each input keeps its own.
        detect_nondifferentiable: Raise `NondifferentiableError` if a step crosses a kink or a jump.

    Raises:
        AssertionError: The two directional derivatives differ by more than the tolerance, or one is
            not finite.

    Example:
        >>> x = numpy.array([0.3, -1.0])
        >>> ct.gradient_check.check_backward(F.tanh, x, numpy.ones(2))
    """
    if dtype is not None and not is_floating(numpy.dtype(dtype)):
        raise ValueError(f"dtype must be a floating-point type, not {numpy.dtype(dtype)}")
    arrays = _as_tuple(x_data)
    checked = _checked_positions(arrays, no_grads)
    parameters = list({id(parameter): parameter for parameter in _as_tuple(params)}.values())

    inputs = [None if x is None else Variable(x.copy()) for x in arrays]
    outputs = _call(func, inputs)
    seeds = _seeds(outputs, y_grad)
    subjects = [inputs[position] for position in checked] + parameters
    gradients = _gradients(outputs, subjects, seeds)
    directions = _unit_direction([gradient.shape for gradient in gradients])
    pairs = zip(gradients, directions, strict=True)
    actual = sum(numpy.sum(host_array(gradient) * direction) for gradient, direction in pairs)

    distance = numpy.zeros((), numpy.float64)

    def moved(array: Array, direction: Array = 0) -> Array:
        if not is_floating(array.dtype):
            return array.copy()
        values = host_array(array) + distance * direction
        return force_array(values, array.dtype if dtype is None else dtype, like=array)

    def evaluate() -> list[Array]:
        along = dict(zip(checked, directions, strict=False))
        xs = [x if x is None else Variable(moved(x, along.get(i, 0))) for i, x in enumerate(arrays)]
        values = map(moved, [p.array for p in parameters], directions[len(checked) :])
        with _replaced(parameters, list(values)):
            return [as_array(y) for y in _call(func, xs)]

    (expected,) = numerical_grad(
        evaluate, (distance,), seeds, eps, detect_nondifferentiable, diff_rtol=rtol
    )
    # `assert_allclose` would accept NaN on both sides, which checks nothing.
    if not abs(actual - expected) <= atol + rtol * abs(expected) < numpy.inf:
        raise AssertionError(
            f"the gradient is wrong: along a random direction, backward gives {actual} but finite "
            f"differences give {expected} (eps={eps}, atol={atol}, rtol={rtol})"
        )


def check_double_backward(
    func: Callable[..., Any],
    x_data: Array | Sequence[Array],
    y_grad: Array | Sequence[Array] | None,
    x_grad_grad: Array | Sequence[Array],
    params: Variable | Sequence[Variable] = (),
    params_grad_grad: Array | Sequence[Array] = (),
    eps: float = 1e-3,
    atol: float = 1e-4,
    rtol: float = 1e-3,
    no_grads: Sequence[bool] | None = None,
    dtype: DTypeLike | None = None,
    detect_nondifferentiable: bool = False,
) -> None:
    """Check the second derivatives of `func` against finite differences.

    This applies `check_backward` to the backward pass of `func`, taken as a function of `x_data`
    and `y_grad`.

    Args:
        func: Takes a Variable for each input, and returns a Variable or a tuple of Variables.
        x_data: The input array, or a tuple of input arrays.
        y_grad: The upstream gradient of each output, with that output's shape and dtype. It may be
            None if `func` returns one scalar.
        x_grad_grad: The upstream gradient for the gradient of each checked input, with that input's
            shape and dtype.
        params: Parameters that `func` uses, whose gradients are checked too.
        params_grad_grad: The upstream gradient for the gradient of each of `params`.
        eps: Step of the central difference, to either side.
        atol: Absolute tolerance, 1e-4 by default.
        rtol: Tolerance relative to the finite difference, 1e-3 by default.
        no_grads: For each input, whether to leave it unchecked. By default every floating-point
            input is checked. Integer inputs never are.
        dtype: Floating-point dtype to evaluate the finite differences in, such as float64 for
            float32 inputs. By default each input keeps its own.
        detect_nondifferentiable: Raise `NondifferentiableError` if a step crosses a kink or a jump.

    Raises:
        AssertionError: The second derivatives differ from the finite differences by more than the
            tolerance.

    Example:
        >>> x = numpy.array([0.3, -1.0])
        >>> ct.gradient_check.check_double_backward(F.tanh, x, numpy.ones(2), numpy.ones(2))
    """
    arrays, parameters = _as_tuple(x_data), _as_tuple(params)
    checked = _checked_positions(arrays, no_grads)
    seeds = () if y_grad is None else _as_tuple(y_grad)
    second_seeds = _as_tuple(x_grad_grad) + _as_tuple(params_grad_grad)
    if len(second_seeds) != len(checked) + len(parameters):
        raise ValueError(
            f"x_grad_grad and params_grad_grad hold {len(second_seeds)} arrays, but there are "
            f"{len(checked)} inputs and {len(parameters)} parameters to check"
        )

    def backward(*variables: Variable) -> list[Variable]:
        inputs, starts = variables[: len(arrays)], variables[len(arrays) :]
        outputs = _call(func, inputs)
        subjects = [*(inputs[position] for position in checked), *parameters]
        return _gradients(outputs, subjects, _seeds(outputs, starts or None), record=True)

    left_out = [position not in checked for position in range(len(arrays))] + [False] * len(seeds)
    try:
        check_backward(
            backward, arrays + seeds, second_seeds, parameters, eps, atol, rtol, left_out, dtype,
            detect_nondifferentiable,
        )  # fmt: skip
    except AssertionError as error:
        raise AssertionError(f"in the second derivative, {error}") from None


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list | Iterator) else (value,)


def _checked_positions(arrays: Sequence[Array], no_grads: Sequence[bool] | None) -> list[int]:
    if no_grads is not None and len(no_grads) != len(arrays):
        raise ValueError(f"no_grads has {len(no_grads)} items, but x_data has {len(arrays)}")
    for position, x in enumerate(arrays):
        if not (x is None or is_array(x) or isinstance(x, numpy.generic)):
            raise TypeError(f"x_data[{position}] must be an array, not {type(x).__name__}")
    floats = [i for i, x in enumerate(arrays) if x is not None and is_floating(x.dtype)]
    return [position for position in floats if no_grads is None or not no_grads[position]]


def _call(func: Callable[..., Any], inputs: Sequence[Variable | None]) -> tuple[Variable, ...]:
    with force_backprop_mode(), using_modes(needs_graph=True):
        outputs = _as_tuple(func(*inputs))
    for y in outputs:
        if not isinstance(y, Variable):
            raise TypeError(f"func must return Variables, but one output is a {type(y).__name__}")
    return outputs


def _seeds(outputs: Sequence[Variable], y_grad: Any) -> tuple[Any, ...]:
    """Check `y_grad`, and return the upstream gradient (or None) of each output."""
    if y_grad is None:
        if [y.size for y in outputs] != [1]:
            raise ValueError("y_grad can be None only if func returns one scalar")
        return (numpy.ones_like(outputs[0].array),)
    seeds = _as_tuple(y_grad)
    if len(seeds) != len(outputs):
        raise ValueError(f"y_grad has {len(seeds)} items, but func has {len(outputs)} outputs")
    for position, (y, seed) in enumerate(zip(outputs, seeds, strict=True)):
        if seed is not None and (seed.shape, seed.dtype) != (y.shape, y.dtype):
            raise ValueError(
                f"output {position} is {y.dtype} of shape {y.shape}, "
                f"but its gradient is {seed.dtype} of shape {seed.shape}"
            )
    return seeds


def _gradients(
    outputs: Sequence[Variable], subjects: list[Any], seeds: Sequence[Any], record: bool = False
) -> list[Variable]:
    """Return the gradient of each of `subjects`, with zeros for one that no output uses."""
    used = [position for position, seed in enumerate(seeds) if seed is not None]
    ys, starts = [outputs[i] for i in used], [seeds[i] for i in used]
    found = grad(ys, subjects, starts, enable_double_backprop=record)
    pairs = zip(subjects, found, strict=True)
    return [Variable(numpy.zeros_like(x.array)) if g is None else g for x, g in pairs]


def _unit_direction(shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Draw random arrays whose joint norm is 1.

    No entry is near 0, since that would hide an error in the matching element of the gradient.
    """
    parts = [numpy.random.uniform(-1, 1, shape) for shape in shapes]
    parts = [part + numpy.copysign(0.5, part) for part in parts]
    norm = numpy.sqrt(sum(numpy.sum(part * part) for part in parts))
    return [part / (norm or 1) for part in parts]


@contextlib.contextmanager
def _replaced(variables: Sequence[Variable], arrays: Sequence[Array]) -> Iterator[None]:
    originals = [variable.array for variable in variables]
    try:
        for variable, array in zip(variables, arrays, strict=True):
            variable.array = array
        yield
    finally:
        for variable, array in zip(variables, originals, strict=True):
            variable.array = array
