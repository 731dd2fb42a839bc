"""Guards against changes to the library code that a trace ran: monkey patches and `ABC.register`.

User code is guarded by the layout. Library code is too large to compare before each call, so these
guards cover the functions that ran, and the names that those functions use. Of catenary's own code
they cover only the public names: users have no reason to patch the rest, and comparing
them would add a tenth to the time of a small step.
"""

import abc
import builtins
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy

from catenary._src.base import object_graph
from catenary._src.compiler.capture.discovery import code
from catenary._src.compiler.capture.observation import references

_IS_IMMUTABLE_TYPE = 1 << 8  # a bit of `type.__flags__`
_CODE = operator.attrgetter("__code__")
_DEFAULTS = operator.attrgetter("__defaults__", "__kwdefaults__")

#: The namespace of a module or a class, and some of its names.
Entries = tuple[dict[str, Any], list[str]]


class LibraryUse:
    """Collects the library modules, classes and names that one trace uses."""

    def __init__(self) -> None:
        #: Maps the `id` of a module's namespace to the namespace and the names looked up in it.
        self._modules: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._classes: dict[type, None] = {}
        self._names: set[str] = set()
        self._variables: set[str] = set()  # the globals that the code assigns, such as counters
        self._subclass_tests: dict[tuple[type, type], None] = {}

    def note_call(self, frame: types.FrameType) -> None:
        """Record a library function or its class, and the modules and classes that it names."""
        names, own = frame.f_code.co_names, frame.f_code.co_qualname.partition(".")[0]
        self._names.update(names)
        self._variables.update(references.assigned_globals(frame.f_code))
        if isinstance(owner := frame.f_globals.get(own), type):
            self._classes[owner] = None
        elif own in frame.f_globals:
            self._used_in(frame.f_globals).add(own)
        pending = [frame.f_globals, vars(numpy)]  # NumPy is often in a local variable, `xp`
        for namespace in pending:
            used = namespace.keys() & names
            self._used_in(namespace).update(used)
            for value in map(namespace.get, used):
                self.note_class(value)
                if type(value) is types.ModuleType and all(x is not vars(value) for x in pending):
                    pending.append(vars(value))

    def _used_in(self, namespace: dict[str, Any]) -> set[str]:
        return self._modules.setdefault(id(namespace), (namespace, set()))[1]

    def note_builtin(self, name: str) -> None:
        self._used_in(vars(builtins)).add(name)

    def note_class(self, cls: Any) -> None:
        """Record a class and its bases. A standard-library class waits until a method runs."""
        if issubclass(type(cls), type) and cls not in self._classes:
            for base in cls.__mro__:
                if code.package_of(base.__module__) not in sys.stdlib_module_names:
                    self._classes[base] = None

    def note_subclass_test(self, cls: type, abstract: type) -> None:
        """Note that the trace asked whether `cls` is a subclass of an abstract base class."""
        self._subclass_tests[cls, abstract] = None

    def guard(
        self, has_run: Callable[[types.CodeType], bool], is_walked: Callable[[type], bool]
    ) -> "LibraryGuard":
        """Build the guard for everything recorded.

        Args:
            has_run: Tells whether the trace ran a code object. Other Python functions get no guard.
            is_walked: Tells whether a class is in the layout, and so has guards already.
        """
        classes, candidates = [], list[Entries]()
        for cls in self._classes:
            if _is_guarded(cls.__module__) and not (
                cls.__flags__ & _IS_IMMUTABLE_TYPE or is_walked(cls)
            ):
                members = object_graph.contents(vars(cls))[0]  # the dict behind the read-only view
                used = [x for x in members if self._may_be_used(x, members[x])]
                classes.append(members)
                candidates.append((members, [x for x in used if _is_guarded(cls.__module__, x)]))
        functions: dict[types.FunctionType, None] = {}
        for namespace, names in self._modules.values():
            used = [*(names & namespace.keys()) - self._variables]
            if _is_guarded(str(namespace.get("__name__"))):
                candidates.append((namespace, used))
            else:  # a public function, whose defaults count, is defined in a private module
                found = (x for name in used for x in _functions_in(namespace[name]))
                functions |= {x: None for x in found if _is_guarded(x.__module__)}

        def is_used(value: Any) -> bool:
            inside = _functions_in(value)
            functions.update(ran := {x: None for x in inside if has_run(x.__code__)})
            return bool(ran) or not inside

        entries = [(x, [name for name in names if is_used(x[name])]) for x, names in candidates]
        # A container with a constant's name must keep its items. Any other may be a cache.
        constants = [x[name] for x, names in entries for name in names if name.isupper()]
        dicts = [x for x in constants if type(x) is dict]
        entries += ((x, list(x)) for x in dicts)
        others = [x for x in constants if type(x) in (list, set)]
        return LibraryGuard(
            entries, classes + dicts, others, list(functions), list(self._subclass_tests)
        )

    def _may_be_used(self, name: str, member: Any) -> bool:
        """Whether a class's member is code, or is data that the library code names."""
        if name.startswith("__") or _functions_in(member):
            return callable(member) or bool(_functions_in(member))
        return name in self._names and type(member) is not types.MemberDescriptorType


