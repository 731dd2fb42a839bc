"""Calling each opaque function once, although a step's call may be attempted several times.

A trace may be undone and redone natively, and a native call whose check fails is redone eagerly. So
each attempt keeps the outcomes of its opaque calls, and the next attempt is handed those.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy

from catenary._src.base import dtypes
from catenary._src.base.arrays import Array
from catenary._src.base.modes import modes, using_modes
from catenary._src.compiler.capture.opaque.decorator import with_copies
from catenary._src.compiler.trace import marshalling


@dataclass(eq=False)
class Outcome:
    """One call of an opaque function, and what came of it.

    Attributes:
        key: The function, and all of its arguments but their values.
        arguments: The values of the arguments.
        result: The packed result, unless the call raised `error`.
        changes: Repeats the call's changes to the step's state, which were undone. None if it has
            made no such change.
        draws: Puts the global random generators where a traced call left them, if it drew from one.
    """

    key: Hashable
    arguments: list[Array]
    result: tuple[Any, list[Array]] = field(default_factory=lambda: (None, []))
    error: Exception | None = None
    changes: Callable[[], None] | None = None
    draws: Callable[[], None] | None = None

    @classmethod
    def begin(cls, function: Any, args: Any, kwargs: Any) -> "Outcome":
        """Note the arguments of a call that is about to be made."""
        outline, arrays = marshalling.pack((args, kwargs))
        return cls((function, marshalling.key_of(outline)), arrays)

    def is_like(self, other: "Outcome") -> bool:
        """Whether two calls are the same, apart from the rounding of native and eager code."""
        return self.key == other.key and all(map(_agree, self.arguments, other.arguments))

    def replay(self) -> Any:
        """Return the result or raise the error, with the effects that an undo has taken back."""
        for effect in filter(None, (self.changes, self.draws)):
            effect()
        if self.error is not None:
            raise self.error
        return marshalling.unpack(*self.result)


def _agree(a: Array, b: Array) -> bool:
    """Whether two arrays agree to half their precision, relative to their largest element."""
    if not dtypes.is_floating(a.dtype):
        return numpy.array_equal(a, b)
    size = numpy.abs(a).max(initial=0, where=numpy.isfinite(a))
    with numpy.errstate(all="ignore"):
        return numpy.allclose(a, b, 0, size * numpy.finfo(a.dtype).eps ** 0.5, equal_nan=True)


def take(outcomes: list[Outcome], call: Outcome) -> Outcome | None:
    """Remove and return the first of `outcomes` that is like `call`, if there is one.

    Position alone would not do, since a loop and `vmap` make the same calls in different orders.
    """
    found = next(filter(call.is_like, outcomes), None)
    if found is not None:
        outcomes.remove(found)
    return found


def replaying(outcomes: Iterable[Outcome]) -> contextlib.AbstractContextManager[None]:
    """Return a context in which opaque calls are given `outcomes`, and those still unused."""
    return using_modes(opaque_outcomes=[*outcomes, *(modes.opaque_outcomes or ())])


def call_eagerly(function: Any, args: Any, kwargs: Any) -> Any:
    """Make an opaque call in an eager attempt, unless an earlier attempt has made it."""
    earlier = modes.opaque_outcomes
    if earlier and (outcome := take(earlier, Outcome.begin(function, args, kwargs))):
        return outcome.replay()
    with using_modes(opaque_outcomes=None):
        return with_copies(function(*args, **kwargs))
