"""The calling interface of a step's native code, which the disk cache stores with the code."""

from __future__ import annotations

import dataclasses
import json

from catenary._src.compiler.cpu.plan import FIRST_EXTERNAL, CpuPlan
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.schedule.kernels import Callback, Repeat

#: Constants above this total size are not cached on disk: they are more likely the user's data than
#: a lookup table.
_MOST_CONSTANT_BYTES = 2**16


@dataclasses.dataclass(frozen=True)
class Interface:
    """The memory and the address-table entries that a step's native code needs.

    Attributes:
        places: The length of the address table.
        inputs: For each input, its number, its table index, and whether the step writes to it.
        outputs: For each output, its number and its table index.
        constants: For each constant, its bytes and its table index.
        calls_back: Whether the code calls into Python. Such calls need the `CpuPlan`.
        is_sparse: Whether the arena has room for iterations that a while loop may never make.
    """

    places: int
    arena_bytes: int
    scratch_bytes: int
    inputs: list[tuple[int, int, bool]]
    outputs: list[tuple[int, int]]
    constants: list[tuple[bytes, int]]
    calls_back: bool
    is_sparse: bool

    @classmethod
    def of(cls, graph: Graph, plan: CpuPlan) -> Interface:
        stored = {target for target, _ in graph.stores}
        inputs, outputs, constants = [], [], []
        for buffer, place in plan.external.items():
            if buffer.source is None:
                assert buffer.output is not None
                outputs.append((buffer.output, place))
            elif buffer.source.op is Op.INPUT:
                inputs.append((buffer.source.detail, place, buffer.source in stored))
            else:
                constants.append((buffer.source.detail, place))
        sizes = FIRST_EXTERNAL + len(plan.external), int(plan.arena_bytes), int(plan.scratch_bytes)
        calls_back = any(isinstance(kernel, Callback) for kernel in plan.kernels)
        loops = (kernel.loop for kernel in plan.kernels if isinstance(kernel, Repeat))
        is_sparse = any(loop.condition is not None for loop in loops)
        return cls(*sizes, inputs, outputs, constants, calls_back, is_sparse)

    @property
    def can_be_kept(self) -> bool:
        """Whether the disk cache may store this interface, so that loading needs no plan."""
        size = sum(len(contents) for contents, _ in self.constants)
        return size <= _MOST_CONSTANT_BYTES and not self.calls_back

    def to_line(self) -> bytes:
        return json.dumps(vars(self), default=bytes.hex).encode()

    @classmethod
    def from_line(cls, line: bytes) -> Interface:
        fields = json.loads(line)
        fields |= {name: list(map(tuple, fields[name])) for name in ("inputs", "outputs")}
        fields["constants"] = [(bytes.fromhex(text), place) for text, place in fields["constants"]]
        return cls(**fields)
