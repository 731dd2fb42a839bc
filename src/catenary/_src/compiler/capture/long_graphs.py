"""Predicting that a step's graph will be too large, and logging when compiling it is slow."""

import contextlib
import logging
import time
from collections.abc import Iterator

from catenary._src.autograd.function_node import next_serial
from catenary._src.base.modes import using_modes
from catenary._src.base.user_frames import Line
from catenary._src.compiler import errors
from catenary._src.compiler.capture.discovery.generators import has_other_threads
from catenary._src.compiler.ir.graph import Graph

#: A step that has spent this long on graphs of this many nodes is told about `scan`.
NOTICE_SECONDS, LONG_GRAPH = 5.0, 2000
#: The most graph nodes to predict for each function still to come. Low, so as to underestimate.
_NODES_PER_FUNCTION = 5


class LongGraphs:
    """Measures one step's graphs, and the time that they take.

    Args:
        line: Where the step is defined.
    """

    def __init__(self, line: Line) -> None:
        self._line = line
        self._seconds = 0.0
        self._functions: dict[str, int] = {}  # the functions that the first call applied, by shapes

    @contextlib.contextmanager
    def counting(self, shapes: str) -> Iterator[None]:
        """Count the functions that an eager call applies, unless other threads may apply some."""
        start = next_serial()
        yield
        if not has_other_threads():
            self._functions[shapes] = next_serial() - start

    def following(self, shapes: str) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a trace can predict its final size from its progress."""
        start, total = next_serial(), self._functions.get(shapes, 0)

        def project(nodes: int) -> float:
            applied = next_serial() - start
            return nodes + max(total - applied, 0) * min(nodes / applied, _NODES_PER_FUNCTION)

        return using_modes(projected_nodes=project)

    def add_time(self, began: float, graph: Graph | None) -> None:
        """Add the time since `began`, and point to `scan` once long graphs have taken a while.

        The time depends on the machine, so this logs: a warning could be turned into an error.
        """
        if graph is not None and (size := len(graph.nodes())) >= LONG_GRAPH:
            before = self._seconds
            self._seconds += time.perf_counter() - began
            if before < NOTICE_SECONDS <= self._seconds:
                logging.getLogger("catenary").warning(errors.SLOW_TO_COMPILE, self._line, size)
