"""Estimated values for the results of loops, which keep a trace's time independent of their length.

A tracer carries a value, but computing a loop's would mean interpreting every iteration. So the
first iteration's values stand in for the results, and the trace is a dry run. No estimate reaches
the graph, since a trace never pins or folds a value that depends on data. An estimate can only lead
the trace to a rare case or an error. The trace is then abandoned, and later ones compute the values
of those loops.
"""

from catenary._src.base.user_frames import Line
from catenary._src.compiler.ir.graph import Node, in_order

#: The lines of the loops whose estimates have misled a trace.
_misleading: set[Line] = set()


class Estimates:
    """The loops of one trace whose results are estimated. It is true if there are any."""

    def __init__(self) -> None:
        self._loops: set[Line] = set()
        self._depends_on_data: dict[Node, bool] = {}

    def __bool__(self) -> bool:
        return bool(self._loops)

    def add_loop(self, line: Line) -> None:
        if line not in _misleading:
            self._loops.add(line)

    def add_data(self, node: Node) -> None:
        """Note an input that no trace can pin: data, a random key or a placeholder."""
        self._depends_on_data[node] = True

    def cover(self, node: Node) -> bool:
        """Whether an estimate of `node` will do."""
        found = self._depends_on_data
        for x in in_order([node], found) if self else ():
            found[x] = any(map(found.__getitem__, x.inputs))
        return bool(self) and found[node]

    def distrust(self) -> None:
        """Make later traces compute the values of these loops."""
        _misleading.update(self._loops)
