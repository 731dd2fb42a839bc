"""The level of NaN absorption that each compiled step needs in its derivative passes.

Eager code repeats a derivative pass whose result has a NaN, with products in which the zeros of
discarded elements absorb. Native code cannot repeat a pass, so a step is compiled for the level
of absorption that it has needed so far, and checks that this level was enough.
"""

import enum

from catenary._src.base.modes import modes


class Level(enum.IntEnum):
    """The products in which a structural zero absorbs infinity and NaN."""

    NONE = 0
    POINTWISE = 1
    MATRICES = 2


class Absorption:
    """The level of one compiled step, which applies to the passes inside a `with` block on it.

    Attributes:
        level: The level at which each of the step's passes starts.
        is_new: Whether the step has yet to be compiled.
    """

    def __init__(self) -> None:
        self.level = Level.NONE
        self.is_new = True

    def __enter__(self) -> None:
        modes.absorptions += (self,)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        modes.absorptions = modes.absorptions[:-1]


def current_level() -> Level:
    """The level at which a new pass starts in this thread."""
    return modes.absorptions[-1].level if modes.absorptions else Level.NONE
