"""Stand-ins for builtins such as `getattr`, `globals` and `eval`, which use computed names.

The bytecode does not show what these builtins read, so each stand-in reports it to `Reads`.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from catenary._src.base.tracing_hooks import tracing
from catenary._src.base.user_frames import user_line
from catenary._src.compiler import errors
from catenary._src.compiler.capture.discovery.discovery import VALUES
from catenary._src.compiler.trace.stand_ins import Type, current_reads
from catenary._src.compiler.trace.tracer import Tracer


def _by_name(lookup: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `getattr` or `hasattr`, so that the attribute's name is reported during a trace."""

    def observed(owner: Any, name: str, /, *default: Any) -> Any:
        if (reads := current_reads()) is not None and isinstance(name, str):
            reads.read_attribute(name)
        return lookup(owner, name, *default)

    return observed


class _Globals(dict[str, Any]):
    """The result of `globals()` in a trace. Lookups are guarded; other uses keep the step eager."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(namespace)
        self._namespace = namespace


def _forwarded(method: str) -> Callable[..., Any]:
    def forward(self: _Globals, *args: Any, **kwargs: Any) -> Any:
        if (reads := current_reads()) is not None:
            if method in ("__contains__", "__getitem__", "get"):
                reads.read_global(self._namespace, args[0])
            else:
                reads.stay_eager("uses globals() for more than looking up a name")
        return getattr(self._namespace, method)(*args, **kwargs)

    return forward


for _method in """__contains__ __delitem__ __eq__ __getitem__ __ior__ __iter__ __len__ __or__
    __repr__ __setitem__ clear copy get items keys pop popitem setdefault update values""".split():
    setattr(_Globals, _method, _forwarded(_method))


def _globals() -> dict[str, Any]:
    namespace = sys._getframe(1).f_globals
    return namespace if current_reads() is None else _Globals(namespace)


def _eval(source: Any, /, globals: Any = None, locals: Any = None) -> Any:
    """Stand in for `eval`. An expression over a new dict is observed like the step's own code."""
    if (reads := current_reads()) is not None:
        is_new = type(globals) is dict and (
            "__builtins__" not in globals or reads.is_expression_namespace(globals)
        )
        if is_new and type(source) is str and (locals is None or type(locals) is dict):
            source = compile(source.lstrip(" \t"), "<string>", "eval")
            reads.admit_expression(source, globals)
        else:
            reads.stay_eager("uses eval, with other names than those of a dict that it has made")
    if globals is None:
        caller = sys._getframe(1)
        globals, locals = caller.f_globals, caller.f_locals if locals is None else locals
    return eval(source, globals._namespace if type(globals) is _Globals else globals, locals)


@dataclass(frozen=True)
class _HasId:
    number: int

    def __call__(self, value: object) -> bool:
        return id(value) == self.number


def guarded_id(value: Any, /) -> int:
    """Stand in for `id`, and pin the object's identity, which guards do not otherwise check."""
    is_given = type(value) is Tracer and value._original is not None
    number = id(value._original if is_given else value)
    recording: Any = tracing.current()
    if recording is not None and recording.is_active and not issubclass(type(value), VALUES):
        given = list(map(id, recording.registers[: recording.host.given]))
        if number in given:
            recording.assume(_HasId(number), given.index(number), user_line(), errors.escape)
    return number


#: The stand-ins that shadow these builtins in the user's globals during a trace.
BUILTINS: dict[str, Any] = {
    "eval": _eval,
    "getattr": _by_name(getattr),
    "globals": _globals,
    "hasattr": _by_name(hasattr),
    "id": guarded_id,
    "type": Type,
}
