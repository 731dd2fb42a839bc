"""The states of a recording, and the two events that move it between them.

              abandon
RECORDING  ------------>  ABANDONED
    | finish                  | finish
    v         abandon         v
COMPLETE   ------------>  DISCARDED
"""

import enum


class State(enum.Enum):
    """Where a recording is in its life. Each value is `(is_finished, is_abandoned)`."""

    #: The step is running, and its operations become nodes.
    RECORDING = False, False
    #: The step continues eagerly, and each tracer acts as its array.
    ABANDONED = False, True
    #: The step has returned, and the graph is valid. Using a leaked tracer is an error.
    COMPLETE = True, False
    #: The step has returned, and there is no graph. A leaked tracer acts as its array.
    DISCARDED = True, True

    def __init__(self, is_finished: bool, is_abandoned: bool) -> None:
        self.is_finished, self.is_abandoned = is_finished, is_abandoned

    def finished(self) -> "State":
        return State.DISCARDED if self.is_abandoned else State.COMPLETE

    def abandoned(self) -> "State":
        return State.DISCARDED if self.is_finished else State.ABANDONED
