"""`Query`: one read of a closed container, such as `data[i + 1]`, as a place in a layout."""

import functools
import operator
import reprlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from catenary._src.compiler.capture.discovery.places import MISSING
from catenary._src.compiler.trace.tape import Tape

#: How many queries of earlier traces are kept when a trace asks new ones.
MAX_OLD_QUERIES = 256


@dataclass(frozen=True)
class Query:
    """A recipe that computes a key from other slots, and reads a container with that key.

    A guard runs the recipe on each call. So one variant serves for every value of a changing index.

    Attributes:
        paths: The path of the container's slot, and then those of the key's operands.
        steps: The signature of `tape`, by which queries are compared.
        tape: The recipe. Its inputs are the values at `paths`, and its last register is the answer.
    """

    paths: tuple[Hashable, ...]
    steps: tuple[Hashable, ...]
    tape: Tape = field(compare=False)

    @classmethod
    def of(
        cls, paths: Sequence[Hashable], tape: Tape, function: Callable[..., Any], *key: int
    ) -> "Query":
        """Finish `tape` with a call of `function` on the container and on the register `key`."""
        tape.call(function, 0, *key)
        return cls(tuple(paths), tuple(tape.signature()), tape)

    @functools.cached_property
    def _run(self) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
        return self.tape.compile()

    @property
    def is_length(self) -> bool:
        return self.tape.steps[-1][0] is len

    def answer(self, *operands: Any) -> Any:
        """Run the recipe. Return `MISSING` if it fails, as for an index out of range."""
        try:
            return self._run(operands)[-1]
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return MISSING

    def spelling(self, container: str, *operands: str) -> str:
        """Name the query in messages, given the names of the slots at `paths`."""
        *steps, (function, _) = self.tape.steps
        if self.is_length:
            return f"len({container})"
        if operands:
            key = f"a key made from {' and '.join(operands)}" if steps else operands[0]
        else:
            key = reprlib.repr(steps[0][1]) if len(steps) == 1 else "a slice"
        return f"({key} in {container})" if function is operator.contains else f"{container}[{key}]"


@dataclass(frozen=True)
class OpenContainerHint:
    """A hint that discovery must open the container at `path`, since a trace used all of it."""

    path: Hashable


def merge_hints(known: set[Any], new: set[Any]) -> set[Any]:
    """Return the union of two sets of hints, less the older queries if there are many.

    A step may ask with a new constant key on every call, and each query makes the layout longer.
    """
    old = {x for x in known if type(x) is Query}
    is_stale = len(old) > MAX_OLD_QUERIES and any(type(x) is Query for x in new)
    return (known - old if is_stale else known) | new