def _is_guarded(module: str, name: str = "") -> bool:
    """Whether `name` in `module` is another library's, or is a public name of catenary's."""
    is_public = "._" not in module and (name.endswith("__") or not name.startswith("_"))
    return is_public or code.package_of(module) != "catenary"


def _functions_in(value: Any) -> list[types.FunctionType]:
    """List the Python functions that make up a function, a method or a property."""
    kind = type(value)
    parts = (value.fget, value.fset) if kind is property else (value,)
    parts = (value.__func__,) if kind in (classmethod, staticmethod) else parts
    found = [part for part in parts if type(part) is types.FunctionType]
    return found + [x for part in found for x in _functions_in(getattr(part, "__wrapped__", None))]


class LibraryGuard:
    """A guard that holds while the library code that a trace used is unchanged.

    Args:
        entries: The namespaces and names whose values must not change.
        complete: The dicts that must gain no entry. In a class, one could hide an inherited member.
        containers: The lists and sets whose items must not change.
        functions: The functions whose code and default arguments must not change.
        subclass_tests: Pairs of a class and an abstract base class, whose `issubclass` must not
            change.
    """

    def __init__(
        self,
        entries: list[Entries],
        complete: list[dict[str, Any]],
        containers: list[Any],
        functions: list[types.FunctionType],
        subclass_tests: list[tuple[type, type]],
    ) -> None:
        self.functions, self._subclass_tests = functions, subclass_tests
        self._containers, self._items = containers, [x.copy() for x in containers]
        self._codes = list(map(_CODE, functions))
        # A function that ran with no defaults was given every argument, so new ones do not matter.
        self._with_defaults = [x for x in functions if x.__defaults__ or x.__kwdefaults__]
        self._defaults = [(a, b and dict(b)) for a, b in map(_DEFAULTS, self._with_defaults)]
        entries = [(namespace, names) for namespace, names in entries if names]
        self._namespaces = [*(namespace for namespace, _ in entries), *complete]
        self._readers: list[Any] = [operator.itemgetter(*names) for _, names in entries]
        self._readers += [len] * len(complete)
        self._values = list(map(operator.call, self._readers, self._namespaces))
        self._token, self._answers = abc.get_cache_token(), self._test_subclasses()

    def _test_subclasses(self) -> list[bool]:
        return [issubclass(*pair) for pair in self._subclass_tests]

    def holds(self) -> bool:
        if (token := abc.get_cache_token()) != self._token:  # some class has been registered
            if self._test_subclasses() != self._answers:
                return False
            self._token = token
        try:
            return (
                list(map(operator.call, self._readers, self._namespaces)) == self._values
                and list(map(_CODE, self.functions)) == self._codes
                and list(map(_DEFAULTS, self._with_defaults)) == self._defaults
                and self._containers == self._items
            )
        except (KeyError, ValueError):  # an entry is gone, or has become an array
            return False
