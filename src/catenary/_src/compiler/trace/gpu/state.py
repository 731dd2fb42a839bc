"""The GPU state of a recording. `devices.py` explains how a step on a GPU is traced."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from catenary._src.base import gpu
from catenary._src.base.user_frames import user_line
from catenary._src.compiler import errors
from catenary._src.compiler.trace.gpu.gpu_module import stand_in_for_cupy
from catenary._src.compiler.trace.storage import Storage

if TYPE_CHECKING:
    from catenary._src.compiler.trace.recording import Recording


class GpuState:
    """The base class of `Recording` that tracks the step's GPU.

    Attributes:
        meets_gpu: Whether any tracer stands for an array on a GPU.
        gpu: The number of the GPU that the step works on, or None.
    """

    is_dry_run: bool

    def __init__(self) -> None:
        self.meets_gpu = False
        self.gpu: int | None = None

    @property
    def gpu_namespace(self) -> Any:
        return stand_in_for_cupy(gpu.loaded["cupy"])

    def place_input(self, storage: Storage) -> None:
        """Record that the input array which `storage` copies is on a GPU."""
        storage.gpu = gpu.number_of(storage.original)
        self.meets_gpu = self.is_dry_run = True

    def use_gpu(self: Recording, number: int | None) -> None:  # type: ignore[misc]
        """Record that the step works on GPU `number`. A second GPU abandons the trace."""
        if number is None or number == self.gpu:
            return
        self.meets_gpu = self.is_dry_run = True
        if self.gpu is not None:
            self.abandon("works on more than one GPU", is_lasting=True)
            return
        self.gpu = number
        # A model moves between devices as a whole, so guarding one array is enough. Native code
        # rejects any other array that is on the wrong device.
        for storage in self.storages:
            if storage.gpu == number and storage.source is not None:
                self.assume(_IsOn(number), storage.source.register, user_line(), errors.escape)
                break

    def require_apart_on_gpu(self: Recording, used: list[Storage]) -> None:  # type: ignore[misc]
        """Abandon the trace if a written GPU array overlaps another, since copies do not alias."""
        on_gpu = [storage for storage in used if storage.gpu is not None]
        for storage in on_gpu:
            self.use_gpu(storage.gpu)
        if gpu.overlap((*gpu.byte_bounds(x.original), x.is_written) for x in on_gpu):
            self.abandon("writes to an array that shares memory with another", is_lasting=True)


@dataclass(frozen=True)
class _IsOn:
    number: int

    def __call__(self, array: Any) -> bool:
        return array.device.id == self.number
