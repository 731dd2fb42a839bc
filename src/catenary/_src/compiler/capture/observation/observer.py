"""Watching a trace, to check that guards cover all its reads and that all its calls are pure.

A trace function (`sys.settrace`) sees each call of a Python function, and each line of user code
before the line runs. It cannot see inside extension code, so `reads` checks the values that a line
loads. That also covers `tensor[0]` and `map(os.urandom, sizes)`. At the first operation that native
code could not repeat, the trace is abandoned, and the call continues eagerly with real values.

Code is *walked* if it is the user's and discovery has put it in the layout.
"""

import collections
import gc
import logging
import sys
import types
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base.provenance import Role, role_of
from catenary._src.compiler import errors
from catenary._src.compiler.capture.discovery import cached, code
from catenary._src.compiler.capture.guards import numpy_settings
from catenary._src.compiler.capture.guards.value_guards import entry_of
from catenary._src.compiler.capture.observation import builtin_stand_ins, purity, references
from catenary._src.compiler.capture.observation.instruction_events import InstructionEvents
from catenary._src.compiler.capture.observation.reads import Reads
from catenary._src.compiler.capture.observation.real_numbers import RealNumbers, rerun_if_refused
from catenary._src.compiler.capture.observation.references import NameScope, Reference
from catenary._src.compiler.trace import formulas, scipy_calls, stand_ins
from catenary._src.compiler.trace.tracer import Tracer

_TraceFunction = Callable[[FrameType, str, Any], Any]
_Handler = Callable[[FrameType], _TraceFunction | None]
#: The modules whose functions only forward the user's calls.
_RELAYS = (cached, builtin_stand_ins, scipy_calls)


