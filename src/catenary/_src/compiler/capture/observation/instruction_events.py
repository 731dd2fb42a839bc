"""A callback before each bytecode instruction of chosen frames, on every supported Python.

From Python 3.12, `f_trace_opcodes` is in effect a flag on the code object, which any other frame of
that code may turn off. So those versions use `sys.monitoring`, where each tool has its own flag.
"""

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType

#: Python reserves the other tool IDs for debuggers, coverage, profilers and optimisers.
_TOOL_IDS = (4, 3)


class InstructionEvents:
    """Calls `listener(frame)` before each instruction of a watched frame in this thread.

    On Python 3.11 the frame's trace function gets an "opcode" event, and must call the listener.
    """

    def __init__(self, listener: Callable[[FrameType], None]) -> None:
        self._listener, self._thread = listener, threading.get_ident()
        self._tool: int | None = None
        self._watched: dict[int, CodeType] = {}

    def watch(self, frame: FrameType) -> None:
        """Start watching a frame that has just been entered. Do nothing if no tool ID is free."""
        if sys.version_info < (3, 12):
            frame.f_trace_opcodes = True
        else:
            monitoring = sys.monitoring
            if self._tool is None:
                self._tool = next((x for x in _TOOL_IDS if monitoring.get_tool(x) is None), None)
                if self._tool is None:
                    return
                monitoring.use_tool_id(self._tool, "catenary")
                monitoring.register_callback(
                    self._tool, monitoring.events.INSTRUCTION, self._on_instruction
                )
            monitoring.set_local_events(self._tool, frame.f_code, monitoring.events.INSTRUCTION)
        self._watched[id(frame.f_code)] = frame.f_code

    def is_watching(self, frame: FrameType) -> bool:
        return id(frame.f_code) in self._watched

    def _on_instruction(self, *_: object) -> None:
        if threading.get_ident() == self._thread:
            self._listener(sys._getframe(1))

    def close(self) -> None:
        if sys.version_info >= (3, 12) and self._tool is not None:
            for code in self._watched.values():
                sys.monitoring.set_local_events(self._tool, code, 0)
            sys.monitoring.register_callback(self._tool, sys.monitoring.events.INSTRUCTION, None)
            sys.monitoring.free_tool_id(self._tool)
