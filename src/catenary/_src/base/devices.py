"""CPU and GPU devices: looking one up by name, and moving arrays between them."""

import contextlib
import functools
import numbers
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, force_array, get_array_module, is_array
from catenary._src.base.copy_on_write import before_write
from catenary._src.base.tracing_hooks import tracing


class Device:
    """The base class of devices, which hold arrays. Use `get_device` to obtain one.

    Attributes:
        name: A string that `get_device` turns back into this device.
    """

    name: str

    @property
    def xp(self) -> Any:
        """The array module of this device: NumPy or CuPy, or its stand-in during a trace."""
        raise NotImplementedError

    def send_array(self, array: Array) -> Array:
        """Move one array to this device.

        Args:
            array: A NumPy or CuPy array of any shape, or a number, which becomes a 0-d array.

        Returns:
            `array` itself if it is already on this device, and otherwise a copy.
        """
        raise NotImplementedError

    def send(self, arrays: Any) -> Any:
        """Move an array, or each array in a list or tuple, to this device.

        Args:
            arrays: An array, a number or None, or a list or tuple of those.

        Returns:
            The same structure, with `send_array` applied to each item that is not None.
        """
        if isinstance(arrays, list | tuple):
            sent = [None if array is None else self.send_array(array) for array in arrays]
            return sent if isinstance(arrays, list) else tuple(sent)
        return None if arrays is None else self.send_array(arrays)

    def use(self) -> None:
        """Make this GPU the current device of the calling thread. On the CPU, do nothing."""

    def create_context(self) -> contextlib.AbstractContextManager[object]:
        """Return a context manager that makes this device current inside its block."""
        return contextlib.nullcontext()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class CpuDevice(Device):
    """The CPU, whose arrays are NumPy arrays. Its name is '@numpy'."""

    name = "@numpy"

    @property
    def xp(self) -> Any:
        return get_array_module()

    def send_array(self, array: Array) -> Array:
        if isinstance(array, tracing.Traced) and array._gpu is not None:
            return array._sent(None)
        return array if isinstance(array, numpy.ndarray) else gpu.to_host(_as_array(array))


class GpuDevice(Device):
    """An NVIDIA GPU, whose arrays are CuPy arrays.

    Prefer `get_device`, which also checks that the GPU exists.

    Args:
        number: The CUDA device index, from 0.
    """

    def __init__(self, number: int) -> None:
        self._number = number
        self.name = f"@cupy:{number}"

    @property
    def device(self) -> Any:
        """The `cupy.cuda.Device` of this GPU."""
        return self._cupy.cuda.Device(self._number)

    @property
    def _cupy(self) -> Any:
        return gpu.loaded.get("cupy") or gpu.load_cupy()  # unpickling does not import CuPy

    @property
    def xp(self) -> Any:
        return self._cupy and gpu.namespace()

    def send_array(self, array: Array) -> Array:
        array = _as_array(array)
        if gpu.number_of(array) == self._number:
            return array
        if isinstance(array, tracing.Traced):
            return array._sent(self._number)
        # Copy between GPUs through the host, which needs no peer access.
        with self.device, gpu.MemoryErrors():
            array = gpu.to_host(array)
            if array.ndim or tracing.current() is not None:
                return self.xp.asarray(array)
            return self.xp.asarray(array.reshape(1)).reshape(())  # CuPy makes a 0-d -0.0 positive

    def use(self) -> None:
        self.device.use()

    def create_context(self) -> contextlib.AbstractContextManager[object]:
        return self.device


CPU = CpuDevice()


def _as_array(x: Any) -> Array:
    if is_array(x):
        return x
    if isinstance(x, numpy.generic | numbers.Number):
        return force_array(x)
    kind = x.__class__.__name__
    raise TypeError(f"only arrays and numbers can be sent to a device, not a {kind}")