class Observer:
    """Watches one trace, and reports the step's calls and loads to `reads`."""

    def __init__(self, reads: Reads, numbers: RealNumbers) -> None:
        self._reads, self._recording, self._numbers = reads, reads.recording, numbers
        #: Maps the `id` of each code object that has run to the object and its call handler.
        self._callees: dict[int, tuple[CodeType, _Handler | None]] = {}
        self._unhandled: set[int] = set()  # the keys of `_callees` that need no handler
        #: The keys of the other libraries' code, each with whether user code led to it.
        self._library_code: set[tuple[int, bool]] = set()
        self._checked_lines: set[tuple[int, int]] = set()
        self._checked_offsets: set[tuple[int, int]] = set()
        #: Maps each name that an import binds to the module, and the attributes loaded from it.
        self._imports: dict[str, list[tuple[str, tuple[str, ...]]]] = collections.defaultdict(list)
        self._skipped: FrameType | None = None  # a call within which nothing is watched
        self._is_watching = False
        self._instructions: InstructionEvents

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run and observe the call. A debugger's or coverage's trace function is suspended."""
        if not references.KNOWS_THIS_PYTHON:
            self._reads.stay_eager("is run by a Python that this release of catenary does not know")
        self._reads.read_numpy_settings()
        self._reads.read_arguments()
        if self._recording.is_abandoned:
            return function(*args, **kwargs)
        stand_ins.forget_attributes()
        formulas.forget_patterns()
        was_collecting = gc.isenabled()
        gc.disable()  # finalisers of unrelated objects would look like the step's calls
        self._recording.reads, self._reads.before_abandoning = self._reads, self._stop
        self._instructions = InstructionEvents(self._check_instruction)
        try:  # at a debugger's prompt, tracing is off without `call_tracing`
            return sys.call_tracing(self._call, (function, args, kwargs))
        finally:
            self._recording.reads, self._reads.before_abandoning = None, None
            self._instructions.close()
            # This object and the handlers refer to the recording, and would keep its arrays alive.
            del self._instructions
            self._callees.clear()
            self._skipped = None
            if was_collecting:
                gc.enable()

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        previous, self._is_watching = sys.gettrace(), True
        try:
            sys.settrace(self._on_call)
            result = function(*args, **kwargs)
            if self._is_watching and sys.gettrace() != self._on_call:
                # Python drops a trace function that raises, as it may for a RecursionError.
                self._reads.miss("code that could not be watched")
            self._skipped = sys._getframe()  # the remaining calls are not the step's
            self._reads.finish(lambda called: id(called) in self._callees)
            return result
        finally:  # restore in this frame, so that `previous` sees no unmatched return
            # Leave in place a debugger that the step has started.
            if sys.gettrace() in (None, self._on_call, self._numbers.on_call):
                sys.settrace(previous)

    def _stop(self) -> None:
        self._is_watching = False
        sys.settrace(None)

    # Calls

    def _on_call(self, frame: FrameType, _: str, __: object) -> _TraceFunction | None:
        key = id(frame.f_code)
        if key in self._unhandled or self._skipped is not None:
            return None
        if key not in self._callees:
            self._callees[key] = frame.f_code, self._handler_for(frame)
        handler = self._callees[key][1]
        if handler is None:
            self._unhandled.add(key)
        return None if handler is None or self._recording.is_abandoned else handler(frame)

    def _handler_for(self, frame: FrameType) -> _Handler | None:
        """Choose the handler for all calls of a function on its first call; None for no handler."""
        reads, name = self._reads, _name(frame)
        package = code.package_of(name)
        if reads.is_walked(frame.f_code):
            reads.read_code(frame.f_code)
            for target, module, attributes in references.imports(frame.f_code):
                self._imports[target].append((code.absolute(module, frame.f_globals), attributes))
            return self._on_walked_call
        if code.is_generated_by_namedtuple(frame.f_globals):
            return None
        if code.is_users(frame.f_globals, reads.package):
            return self._on_unwalked_call
        if package == "catenary" and purity.is_pure_name(name):
            if role_of(name) is not Role.COMPILER:
                reads.library.note_call(frame)
                reads.read_on_our_objects(frame.f_code.co_names)
            return None
        if frame.f_globals is numpy.get_printoptions.__globals__:  # an array becomes text
            reads.read_print_options(numpy_settings.array_format)
        if name.startswith(("importlib._bootstrap", "_frozen_importlib")):
            return self._skip
        if name in ("abc.ABCMeta.__instancecheck__", "abc.ABCMeta.__subclasscheck__"):
            return self._on_class_test
        if package in purity.INTERNAL_PACKAGES:
            return lambda frame: self._on_library_call(frame) or self._skip(frame)
        if package == "logging":
            return self._on_logging
        if package == "scipy" and "random" in frame.f_code.co_names:
            return lambda _: reads.use_impure("numpy.random")
        if package == "catenary" or purity.draws(name) or not purity.is_known_package(package):
            return lambda _: reads.use_impure(name)
        return self._on_library_call

    def _on_walked_call(self, frame: FrameType) -> _TraceFunction:
        if references.conditional(frame.f_code):
            self._instructions.watch(frame)
        return self._on_line

    def _on_class_test(self, frame: FrameType) -> None:
        """Record an `isinstance` or `issubclass` test against an abstract base class."""
        given = frame.f_locals
        cls = given["subclass"] if "subclass" in given else given["instance"].__class__
        if isinstance(cls, type):
            self._reads.library.note_subclass_test(cls, given["cls"])

    def _on_library_call(self, frame: FrameType) -> _TraceFunction | None:
        """Check the purity of a call into NumPy, SciPy or the standard library."""
        # `callers` are the library frames above; `origin` is the user's or catenary's frame that
        # called them.
        callers, origin = [], frame.f_back
        while origin is not None and not self._reads.is_walked(origin.f_code):
            if not any(origin.f_globals is vars(relay) for relay in _RELAYS):
                if id(origin.f_code) in self._unhandled:
                    break
                callers.append(origin)
            origin = origin.f_back
        if origin is None or purity.is_machinery(origin.f_globals.get("__name__")):
            return None
        name, is_users = _name(frame), self._reads.is_walked(origin.f_code)
        if (id(frame.f_code), is_users) not in self._library_code:
            self._library_code.add((id(frame.f_code), is_users))
            self._reads.library.note_call(frame)
            if is_users:
                self._reads.read_code(frame.f_code)
        if code.package_of(name) in sys.stdlib_module_names and (callers or not is_users):
            must_be_pure = purity.may_be_callback(name, _name(callers[0] if callers else origin))
        else:
            must_be_pure = is_users and not callers
        if name == "os._Environ.__getitem__":
            environment, key = frame.f_locals["self"], frame.f_locals["key"]
            if isinstance(key, str | bytes):
                self._reads.guard(f"os.environ[{key!r}]", type(environment).get, environment, key)
            return self._skip(frame)
        if name.startswith("json.encoder.") and self._recording.has_numbers:
            self._reads.stay_eager(errors.NEEDS_REAL_NUMBER)  # `default` would get the stand-in
        elif name.startswith("os._Environ."):
            self._reads.stay_eager("uses os.environ for more than looking up a name")
        elif must_be_pure and not purity.is_pure_name(name):
            self._reads.use_impure(name)
        elif is_users and code.package_of(name) in ("numpy", "scipy"):
            # These libraries read attributes of their arguments.
            self._reads.require_guards(code.names_in(frame.f_code))
        return None

    def _on_logging(self, frame: FrameType) -> _TraceFunction | None:
        """Guard a logger's level. A message below the level has no effect, and so is allowed."""
        method = frame.f_code.co_name
        if method == "getLogger":
            logger = logging.getLogger(frame.f_locals["name"])
        elif method in ("isEnabledFor", "getEffectiveLevel"):
            logger = frame.f_locals["self"]
        else:
            if method not in purity.QUIET_LOGGING:
                self._reads.use_impure("logging")
            return None
        if not isinstance(logger, logging.Logger):  # an adapter; it calls its logger next
            return None
        self._reads.read_logger(logger)
        return self._skip(frame)

    def _on_unwalked_call(self, frame: FrameType) -> None:
        """Abandon the trace at a call of user code that discovery did not find."""
        called = frame.f_code
        functions = [x for x in gc.get_referrers(called) if type(x) is types.FunctionType]
        self._reads.miss(called.co_qualname, called.co_name, *functions)

    def _skip(self, frame: FrameType) -> _TraceFunction:
        """Watch nothing until this call returns."""
        self._skipped, frame.f_trace_lines = frame, False
        return self._on_skipped_event

    def _on_skipped_event(self, frame: FrameType, event: str, _: object) -> _TraceFunction:
        if event == "return" and frame is self._skipped:
            self._skipped = None
        return self._on_skipped_event

    # The user's lines

    def _on_line(self, frame: FrameType, event: str, detail: Any) -> _TraceFunction | None:
        if event == "opcode":
            self._check_instruction(frame)
            return frame.f_trace
        if event == "exception":
            rerun_if_refused(self._recording, detail[1].with_traceback(detail[2]), is_caught=True)
        key = id(frame.f_code), frame.f_lineno
        if event == "line" and key not in self._checked_lines and not self._recording.is_abandoned:
            self._checked_lines.add(key)
            line = references.source_lines(frame.f_code).get(frame.f_lineno)
            if line is not None:
                self._check_line(frame, line)
        return frame.f_trace  # `RealNumbers` may have taken over

    def _check_line(self, frame: FrameType, line: references.SourceLine) -> None:
        for reference in line.references:
            if not (reference.is_conditional and self._instructions.is_watching(frame)):
                self._check_reference(frame, line, reference)
        if line.matches_by_position:
            self._reads.reflect()
        if line.may_read_whole_objects:
            self._reads.read_whole_namespaces()

    def _check_instruction(self, frame: FrameType) -> None:
        """Check a conditional reference, as in `if verbose: print(x)`, just before it is loaded."""
        key = id(frame.f_code), frame.f_lasti
        is_watched = frame.f_trace == self._on_line and not self._recording.is_abandoned
        if is_watched and key not in self._checked_offsets:
            self._checked_offsets.add(key)
            for line, reference in references.conditional(frame.f_code).get(frame.f_lasti, ()):
                self._check_reference(frame, line, reference)

    def _check_reference(
        self, frame: FrameType, line: references.SourceLine, reference: Reference
    ) -> None:
        starts = self._starts(frame, reference)
        for name, value, path in starts:
            self._reads.follow(name, value, [*path, *reference.attributes], reference)
        if not starts and reference.scope is not NameScope.CONSTANT:
            first = 1 if self._is_other_attribute(frame, line, reference) else 0
            self._reads.read_attributes(reference.attributes[first:], reference)

    def _is_other_attribute(
        self, frame: FrameType, line: references.SourceLine, reference: Reference
    ) -> bool:
        """Whether a reference's first attribute only shares its name with an unreadable one.

        For example, `xp.log` has nothing to do with an open file in `self.log`.
        """
        if reference.scope is not NameScope.LOCAL or reference.name in line.assigned:
            return False
        if not reference.attributes or not self._reads.may_be_unreadable(reference.attributes[0]):
            return False
        self._checked_lines.discard((id(frame.f_code), frame.f_lineno))  # the variable may change
        self._checked_offsets.discard((id(frame.f_code), reference.offset))
        value = frame.f_locals.get(reference.name)
        if issubclass(type(value), Variable):
            return hasattr(Variable, reference.attributes[0])
        return type(value) in (Tracer, stand_ins.StandIn)

    def _starts(self, frame: FrameType, reference: Reference) -> list[tuple[str, Any, Any]]:
        """List the modules and classes that a reference may start from, and check other starts.

        Each item is a name, the module or class, and the attributes that lead from that object to
        the reference's name.
        """
        name, keys, starts = reference.name, reference.keys.get(0, ()), []
        if reference.scope in (NameScope.CONSTANT, NameScope.RESULT):
            return []
        is_imported = any(name == each.target for each in references.imports(frame.f_code))
        if is_imported or reference.scope is NameScope.CELL:
            for module, path in self._imports.get(name, ()):
                if module in sys.modules:
                    self._reads.guard(f"sys.modules[{module!r}]", entry_of, sys.modules, module)
                    starts.append((module, sys.modules[module], path))
                else:
                    self._reads.miss(module)
        if reference.scope is NameScope.CELL:
            starts += [(name, value, ()) for value in self._reads.read_cell(name, keys)]
        elif reference.scope is NameScope.GLOBAL:
            names = frame.f_globals
            is_expression = self._reads.is_expression_namespace(names)
            # An `eval` may have locals too.
            if is_expression and frame.f_code.co_name == "<module>":
                names = {**names, **frame.f_locals}
            if name not in names and name in frame.f_builtins:
                starts.append(("builtins", sys.modules["builtins"], (name,)))
            elif purity.is_module_or_class(names.get(name)):
                starts.append((name, names[name], ()))
            elif not is_expression:
                self._reads.read_global(frame.f_globals, name, keys)
        return starts


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
