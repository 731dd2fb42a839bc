"""Estimates: values that a trace makes up, where the true ones would cost much time or memory.

Each tracer holds a concrete value beside its node. The true value of a loop's result would mean
interpreting every iteration, so the tracer holds the first iteration's value instead: an
*estimate*. Likewise a large model's weights keep their old values, since updating them would need
a copy to undo it. The trace is then a dry run, which is undone once it has given its graph.

Only values that depend on data are estimated, and a trace never turns those into constants, so no
estimate enters the graph. At worst an estimate sends the step down a rarely taken branch, or raises
an error. That trace is abandoned, and later traces compute the true values.
"""

from catenary._src.base.user_frames import Line
from catenary._src.compiler.ir.graph import Node, in_order

#: The lines of the loops and writes whose estimates have misled a trace.
_misleading: set[Line] = set()


class Estimates:
    """The estimates of one trace. `bool()` says whether there are any."""

    def __init__(self) -> None:
        self._sources: set[Line] = set()
        self._depends_on_data: dict[Node, bool] = {}

    def __bool__(self) -> bool:
        return bool(self._sources)

    def add_source(self, line: Line) -> bool:
        """Estimate what `line` computes, unless that has misled a trace. Return whether it is."""
        if line not in _misleading:
            self._sources.add(line)
        return line in self._sources

    def add_data(self, node: Node) -> None:
        """Note an input that never becomes a constant: data, a random key or a placeholder."""
        self._depends_on_data[node] = True

    def depends_on_data(self, node: Node) -> bool:
        found = self._depends_on_data
        for x in in_order([node], found):
            found[x] = any(map(found.__getitem__, x.inputs))
        return found[node]

    def may_estimate(self, node: Node) -> bool:
        """Whether `node` may be estimated: something is, and `node` depends on data."""
        return bool(self) and self.depends_on_data(node)

    def distrust(self) -> None:
        """Make later traces compute the true values at these lines."""
        _misleading.update(self._sources)
