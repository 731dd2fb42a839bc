"""The stand-in for the `cupy` module, which calls NumPy's and marks the results as on a GPU."""

import functools
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import is_array
from catenary._src.base.devices import CPU
from catenary._src.base.tracing_hooks import tracing
from catenary._src.compiler.ir.call import map_leaves
from catenary._src.compiler.trace.gpu.devices import as_constant_tracer
from catenary._src.compiler.trace.stand_ins import NUMPY, StandIn
from catenary._src.compiler.trace.tracer import Tracer


class _TestsDevice(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return gpu.number_of(instance) is not None and is_array(instance)


class _GpuArray(metaclass=_TestsDevice):
    """Stands in for `cupy.ndarray`, for `isinstance`."""


class _Cupy(StandIn):
    """Stands in for `cupy` in a trace. In other threads and outside traces, it forwards to CuPy."""

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._real, name)
        recording: Any = tracing.current()
        if recording is None or recording.is_abandoned:
            return real
        if name in ("asnumpy", "ndarray"):
            return CPU.send if name == "asnumpy" else _GpuArray
        if not hasattr(numpy, name):
            return real
        function = getattr(NUMPY, name)
        if isinstance(function, type | numpy.ufunc) or not callable(function):
            return function
        return functools.partial(self._call, recording, function)

    def _call(self, recording: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def sent(y: Any) -> Any:
            if type(y) is numpy.ndarray:
                y = recording.tracer(y.copy(), None)
            if type(y) is not Tracer or y._gpu is not None:
                return y
            return y._sent(gpu.number_in_use())

        args, kwargs = map_leaves(functools.partial(as_constant_tracer, recording), (args, kwargs))
        return map_leaves(sent, function(*args, **kwargs))


@functools.cache
def stand_in_for_cupy(cupy: Any) -> StandIn:
    """The stand-in for `cupy`, cached so that `xp is cupy` holds during a trace."""
    return _Cupy(cupy)
