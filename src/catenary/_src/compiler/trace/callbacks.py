"""Recording calls that have no lowering rule, as callbacks from native code into Python."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy

from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.call import Call, Operand, map_leaves, results_of
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.trace.marshalling import key_of
from catenary._src.compiler.trace.rules.registry import as_node, concrete, pinned
from catenary._src.compiler.trace.tracer import Tracer

if TYPE_CHECKING:
    from catenary._src.compiler.trace.recording import Recording


def call_back(
    recording: Recording, function: Any, args: Any, kwargs: Any, results: list[Any]
) -> list[Node | None]:
    """Record a callback to `function`. Return each result's node, or None for a constant."""
    operands: list[Node] = []

    def fix(x: Any) -> Any:
        if type(x) is not Tracer:
            return x.copy() if type(x) is numpy.ndarray else pinned(x)
        operands.append(x._node())
        return Operand(len(operands) - 1, is_scalar=not isinstance(x._value, numpy.ndarray))

    arguments = map_leaves(fix, (args, kwargs))
    if not any(x.varies for x in operands):
        return [None] * len(results)
    return add_call(recording, function, arguments, operands, results)


def exchange(
    recording: Recording, function: Any, arrays: tuple[Any, ...], checks: list[Node]
) -> tuple[Any, ...]:
    """Record the callback `function(arrays, all(checks))`, and return tracers for its results.

    During the trace, the results have the values of `arrays`. Each exchange adds a check, which is
    an operand of the next exchange. That keeps exchanges in order, and stops interning from merging
    them.
    """
    operands = [*map(as_node, arrays), build.all_of(checks)]
    *places, last = (Operand(i, is_scalar=False) for i in range(len(operands)))
    values = [numpy.array(concrete(x)) for x in arrays]
    nodes = add_call(recording, function, ((places, last), {}), operands, values)
    return tuple(map(recording.tracer, values, nodes))


def add_call(
    recording: Recording, function: Any, arguments: Any, operands: list[Node], values: list[Any]
) -> list[Node | None]:
    """Add a CALL and its check. Return the node for each of `values`, or None for an empty one."""
    kinds = (*((y.shape, y.dtype) for y in values), ((), build.BOOL))
    call = Call(_Flagged(function), kinds, arguments, key_of(arguments))
    *nodes, returned = results_of(Node(Op.CALL, operands, (), build.BOOL, call))
    recording.require(returned)
    return [node if node.size else None for node in nodes]


@dataclass(frozen=True)
class _Flagged:
    """Wraps a function to return an extra result, True.

    A check on that result keeps the call in the graph even if its other results are unused, which
    matters because the call may raise.
    """

    function: Any

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", "function")

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        return self.function(*args, **kwargs), True
