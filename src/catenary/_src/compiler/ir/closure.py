"""Closing part of a graph into a loop's body, by turning the nodes on its boundary into inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from catenary._src.base.user_frames import Line
from catenary._src.compiler.ir.graph import Graph, Node, in_order
from catenary._src.compiler.ir.loop import loop, parameter


@dataclass
class OpenLoop:
    """A loop whose body is still written in terms of arbitrary boundary nodes.

    Attributes:
        carries: Maps the body's node for each carry to the carry's initial and next values.
        sequences: Maps the body's node for one row to the whole sequence.
        constants: Maps a node of the body to the outer value that it stands for.
        stacks: The nodes to stack over the iterations.
        checks: Boolean scalars that must hold in each iteration that runs.
    """

    carries: dict[Node, tuple[Node, Node]] = field(default_factory=dict)
    sequences: dict[Node, Node] = field(default_factory=dict)
    constants: dict[Node, Node] = field(default_factory=dict)
    stacks: list[Node] = field(default_factory=list)
    checks: list[Node] = field(default_factory=list)

    def roots(self) -> list[Node]:
        """All that the body computes."""
        return [*(y for _, y in self.carries.values()), *self.stacks, *self.checks]

    def close(
        self,
        length: int,
        trips: Node | None,
        reverse: bool,
        condition: Node | None,
        lines: Mapping[Node, Line],
    ) -> tuple[dict[Node, Node], dict[Node, Node], Sequence[Node]]:
        """Build the LOOP, with the options of `loop.loop`. `condition` is one of the carries.

        Returns:
            The final value of each carry, the stack of each node in `stacks`, and the checks.
        """
        boundary = [*self.carries, *self.sequences, *self.constants]
        new = {x: parameter(i, x.shape, x.dtype) for i, x in enumerate(boundary)}
        for node in in_order(self.roots(), new):
            new[node] = node.with_inputs(map(new.__getitem__, node.inputs))
        stacks = list(dict.fromkeys(self.stacks))
        body = Graph(
            tuple(new[y] for y in [*(y for _, y in self.carries.values()), *stacks]),
            checks=tuple(dict.fromkeys(new[x] for x in self.checks)),
            lines={y: lines[x] for x, y in new.items() if x in lines},
        )
        results, checks = loop(
            body,
            [initial for initial, _ in self.carries.values()],
            list(self.sequences.values()),
            list(self.constants.values()),
            length,
            trips=trips,
            reverse=reverse,
            condition=None if condition is None else boundary.index(condition),
        )
        finals = dict(zip(self.carries, results, strict=False))
        return finals, dict(zip(stacks, results[len(finals) :], strict=True)), checks
