"""The registries of lowering rules, and the helpers that the rules share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy
from numpy.lib.array_utils import normalize_axis_tuple

from catenary._src.base.arrays import Shape
from catenary._src.compiler import errors
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.call import map_leaves
from catenary._src.compiler.ir.graph import DType, Node
from catenary._src.compiler.trace.host import HostScalar
from catenary._src.compiler.trace.tracer import Tracer

Rule = TypeVar("Rule", bound=Callable[..., Any])

#: The annotation of a rule's static parameter, such as a shape, an axis or an option. Only
#: parameters annotated `Any` receive tracers and host scalars. All others are pinned, and receive
#: plain values.
Fixed: TypeAlias = Annotated[Any, "pinned"]

#: The lowering rules, by function. A rule takes NumPy's concrete result and then the function's own
#: arguments, and returns the result's node. If the rule returns None or does not accept the
#: arguments, native code calls back to the function. Functions that return views need no rule.
RULES: dict[Any, tuple[Callable[..., Node | None], inspect.Signature]] = {}

#: The rules for functions that write to their first argument. Such a rule takes the function's
#: arguments, and both performs and records the write.
WRITERS: dict[Any, Callable[..., None]] = {}


def lowers(*functions: Any) -> Callable[[Rule], Rule]:
    """Register the decorated function in `RULES`, as the rule for `functions`."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, (rule, inspect.signature(rule))))
        return rule

    return register


def writes(*functions: Any) -> Callable[[Rule], Rule]:
    """Register the decorated function in `WRITERS`, as the rule for `functions`."""

    def register(rule: Rule) -> Rule:
        WRITERS.update(dict.fromkeys(functions, rule))
        return rule

    return register


def bind(function: Any, result: Any, args: Any, kwargs: Any) -> Callable[[], Node | None] | None:
    """Bind the rule for `function` to its arguments, or return None if no rule accepts them."""
    if function not in RULES:
        return None
    rule, signature = RULES[function]
    try:
        bound = signature.bind(result, *args, **kwargs)
    except TypeError:
        return None
    for name, value in bound.arguments.items():
        if signature.parameters[name].annotation is not Any:
            bound.arguments[name] = map_leaves(pinned, value)
    return lambda: rule(*bound.args, **bound.kwargs)


def pinned(x: Any, error: Callable[..., errors.CompileError] = errors.escape) -> Any:
    """Return the plain value of `x`, and make the trace valid only for that value."""
    if type(x) is Tracer:
        return x._pinned(error)
    return x._pinned() if type(x) is HostScalar else x


def concrete(x: Any) -> Any:
    """Return the plain value of `x` without pinning it, so the graph must not depend on it."""
    return x._value if type(x) in (Tracer, HostScalar) else x


def as_node(x: Any, dtype: DType | None = None) -> Node:
    """Convert a tracer, a host scalar or any other array-like to a node."""
    if type(x) is Tracer:
        return x._node() if dtype is None else build.cast(x._node(), dtype)
    if type(x) is HostScalar:
        return x._recording.number_node(x._register, numpy.asarray(x._value, dtype).dtype)
    if isinstance(x, list | tuple) and holds_traced(x):
        items = [as_node(item, dtype) for item in x]
        common = numpy.result_type(*(item.dtype for item in items))
        stacked = [build.reshape(build.cast(item, common), (1, *item.shape)) for item in items]
        return build.concatenate(stacked, 0)
    return build.constant(x, dtype)


def holds_traced(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(map(holds_traced, x))
    return type(x) in (Tracer, HostScalar)


def broadcast_as_assigned(node: Node, shape: Shape) -> Node:
    """Broadcast `node` to `shape` as an assignment does, dropping extra leading axes of 1."""
    extra = max(len(node.shape) - len(shape), 0)
    return build.broadcast(build.reshape(node, node.shape[extra:]), shape)


def axes_of(axis: Any, x: Node) -> tuple[int, ...]:
    """NumPy's `axis` argument as a tuple of non-negative ints."""
    if axis is None or not x.shape:
        return tuple(range(len(x.shape)))
    return normalize_axis_tuple(axis, len(x.shape))


def named(names: str) -> frozenset[Any]:
    """The functions of NumPy that have these names."""
    return frozenset(getattr(numpy, name) for name in names.split())
