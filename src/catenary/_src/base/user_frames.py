"""Finding the line of the user's program that the library is working for."""

import functools
import os
import sys
from types import FrameType
from typing import Any, NamedTuple

_PACKAGE = os.path.dirname(sys.modules["catenary"].__file__ or "") + os.sep
_STANDARD_LIBRARY = os.path.dirname(functools.__file__) + os.sep
#: The libraries whose lines are never the place to mend an error.
_LIBRARIES = ("numpy", "scipy", "cupy", "cupyx")
#: Whether each file that has been met on a stack is the user's.
_is_users: dict[str, bool] = {}


class Line(NamedTuple):
    """A place in a source file; prints as `train.py:41`."""

    path: str
    number: int

    def __str__(self) -> str:
        return f"{self.path}:{self.number}"


def is_users_frame(frame: FrameType) -> bool:
    """Whether its code is not catenary's, an array library's or the standard library's."""
    found = _is_users.get(path := frame.f_code.co_filename)
    return _is_users_code(path, frame.f_globals) if found is None else found


def definition_line(function: Any) -> Line:
    """The line that defines a user's function or method; for other callables, the `user_line`."""
    code = getattr(function, "__code__", None)
    if code is None or not _is_users_code(code.co_filename, getattr(function, "__globals__", {})):
        return user_line()
    return Line(code.co_filename, code.co_firstlineno)


def _is_users_code(path: str, namespace: dict[str, Any]) -> bool:
    package = str(namespace.get("__name__")).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and path.startswith(_STANDARD_LIBRARY)
    is_librarys = is_standard or (package in _LIBRARIES and not path.startswith("<"))
    _is_users[path] = not (is_librarys or path.startswith((_PACKAGE, "<frozen")))
    return _is_users[path]


def called_function() -> str | None:
    """Name the function that the user's line called, as `F.name`, if that function is in F."""
    frame, name = sys._getframe(1), None
    while frame.f_back is not None and not is_users_frame(frame):
        exported = vars(sys.modules["catenary.functions"]).get(frame.f_code.co_name)
        if getattr(exported, "__code__", None) is frame.f_code:
            name = f"F.{frame.f_code.co_name}"
        frame = frame.f_back
    return name


def user_line() -> Line:
    """The innermost line on the stack that `is_users_frame`."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and not is_users_frame(frame):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)
