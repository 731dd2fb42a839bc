"""What a node may need to know about the derivative pass that this thread is running."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class _ThreadState(threading.local):
    #: The factor by which the gradients of the pass are too large.
    loss_scale: float | None = None
    #: In debug mode, the origin of the node that is being differentiated.
    origin: tuple[str, str] | None = None
    #: Whether a pass is running, in reverse or in Taylor mode.
    is_differentiating = False
    #: Whether the running code is a function that a transform will differentiate.
    is_in_transform = False
    #: The `structural_zeros.Absorber` of a pass that is being repeated because of a NaN.
    absorber: Any = None
    #: Whether such a pass records a graph only for the absorber's sake.
    discards_graph = False
    #: In debug mode, whether the pass is being repeated to find the function behind a NaN.
    is_blaming = False


thread = _ThreadState()


@contextlib.contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    """Set an attribute of `thread` inside a `with` block."""
    previous = getattr(thread, name)
    setattr(thread, name, value)
    try:
        yield
    finally:
        setattr(thread, name, previous)
