"""A fast path for tracing elementwise formulas.

A formula is traced once for each set of dtypes, which gives a *pattern* of nodes. Later calls copy
the pattern with their own operands, and skip the dispatch of each operation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy

from catenary._src.base.modes import modes, using_modes
from catenary._src.base.user_frames import user_line
from catenary._src.compiler.errors import CompileError
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import DType, Node, in_order
from catenary._src.compiler.ir.ops import KINDS, Op
from catenary._src.compiler.trace import dispatch
from catenary._src.compiler.trace.results import inherit_order
from catenary._src.compiler.trace.tracer import Tracer
from catenary._src.compiler.trace.unobserved import unobserved

if TYPE_CHECKING:
    from catenary._src.compiler.trace.recording import Recording

#: The placeholder shape of a pattern's operands. Any non-scalar shape may be substituted for it.
_SHAPE = (2,)


def call(
    recording: Recording,
    function: Callable[..., Any],
    arrays: tuple[Any, ...],
    blank: Callable[[], Recording],
) -> Any:
    """Trace `function(*arrays)`, a `tracing.formula`, from its cached pattern if possible.

    `blank` makes the empty recording in which a new pattern is traced.
    """
    is_plain = not recording.is_abandoned and all(dispatch.is_plain(x, recording) for x in arrays)
    shape = arrays[0].shape if is_plain else ()
    if not shape or 0 in shape or any(x.shape != shape for x in arrays):
        return function(*arrays)
    pattern = _pattern(blank, function, *[x.dtype for x in arrays])
    return _apply(recording, function, pattern, arrays) if pattern else function(*arrays)


def forget_patterns() -> None:
    """Clear the patterns, so that the next trace observes what each formula calls now."""
    _pattern.cache_clear()


@unobserved
def _apply(
    recording: Recording, function: Callable[..., Any], pattern: list[Node], arrays: tuple[Any, ...]
) -> Any:
    made = _filled_in(pattern, [x._node() for x in arrays])
    value = recording.attempt(_untraced, function, [x._value for x in arrays])
    line = user_line()
    for node in made:
        recording.lines.setdefault(node, line)
    result = recording.tracer(value, made[-1])
    inherit_order([result], arrays)
    return result


def _untraced(function: Callable[..., Any], arrays: list[Any]) -> Any:
    with using_modes(trace=None):
        return function(*arrays)


def _filled_in(pattern: list[Node], operands: Sequence[Node]) -> list[Node]:
    """Instantiate `pattern` on `operands`, and return its elementwise nodes, the result last."""
    shape = operands[0].shape
    made: dict[Node, Node] = {}
    for node in pattern:
        if node.op is Op.INPUT:
            made[node] = operands[node.detail]
        elif not node.shape:
            made[node] = node
        elif node.op is Op.VIEW:
            made[node] = build.broadcast(node.inputs[0], shape)
        else:
            made[node] = Node(node.op, [made[x] for x in node.inputs], shape, node.dtype)
    return [made[node] for node in pattern if node.op in KINDS and node.shape]


@functools.cache
def _pattern(
    blank: Callable[[], Recording], function: Callable[..., Any], *dtypes: DType
) -> list[Node]:
    """Trace `function` on placeholders, and return its nodes with the result last.

    The list is empty if the function does anything but compute a new array elementwise.
    """
    recording = blank()
    inputs = [Node(Op.INPUT, (), _SHAPE, dtype, i) for i, dtype in enumerate(dtypes)]
    tracers = [recording.tracer(numpy.ones(_SHAPE, x.dtype), x) for x in inputs]
    outer, modes.trace = modes.trace, recording
    try:
        with numpy.errstate(all="ignore"):
            result = function(*tracers)
        nodes = in_order([result._node()]) if type(result) is Tracer else []
    except (CompileError, LookupError, TypeError, ValueError):  # the real call reports the error
        return []
    finally:
        modes.trace = outer
        recording.finish()
    has_effects = recording.checks or recording.inputs or recording.is_abandoned
    has_effects = has_effects or any(x._storage.is_written for x in tracers)
    is_new = nodes and nodes[-1].op in KINDS and nodes[-1].shape
    return nodes if is_new and not has_effects and all(map(_takes_any_shape, nodes)) else []


def _takes_any_shape(node: Node) -> bool:
    if not node.shape:
        return not node.varies
    if node.op is Op.VIEW:
        return node.shape == _SHAPE and not node.inputs[0].shape
    return node.shape == _SHAPE and (node.op is Op.INPUT or node.op in KINDS)
