"""Gradients by finite differences, and a comparison of arrays within a tolerance."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
from numpy.typing import ArrayLike

from catenary._src.autograd.variable import Variable, as_array
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, force_array, is_array
from catenary._src.base.dtypes import is_floating

# The offsets, in units of `eps`, at which a function is sampled to detect a kink.
_OFFSETS = (-1.0, -0.5, 0.0, 0.5, 1.0)


class NondifferentiableError(Exception):
    """Raised when a finite difference crosses a kink, a jump or the edge of the domain."""


def assert_allclose(
    x: ArrayLike | Variable,
    y: ArrayLike | Variable,
    atol: float = 1e-5,
    rtol: float = 1e-4,
    verbose: bool = True,
) -> None:
    """Assert that `abs(x - y) <= atol + rtol * abs(y)` for every element. NaN matches NaN.

    Args:
        x: The actual values, as an array or a Variable on any device.
        y: The expected values, with the shape of `x`, or a scalar.
        atol: Absolute tolerance, 1e-5 by default.
        rtol: Tolerance relative to `y`, 1e-4 by default.
        verbose: Show both arrays in the error message (the default).

    Raises:
        AssertionError: An element differs by more than the tolerance.
    """
    numpy.testing.assert_allclose(host_array(x), host_array(y), rtol, atol, verbose=verbose)


def numerical_grad(
    f: Callable[[], Sequence[Array]],
    inputs: Sequence[Array],
    grad_outputs: Sequence[Array | None],
    eps: float = 1e-3,
    detect_nondifferentiable: bool = False,
    diff_atol: float = 0,
    diff_rtol: float = 1e-2,
    center_outputs: Sequence[Array] | None = None,
) -> list[Array]:
    """Compute gradients by central differences, with two calls of `f` for each input element.

    Args:
        f: Takes no arguments, reads the arrays in `inputs`, and returns a tuple of arrays.
        inputs: Floating-point arrays. They are perturbed in place, and then restored.
        grad_outputs: The upstream gradient of each output, or None for an output to ignore.
        eps: Step to either side, 1e-3 by default.
        detect_nondifferentiable: Sample five points for each element instead of two, and test that
            each output is smooth. An output fails if it is finite at only some of the points, or
            deviates from a parabola by more than `diff_atol` plus `diff_rtol` times its range.
        diff_atol: Absolute tolerance of the smoothness test.
        diff_rtol: Relative tolerance of the smoothness test.
        center_outputs: The result of `f` at the unperturbed inputs, if known. It saves the
            smoothness test one call.

    Returns:
        For each input, the gradient of the sum of `output * grad_output` over all outputs, with
        that input's shape and dtype.

    Raises:
        NondifferentiableError: An output fails the smoothness test.

    Example:
        >>> x = numpy.array([1.0, 2.0])
        >>> ct.gradient_check.numerical_grad(lambda: (x * x,), (x,), (numpy.ones(2),))
        [array([2., 4.])]
    """
    if not eps > 0:
        raise ValueError(f"eps must be positive, not {eps}")
    for position, x in enumerate(inputs):
        if not is_array(x) or not is_floating(x.dtype):
            raise RuntimeError(f"inputs[{position}] must be a floating-point array")

    def copied(outputs: Sequence[Array]) -> list[Array]:
        if not isinstance(outputs, tuple | list) or len(outputs) != len(grad_outputs):
            raise ValueError(f"f must return a tuple of {len(grad_outputs)}, as grad_outputs is")
        return [None if y is None else numpy.array(host_array(y)) for y in outputs]

    def sample(x: Array, index: tuple[int, ...], offset: float) -> list[Array]:
        if offset == 0:
            return center
        original = x[index].copy()  # on a GPU, indexing gives a view
        x[index] = original + offset * eps
        try:
            return copied(f())
        finally:
            x[index] = original

    if detect_nondifferentiable:
        center = copied(f() if center_outputs is None else center_outputs)
    offsets = _OFFSETS if detect_nondifferentiable else (-1.0, 1.0)
    gradients = [numpy.zeros(x.shape, numpy.float64) for x in inputs]
    for position, (x, gradient) in enumerate(zip(inputs, gradients, strict=True)):
        for index in numpy.ndindex(x.shape):
            samples = zip(*[sample(x, index, offset) for offset in offsets], strict=True)
            for output, (ys, gy) in enumerate(zip(samples, grad_outputs, strict=True)):
                if gy is None or ys[0] is None:
                    continue
                if detect_nondifferentiable and not _is_smooth(ys, diff_atol, diff_rtol):
                    raise NondifferentiableError(
                        f"output {output} is not smooth within {eps} of input {position} at "
                        f"index {index}, where that is {x[index]}"
                    )
                change = numpy.subtract(ys[-1], ys[0], dtype=numpy.float64)
                gradient[index] += numpy.sum(change * host_array(gy)) / (2 * eps)
    return [force_array(g, x.dtype, like=x) for x, g in zip(inputs, gradients, strict=True)]


def host_array(x: Any) -> Any:
    """Return the values of an array or a Variable as a host (CPU) array."""
    return gpu.to_host(as_array(x))


def _is_smooth(samples: Sequence[Array], atol: float, rtol: float) -> bool:
    """Whether each element's values at `_OFFSETS` lie on a parabola, or are nowhere finite."""
    values = numpy.array(samples, numpy.float64).reshape(len(_OFFSETS), -1)
    finite = numpy.isfinite(values)
    if (finite.any(axis=0) != finite.all(axis=0)).any():
        return False
    values = values[:, finite[0]]
    rounding = 4 * numpy.finfo(numpy.result_type(samples[0], 1.0)).eps * abs(values).max(axis=0)
    values -= values[0].copy()
    powers = numpy.vander(_OFFSETS, 3)
    misfit = abs(powers @ numpy.linalg.pinv(powers) @ values - values).max(axis=0)
    return bool((misfit <= atol + rtol * numpy.ptp(values, axis=0) + rounding).all())
