"""What autograd needs of a `vmap` call, which it finds in `modes.vmap_scope`.

`vmap` runs a function once, on tracers that stand for any one example. The graph nodes made during
that call have meaning only within its scope, so each records the scope that it was made in.
"""

from collections.abc import Sequence
from typing import Protocol

from catenary._src.base.arrays import Array


class Scope(Protocol):
    """One call of a function under `vmap`, with the later passes over that call's nodes."""

    def lift(self, arrays: Sequence[Array]) -> list[Array]:
        """Make all of a node's inputs tracers if one is, since NumPy cannot index by a tracer."""

    def is_broken(self, condition: Array) -> bool:
        """Whether a boolean scalar is known to be false for some example."""

    def on_side_effect(self, what: str) -> None:
        """Give up the trace of a loop's body, which is about to do `what`. Otherwise do nothing."""
