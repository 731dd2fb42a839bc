"""One optimizer update as a function of the batch: the function that `StandardUpdater` compiles.

A compiled step guards every attribute whose name occurs in the code of the objects that the step
can reach. `UpdateStep` is kept apart from the updater so that the updater's counters and
iterators are not guarded.
"""

from collections.abc import Callable
from typing import Any

from catenary._src.base.provenance import pickled_as

__role__ = "pure"  # see `base.provenance.Role`


@pickled_as("Step")
class UpdateStep:
    """Calls `optimizer.update` with a batch, and `loss_func` or else the optimizer's target."""

    def __init__(self, optimizer: Any, loss_func: Callable[..., Any] | None) -> None:
        self.optimizer, self.loss_func = optimizer, loss_func

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        loss_func = self.optimizer.target if self.loss_func is None else self.loss_func
        self.optimizer.update(loss_func, *args, **kwargs)
