"""What a node may need to know about the derivative pass that this thread is running."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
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
    #: In a pass that may be repeated, the `SavedState` of each user's node that it has reached.
    saved_states: dict[Any, Any] | None = None
    #: While `F.forget` runs a block, what maps the input arrays of a function to those to use.
    replay_inputs: Any = None
    #: In debug mode, whether the pass is being repeated to find the function behind a NaN.
    is_blaming = False


thread = _ThreadState()
#: The graph nodes that the running transforms of all threads differentiate by.
transformed_nodes: set[Any] = set()


@contextlib.contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    """Set an attribute of `thread` inside a `with` block."""
    previous = getattr(thread, name)
    setattr(thread, name, value)
    try:
        yield
    finally:
        setattr(thread, name, previous)


@contextlib.contextmanager
def transforming(nodes: Iterable[Any]) -> Iterator[None]:
    """The context of a function that will be differentiated by `nodes`, with its own gradients."""
    added = set(nodes) - transformed_nodes
    transformed_nodes.update(added)
    try:
        with setting("is_in_transform", True):
            yield
    finally:
        transformed_nodes.difference_update(added)
