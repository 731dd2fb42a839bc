"""Finding the line of the user's program that an error came from."""

import traceback

from catenary._src.base.user_frames import Line, user_line
from catenary._src.compiler.capture.discovery import code


def raising_line(error: BaseException) -> Line:
    """Return the innermost line of user code in the traceback, or else the user's current line."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if code.is_users(frame.f_globals, ""):
            return Line(frame.f_code.co_filename, number)
    return user_line()
