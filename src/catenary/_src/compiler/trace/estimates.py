"""Estimating the results of loops, so that a long loop takes no longer to trace than a short one.

Each tracer holds a concrete value beside its node. The true value of a loop's result would mean
interpreting every iteration, so the tracer holds the first iteration's value instead: an
*estimate*. The trace is then a dry run, which is undone once it has given its graph.

Only values that depend on data are estimated, and a trace never turns those into constants, so no
estimate enters the graph. At worst an estimate sends the step down a rarely taken branch, or raises
an error. That trace is abandoned, and later traces compute the true results of its loops.
"""

from catenary._src.base.user_frames import Line
from catenary._src.compiler.ir.graph import Node, in_order

#: The lines of the loops whose estimates have misled a trace.
_misleading: set[Line] = set()


class Estimates:
    """The loops of one trace whose results are estimated. `bool()` says whether there are any."""

    def __init__(self) -> None:
        self._loops: set[Line] = set()
        self._depends_on_data: dict[Node, bool] = {}

    def __bool__(self) -> bool:
        return bool(self._loops)

    def add_loop(self, line: Line) -> None:
        """Estimate the results of the loop at `line`, unless that has misled an earlier trace."""
        if line not in _misleading:
            self._loops.add(line)

    def add_data(self, node: Node) -> None:
        """Note an input that never becomes a constant: data, a random key or a placeholder."""
        self._depends_on_data[node] = True

    def may_estimate(self, node: Node) -> bool:
        """Whether `node` may be estimated: some loop is, and `node` depends on data."""
        found = self._depends_on_data
        for x in in_order([node], found) if self else ():
            found[x] = any(map(found.__getitem__, x.inputs))
        return bool(self) and found[node]

    def distrust(self) -> None:
        """Make later traces compute the values of these loops."""
        _misleading.update(self._loops)
