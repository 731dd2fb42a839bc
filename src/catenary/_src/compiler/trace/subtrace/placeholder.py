"""The mark of an INPUT node that stands for any one example, or any one iteration."""

from typing import Any

from catenary._src.base.modes import modes
from catenary._src.base.user_frames import user_line
from catenary._src.compiler.errors import CompileError


class Placeholder:
    """The `detail` of a subtrace's INPUT node, in place of an argument's index.

    Code that asks for the index needs one concrete value of an array that has many, so `__index__`
    raises an error that says so.

    Attributes:
        transform: The name of the transform, such as "vmap" or "scan".
        is_open: Whether the subtrace is currently entered.
    """

    def __init__(self, transform: str) -> None:
        self.transform, self.is_open = transform, False

    def __index__(self) -> int:
        error = _needs_one_value(self.transform)
        recording: Any = modes.trace
        if recording is not None:
            recording.fail(error)
        raise error


def _needs_one_value(transform: str) -> CompileError:
    if transform != "vmap":
        return CompileError(
            f"{transform}: {user_line()} needs one plain value of an array that differs between "
            "iterations, to branch on it or convert it. Use ct.func.cond or F.where."
        )
    return CompileError(
        f"vmap: {user_line()} needs one plain value of an array that differs between examples, to "
        "branch on it, convert it or store it outside, as batch normalisation does in training. "
        "Use ct.func.cond or F.where, mark code that needs real values with ct.opaque, or return "
        "the array."
    )
