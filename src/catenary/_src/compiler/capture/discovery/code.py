"""Static analysis of code: whether it is the user's, and which globals and attributes it names."""

import dataclasses
import functools
import operator
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from catenary._src.base.provenance import defining_module
from catenary._src.base.tracing_hooks.tracing import RunsLoops
from catenary._src.compiler.capture.observation import references

OUR_PACKAGES = ("catenary", "chainer", "chainermn", "mxnet")
#: Code that loads one of these may read attributes that it does not name.
REFLECTIVE_ATTRIBUTES = frozenset({"__dict__", "__getattribute__", "__getstate__"})

#: The libraries that catenary calls in a step. They are listed by name because `pip install
#: --target` may put them in any folder.
_OUR_LIBRARIES = ("numpy", "scipy", "cupy", "optree")
_INSTALLED = tuple(
    {os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib")}
)
_REFLECTORS: tuple[Any, ...] = (
    *(getattr, hasattr, vars, dataclasses.asdict, dataclasses.astuple),
    *(operator.attrgetter, operator.methodcaller),
)
_REFLECTOR_IDS = frozenset(map(id, _REFLECTORS))
_REFLECTIVE = REFLECTIVE_ATTRIBUTES | {each.__name__ for each in _REFLECTORS}
_OPERAND = r"(LOAD_(FAST|DEREF|GLOBAL|CONST) )(LOAD_ATTR )*"
#: The instructions after `getattr` in `getattr(a.b, "name", default)`, where the attribute's name
#: is a constant. A wrong match only costs a trace, since `observer` sees the actual name.
_NAMED_CALL = re.compile(rf"{_OPERAND}LOAD_CONST ({_OPERAND})?CALL ")
#: An attribute in a format string, as in "{0.name}".
_FORMATTED = re.compile(r"\.(\w+)(?=[\w.]*[!:}\[])")
#: Code that mentions one of these may make an instance of a class that it does not name.
_CONSTRUCTIVE = frozenset({"type", "__class__", "replace", "__init__"})


_LOOPS = frozenset({"scan", "while_loop", "odeint"})


class Mentions(NamedTuple):
    """The names that a function, and the functions defined inside it, refer to.

    Attributes:
        names: The names of all attributes and globals, including those spelled in strings.
        globals: The globals that the code loads or sets.
        imports: The modules that the code imports.
        is_reflective: Whether the code may read attributes by computed names.
        is_constructive: Whether the code may instantiate a class that it does not name.
    """

    names: frozenset[str]
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    is_reflective: bool
    is_constructive: bool


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    names = frozenset(names_in(code))
    if not references.KNOWS_THIS_PYTHON:  # any name may be a global or a module
        return Mentions(names, tuple(sorted(names)), tuple(sorted(names)), True, True)
    globals_: dict[str, None] = {}
    imports: dict[str, None] = {}
    is_reflective = False
    for part in with_nested(code):
        imports |= {each.module: None for each in references.imports(part)}
        instructions = references.instructions(part)
        for i, (name, argument, *_) in enumerate(instructions):
            if name.endswith("_GLOBAL"):
                globals_[argument] = None
            if name in ("LOAD_GLOBAL", "LOAD_ATTR") and argument in _REFLECTIVE:
                rest = "".join(f"{x.name} " for x in instructions[i + 1 : i + 16])
                is_reflective |= not (argument.endswith("attr") and _NAMED_CALL.match(rest))
    is_constructive = bool(names & _CONSTRUCTIVE - {code.co_name})
    return Mentions(names, tuple(globals_), tuple(imports), is_reflective, is_constructive)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, then the code objects of the functions and classes defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the names that `code` mentions, including those in string constants."""
    for part in with_nested(code):
        yield from part.co_names
        yield from names_in_strings(part)


def mentions_loop(values: Iterable[object]) -> bool:
    """Whether the code or the objects among a step's `values` seem to use one of our loops."""
    return any(
        not _LOOPS.isdisjoint(names_in(value))
        if type(value) is CodeType
        else issubclass(type(value), RunsLoops)
        for value in values
    )


def names_in_strings(code: CodeType) -> Iterator[str]:
    """Yield the names that the string constants of one code object spell, less its docstring."""
    for constant in code.co_consts[references.has_docstring(code) :]:
        texts = constant if isinstance(constant, tuple | frozenset) else (constant,)
        for text in (text for text in texts if isinstance(text, str)):
            yield from [text] if text.isidentifier() else _FORMATTED.findall(text)


def is_reflector(value: object) -> bool:
    """Whether `value` is a function such as `getattr`, which reads attributes by computed name."""
    return id(value) in _REFLECTOR_IDS or id(type(value)) in _REFLECTOR_IDS


def absolute(module: str, namespace: dict[str, Any]) -> str:
    """Resolve a possibly relative import of `module` from the module with globals `namespace`."""
    name = module.lstrip(".")
    if name == module:
        return name
    base = str(namespace.get("__package__")).rsplit(".", len(module) - len(name) - 1)[0]
    return f"{base}.{name}" if name else base


def step_package(step: object) -> str:
    return package_of(getattr(getattr(step, "func", step), "__module__", None))


def is_catenarys(value: object) -> bool:
    """Whether `value` is a class defined by catenary."""
    return isinstance(value, type) and package_of(value.__module__) == "catenary"


def package_of(name: object) -> str:
    return name.partition(".")[0] if isinstance(name, str) else ""


def is_users(namespace: dict[str, Any], step_package: str) -> bool:
    """Whether a module, given by its globals, is part of the user's program.

    An installed module counts if its package defines the step, or imports catenary.
    """
    package, path = package_of(namespace.get("__name__")), namespace.get("__file__") or ""
    if (package == "catenary" and path) or is_generated_by_namedtuple(namespace):
        return False
    if package in sys.stdlib_module_names and (not path or path.startswith(_INSTALLED)):
        return False
    if package == step_package and package != "numpy":
        return True
    if package in _OUR_LIBRARIES:
        return False
    if not {"site-packages", "dist-packages"} & set(path.split(os.sep)):
        return True
    return _imports_catenary(namespace) or _uses_catenary(package, len(sys.modules))


def is_generated_by_namedtuple(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a named tuple's constructor."""
    return "_tuple_new" in namespace


@functools.lru_cache(maxsize=256)
def _uses_catenary(package: str, modules_loaded: int) -> bool:
    """Whether any loaded module of `package` imports catenary.

    `modules_loaded` is only a cache key, which makes the answer expire when modules are imported.
    """
    modules = [x for name, x in list(sys.modules.items()) if package_of(name) == package]
    return any(_imports_catenary(vars(x)) for x in modules if type(x) is type(sys))


def _imports_catenary(namespace: dict[str, Any]) -> bool:
    return any(map(_is_from_catenary, list(namespace.values())))


def _is_from_catenary(value: object) -> bool:
    if type(value) is type(sys):
        return package_of(vars(value).get("__name__")) in OUR_PACKAGES
    return type(value) in (type, FunctionType) and package_of(value.__module__) == "catenary"


@functools.cache
def library_names(module: str) -> frozenset[str]:
    """Return the attributes that one of catenary's modules may read on objects passed to it."""
    own = [x for x in vars(sys.modules[module]).values() if defining_module(x) == module]
    return frozenset(name for function in _functions(own) for name in names_in(function.__code__))


def _functions(values: Iterable[Any]) -> Iterator[FunctionType]:
    for value in values:
        if isinstance(value, FunctionType):
            yield value
        if isinstance(value, type):
            yield from _functions(x for x in vars(value).values() if not isinstance(x, type))
        else:
            inner = (getattr(value, name, None) for name in ("fget", "fset", "__wrapped__"))
            yield from _functions(x for x in inner if isinstance(x, FunctionType))