def get_device(device_spec: Any) -> Device:
    """Look up a device by name, number or array module.

    Args:
        device_spec: For the CPU, '@numpy', the `numpy` module or a negative integer. For GPU 0,
            '@cupy:0', 0, `(cupy, 0)` or `cupy.cuda.Device(0)`. An integer may be given as a string.
            A `Device` is returned unchanged.

    Returns:
        A `CpuDevice` or a `GpuDevice`.

    Raises:
        ValueError: If the string names no device, or there is no GPU of that number.
        TypeError: If `device_spec` has none of the forms above.
        RuntimeError: If a GPU is requested, and CuPy does not load or finds no GPU.

    Example:
        >>> get_device(-1)
        <CpuDevice @numpy>
    """
    if isinstance(device_spec, Device):
        return device_spec
    if isinstance(device_spec, str):
        if device_spec == CPU.name or re.fullmatch(r"-0*[1-9][0-9]*", device_spec):
            return CPU
        if re.fullmatch(r"(@cupy:)?[0-9]+", device_spec):
            return _existing_gpu(int(device_spec.removeprefix("@cupy:")))
        raise ValueError(
            f"there is no device {device_spec!r}: use '@numpy' or -1 for the CPU, and '@cupy:0' "
            "or 0 for the first GPU"
        )
    if isinstance(device_spec, numbers.Integral) and not isinstance(device_spec, bool):
        return get_device(str(device_spec))
    if device_spec is numpy or device_spec is CPU.xp:
        return CPU
    if (cupy := gpu.loaded.get("cupy")) is not None:
        if isinstance(device_spec, cupy.cuda.Device):
            return get_device(device_spec.id)
        if type(device_spec) is tuple and len(device_spec) == 2 and device_spec[0] == cupy:
            found = get_device(cupy.cuda.Device() if device_spec[1] is None else device_spec[1])
            if found == CPU:
                raise ValueError(f"(cupy, {device_spec[1]!r}) names no GPU: they count from 0")
            return found
    raise TypeError(f"a device is named by an integer or a string, not by {device_spec!r}")


def _existing_gpu(number: int) -> GpuDevice:
    count = gpu.load_cupy(f"the device '@cupy:{number}'").cuda.runtime.getDeviceCount()
    if number >= count:
        raise ValueError(f"there is no GPU {number}: CUDA finds {count}, numbered from 0")
    return GpuDevice(number)


def get_gpu(device: Any = None) -> Device:
    """Resolve the `device` argument of a `to_gpu` call. None means the current GPU."""
    found = get_device(gpu.load_cupy("to_gpu").cuda.Device() if device is None else device)
    if found == CPU:
        raise ValueError(f"to_gpu: {device!r} names the CPU. To allow either, use to_device")
    return found


def get_device_from_array(*arrays: Array | None) -> Device:
    """Find the device that holds some arrays.

    Args:
        *arrays: Arrays or Variables. None is ignored.

    Returns:
        The device of the first argument that is on a GPU, or the CPU if none is.
    """
    number = gpu.number_of(*arrays) if "cupy" in gpu.loaded else None
    return CPU if number is None else GpuDevice(number)


def check_devices(what: str, arrays: Iterable[Array | None]) -> None:
    """Raise unless `arrays` are all on the CPU or all on the current GPU. Errors name `what`."""
    if "cupy" not in gpu.loaded:
        return
    numbers = dict.fromkeys(gpu.number_of(x) for x in arrays if x is not None)
    if len(numbers) > 1:
        if (trace := tracing.current()) is not None:  # let the eager run raise the error
            trace.abandon(f"gives {what} arrays on different devices")
        names = " and ".join(str(CPU if n is None else GpuDevice(n)) for n in numbers)
        raise TypeError(
            f"{what}: its arrays are on different devices, {names}. Move the model with "
            "to_device, and the data with device.send"
        )
    for number in numbers.keys() - {None}:
        if number != gpu.number_in_use():
            raise ValueError(
                f"{what}: its arrays are on GPU {number}, but GPU {gpu.number_in_use()} is in use. "
                f"Call get_device({number}).use(), or work within using_device({number})"
            )


def overwrite(target: Array, values: Array) -> None:
    """Assign `target[...] = values` across any devices, whichever device is current."""
    device = get_device_from_array(target)
    with device.create_context():
        before_write(target)
        target[...] = device.send(values)


def on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a NumPy-only function to accept GPU arrays, by copying to the host and back."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        device = get_device_from_array(*filter(gpu.is_gpu_array, args))
        return function(*args) if device is CPU else device.send(function(*map(gpu.to_host, args)))

    return call


@contextlib.contextmanager
def using_device(device_spec: Any) -> Iterator[None]:
    """Make a device current inside a `with` block, and restore the previous one afterwards.

    CuPy creates new arrays on the current GPU. For the CPU, the block changes nothing.

    Args:
        device_spec: A device, or anything else that `get_device` accepts.
    """
    with get_device(device_spec).create_context():
        yield
