"""A topological sort, for nodes and for kernels."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def postorder(
    roots: Iterable[T], needs: Callable[[T], Iterable[T]], known: Container[T] = ()
) -> list[T]:
    """List `roots` and their dependencies in depth-first postorder, skipping those in `known`.

    The walk is iterative, since a graph may be deeper than Python's recursion limit.
    """
    done: dict[T, None] = {}
    stack: list[tuple[T | None, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        item, remaining = stack[-1]
        for x in remaining:
            if x not in done and x not in known:
                stack.append((x, iter(needs(x))))
                break
        else:
            stack.pop()
            if item is not None:
                done[item] = None
    return list(done)
