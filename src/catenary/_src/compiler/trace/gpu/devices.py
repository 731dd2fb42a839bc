"""Tracking which GPU each traced array belongs on.

A step with GPU arrays is traced on host copies, so the NumPy rules apply unchanged. Each storage
only records the GPU on which eager code would keep it. Such a trace is a dry run: its effects are
undone, and the call is then made on the GPU, natively or eagerly.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.tracing_hooks import tracing
from catenary._src.compiler.ir.call import leaves, map_leaves
from catenary._src.compiler.trace.rules.registry import WRITERS
from catenary._src.compiler.trace.storage import Storage
from catenary._src.compiler.trace.tracer import Tracer

if TYPE_CHECKING:
    from catenary._src.compiler.trace.recording import Recording

Dispatch = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def tracking_devices(dispatch: Dispatch) -> Dispatch:
    """Wrap `dispatch` so that the arrays a call creates or fills get its operands' GPU."""

    @functools.wraps(dispatch)
    def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording: Any = tracing.current() if "cupy" in gpu.loaded else None
        if recording is None or recording.is_abandoned:
            return dispatch(function, args, kwargs)
        numbers = {gpu.number_of(x) for x in leaves((args, kwargs))} - {None}
        if not numbers:
            return dispatch(function, args, kwargs)
        targets = leaves((args[:1] if function in WRITERS else (), kwargs.get("out")))
        args, kwargs = map_leaves(
            lambda x: (
                x if any(x is target for target in targets) else as_constant_tracer(recording, x)
            ),
            (args, kwargs),
        )
        operands = {x._storage for x in leaves((args, kwargs)) if type(x) is Tracer}
        for number in numbers:
            recording.use_gpu(number)
        if isinstance(function, numpy.ufunc) and any(map(_is_host_data, operands)):
            recording.abandon("mixes arrays on the CPU and on a GPU", is_lasting=True)
        result = dispatch(function, args, kwargs)
        made = {y._storage for y in leaves(result) if type(y) is Tracer} - operands
        for storage in made | {x._storage for x in targets if type(x) is Tracer}:
            if storage.source is None:
                storage.gpu = number
        return result

    return call


def as_constant_tracer(recording: Recording, x: Any) -> Any:
    """Wrap an untraced CuPy array as a constant tracer. Return other values unchanged."""
    if not gpu.is_gpu_array(x):
        return x
    tracer = recording.tracer(x.get(), None)
    tracer._storage.gpu, tracer._is_writeable = x.device.id, False
    return tracer


def _is_host_data(storage: Storage) -> bool:
    """Whether `storage` is a data input on the host.

    Captured arrays do not count: a node's `forward_cpu` may use a host array that its `forward_gpu`
    would send to the GPU.
    """
    source = storage.source
    return storage.gpu is None and source is not None and source.origin.name == "DATA"
