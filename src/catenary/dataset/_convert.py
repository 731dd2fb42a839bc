"""Stacking examples, and sending them to a device."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy

from catenary._backend import gpu
from catenary._backend.arrays import Array, get_array_module
from catenary._backend.devices import CPU, Device, get_device, get_device_from_array

_P = ParamSpec("_P")
_T = TypeVar("_T")


def converter() -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """A decorator for a function `(batch, device)` that an updater or an evaluator calls.

    The function is given the device as a device object, or None, however the caller named it.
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
    """`x` on a device. None leaves it where it is, and a negative number means the CPU."""
    return x if device is None else get_device(device).send(x)


class EmptyBatch(list[Any]):
    """A batch of no examples, with one that shows what shapes and dtypes they would have."""

    def __init__(self, model: Any) -> None:
        self.model = model


def concat_examples(batch: Sequence[Any], device: Any = None, padding: Any = None) -> Any:
    """Stack examples along a new first axis: each field by itself, if they are tuples or dicts.

    Args:
        batch: The examples.
        device: Where to put the arrays; see `to_device`.
        padding: What fills arrays up to the largest shape in the batch: one number, or a tuple or
            dict with one for each field. With None, their shapes must be equal.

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
    """The length of the first array or list, which may be inside a tuple or a dict."""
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
    """One field of a batch as an array. Errors call it `what`."""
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
    # An empty list has no values that could call for float64.
    dtype = numpy.result_type(*({a.dtype for a in arrays if a.size} or {arrays[0].dtype}))
    largest = map(max, zip(*shapes, strict=True))
    padded: Array = numpy.full((len(arrays), *largest), padding, dtype)
    for i, array in enumerate(arrays):
        padded[(i, *map(slice, array.shape))] = array
    return padded
