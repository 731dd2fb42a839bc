"""Stacking examples, and sending them to a device."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.devices import CPU, Device, get_device, get_device_from_array
from catenary._src.base.provenance import picklable

_P = ParamSpec("_P")
_T = TypeVar("_T")


def converter() -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Return a decorator for a batch converter, a function `(batch, device)`.

    The decorated function receives `device` as a device object or None, even if the caller passed a
    number or a string.

    Example:
        >>> @converter()
        ... def to_floats(batch, device):
        ...     return device.send(numpy.array(batch, numpy.float32))
        >>> to_floats([1, 2], -1)
        array([1., 2.], dtype=float32)
    """

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def convert(*args: Any, **kwargs: Any) -> _T:
            if len(args) > 1:
                args = (args[0], _device(args[1]), *args[2:])
            elif "device" in kwargs:
                kwargs["device"] = _device(kwargs["device"])
            return function(*args, **kwargs)

        return convert

    return decorate


def _device(device: Any) -> Device | None:
    return None if device is None else get_device(device)


def to_device(device: Any, x: Array) -> Array:
    """Send an array to a device.

    Args:
        device: Anything that `ct.get_device` accepts, where a negative number means the CPU; or
            None to return `x` unchanged.
        x: The array.

    Returns:
        The array on that device.
    """
    return x if device is None else get_device(device).send(x)


@picklable
class EmptyBatch(list[Any]):
    """A batch of no examples. `model` is a template example that gives the shapes and dtypes."""

    def __init__(self, model: Any) -> None:
        self.model = model


def concat_examples(batch: Sequence[Any], device: Any = None, padding: Any = None) -> Any:
    """Stack a list of examples into arrays, along a new first axis.

    Args:
        batch: The examples: arrays or numbers, or tuples or dicts of those.
        device: The device to send the arrays to, as in `to_device`. With the default, None, they
            are not moved.
        padding: The fill value for padding each array, at the end of each axis, to the largest
            shape in the batch: one number, or a tuple or dict with one for each field. With the
            default, None, the shapes must be equal.

    Returns:
        An array of shape `(len(batch), *example_shape)`. For examples that are tuples or dicts, a
        tuple or dict with one such array for each field.

    Raises:
        ValueError: The batch is empty, or the examples' shapes differ and cannot be padded.

    Example:
        >>> concat_examples([([1, 2], 0.5), ([3], 1.5)], padding=(-1, None))
        (array([[ 1,  2],
               [ 3, -1]]), array([0.5, 1.5]))
    """
    if isinstance(batch, EmptyBatch):
        return _no_rows(concat_examples([batch.model], device, padding))
    if len(batch) == 0:
        raise ValueError("the batch is empty")
    first = batch[0]
    if isinstance(first, tuple):
        if len(set(map(len, batch))) > 1:
            sizes = sorted(set(map(len, batch)))
            raise ValueError(f"the examples have different numbers of fields: {sizes}")
        fills = padding if isinstance(padding, tuple) else [padding] * len(first)
        return tuple(
            to_device(device, stacked(column, fills[i], f"field {i} of the examples"))
            for i, column in enumerate(zip(*batch, strict=True))
        )
    if isinstance(first, dict):
        by_key = padding if isinstance(padding, dict) else dict.fromkeys(first, padding)
        return {
            key: to_device(device, stacked([x[key] for x in batch], by_key[key], f"field {key!r}"))
            for key in first
        }
    return to_device(device, stacked(batch, padding, "the examples"))


def batch_length(values: Iterable[Any]) -> int | None:
    """Return the length of the first array or list, searching inside tuples and dicts; or None."""
    for value in values:
        if isinstance(value, tuple | Mapping):
            length = batch_length(value if isinstance(value, tuple) else value.values())
        else:
            has_rows = isinstance(value, list) or len(getattr(value, "shape", ())) > 0
            length = len(value) if has_rows else None
        if length is not None:
            return length
    return None


def _no_rows(arrays: Any) -> Any:
    if isinstance(arrays, dict):
        return {key: array[:0] for key, array in arrays.items()}
    return tuple(array[:0] for array in arrays) if isinstance(arrays, tuple) else arrays[:0]


def stacked(values: Sequence[Any], padding: Any, what: str) -> Array:
    """Stack one field of a batch into an array. `what` names the field in error messages."""
    if gpu.is_gpu_array(values[0]):
        if padding is None and len({value.shape for value in values}) == 1:
            return numpy.stack(values)
        device = get_device_from_array(values[0])
        return device.send(stacked(CPU.send(list(values)), padding, what))
    if padding is None:
        try:
            return get_array_module().array(values)
        except ValueError:
            shapes = sorted({numpy.shape(value) for value in values})
            raise ValueError(f"the shapes in {what} differ: {shapes}. Give a `padding`") from None
    arrays = [numpy.asarray(value) for value in values]
    shapes = sorted({array.shape for array in arrays})
    if len({len(shape) for shape in shapes}) > 1:
        raise ValueError(f"cannot pad {what}: the numbers of axes differ in {shapes}")
    # Ignore empty arrays for the dtype: an empty list would promote the result to float64.
    dtype = numpy.result_type(*({a.dtype for a in arrays if a.size} or {arrays[0].dtype}))
    largest = map(max, zip(*shapes, strict=True))
    padded: Array = numpy.full((len(arrays), *largest), padding, dtype)
    for i, array in enumerate(arrays):
        padded[(i, *map(slice, array.shape))] = array
    return padded
