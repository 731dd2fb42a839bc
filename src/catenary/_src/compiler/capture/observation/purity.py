"""Lists of pure library code, whose results and effects depend only on its arguments.

A step that uses any other library code stays eager. User code is not listed here, since `observer`
checks each line of user code that runs. Neither is catenary's code, which states its own `Role`.
"""

import builtins
import logging
import os
import sys
import types
from typing import Any

import numpy

from catenary._src.base.provenance import Role, role_of
from catenary._src.compiler.capture.discovery import code
from catenary._src.compiler.trace.stand_ins import StandIn
from catenary._src.reporting.reporter import get_current_reporter

#: Modules, classes and functions, by dotted name. The longest name that matches decides.
_PURE = """
    abc argparse.Namespace argparse._AttributeHolder array bisect builtins cmath collections
    configparser contextlib contextvars copy copyreg dataclasses datetime.timedelta enum fractions
    functools heapq itertools json keyword math numbers operator re reprlib statistics string struct
    textwrap types typing typing_extensions unicodedata weakref weakrefset
    inspect.Parameter inspect.Signature inspect.isclass inspect.isfunction inspect.ismethod
    inspect.signature
    genericpath._splitext pathlib.PurePath pathlib._abc.PurePathBase pathlib._local.PurePath
    posixpath.basename posixpath.dirname posixpath.join posixpath.splitext
    ntpath.basename ntpath.dirname ntpath.join ntpath.splitext
    thread._local threading.Event.is_set threading.RLock
    warnings.catch_warnings warnings.filterwarnings warnings.simplefilter

    logging.Logger logging.LoggerAdapter logging.debug logging.getLogger logging.info os.getenv

    numpy numpy.random.default_rng numpy.random._generator numpy.random._pcg64
    numpy.random.bit_generator.SeedSequence
    scipy._lib scipy.constants scipy.fft scipy.integrate scipy.interpolate scipy.linalg
    scipy.ndimage scipy.signal scipy.sparse scipy.spatial scipy.special scipy.stats
    cuda cupy cupy_backends cupyx optree six

    chainer chainermn chainerx mxnet
"""
_IMPURE = """
    builtins.__import__ builtins.breakpoint builtins.compile builtins.eval builtins.exec
    builtins.globals builtins.input builtins.open builtins.print
    configparser.RawConfigParser.read contextlib._RedirectStream contextlib.chdir
    contextvars.Context contextvars.copy_context statistics.NormalDist weakref.finalize

    numpy.ctypeslib numpy.datetime64 numpy.fromfile numpy.memmap numpy.random numpy.testing
    numpy.lib._datasource numpy.lib._format_impl numpy.lib._npyio_impl numpy.lib._utils_impl
    numpy._core.memmap numpy._core.records.fromfile
    numpy._core._ufunc_config.getbufsize numpy._core._ufunc_config.geterr
    numpy._core._ufunc_config.geterrcall numpy._core._ufunc_config.setbufsize
    numpy._core._ufunc_config.seterr numpy._core._ufunc_config.seterrcall
    numpy._core.arrayprint.get_printoptions numpy._core.arrayprint.set_printoptions
    scipy.sparse._matrix_io
    cupy._io cupy.random cupyx.profiler
"""
_IS_PURE = dict.fromkeys(_PURE.split(), True) | dict.fromkeys(_IMPURE.split(), False)

#: The packages that catenary itself calls during a trace, for work that no result depends on.
INTERNAL_PACKAGES = frozenset({"llvmlite", "mpi4py", "threadpoolctl"})
#: Attributes of otherwise pure objects that give access to files or to arbitrary state.
IMPURE_ATTRIBUTES = frozenset({"__builtins__", "__globals__", "__subclasses__", "tofile"})
#: The methods of a logger that do nothing while their level is off.
QUIET_LOGGING = frozenset("critical debug error exception info log warning".split())

_DRAWING = ("cupy.random.", "numpy.random.", "random.", "secrets.")
_CODE = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType),
    *(types.ClassMethodDescriptorType, numpy.ufunc, type(numpy.sum)),
)


def _public(name: str) -> str:
    """Replace a private module prefix: `_operator` by `operator`, `_py_warnings` by `warnings`."""
    return name.removeprefix("_py_").lstrip("_")


def is_machinery(module: object) -> bool:
    """Whether `module` names a part of catenary whose library calls are exempt from the lists."""
    return role_of(str(module)) in (Role.MACHINERY, Role.CALLBACK, Role.COMPILER)


def is_pure_name(name: str) -> bool:
    """Whether a dotted name is listed as pure."""
    if (role := role_of(name)) is not None:
        return role is not Role.IMPURE
    name = _public(name)
    while name and name not in _IS_PURE:
        name = name.rpartition(".")[0]
    return _IS_PURE.get(name, False)


def is_known_package(package: str) -> bool:
    """Whether the lists distinguish the pure parts of `package` from the impure ones."""
    return package in sys.stdlib_module_names or package == "scipy" or is_pure_name(package)


def may_be_callback(name: str, caller: str) -> bool:
    """Whether `caller` may be calling the standard-library function `name` as a user's callback."""
    outer = code.package_of(caller)
    takes_functions = outer in ("contextlib", "functools") or outer not in sys.stdlib_module_names
    inner = code.package_of(_public(name))
    return takes_functions and inner not in ("annotationlib", "inspect", "threading", "warnings")


def is_code(value: object) -> bool:
    """Whether `value` is a module, a class or a function, as opposed to data."""
    kind = type(value)
    return issubclass(kind, _CODE) or kind.__name__.endswith("cython_function_or_method")


def is_module_or_class(value: Any) -> bool:
    """Whether `value` is a module, a class, or a stand-in for either."""
    real = value._real if issubclass(type(value), StandIn) else value
    return issubclass(type(real), types.ModuleType | type)


def draws(value: Any) -> bool:
    """Whether impure code, given as an object or a dotted name, draws random numbers."""
    name = _public(value if isinstance(value, str) else name_of(value))
    if name.startswith("scipy."):
        return name.endswith((".rvs", "random_state"))
    return f"{name}.".startswith(_DRAWING)


def name_of(value: Any) -> str:
    """Return the dotted name of a module, class or function. A wrapper gives its own name."""
    if isinstance(value, types.ModuleType):
        return str(getattr(value, "__name__", ""))
    if isinstance(value, types.FunctionType):
        if code.is_generated_by_namedtuple(value.__globals__):
            return "collections.namedtuple"
        return f"{value.__globals__.get('__name__')}.{value.__code__.co_qualname}"
    if isinstance(value, type(numpy.sum)):
        return name_of(value.__wrapped__)  # type: ignore[attr-defined]
    if not isinstance(value, type):
        owner = getattr(value, "__objclass__", None) or getattr(value, "__self__", None)
        if owner is not None and not isinstance(owner, types.ModuleType):
            return f"{name_of(owner if isinstance(owner, type) else type(owner))}.{value.__name__}"
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', value.__name__)}"


def is_pure(value: Any) -> bool:
    """Whether a library's module, class or function may be used in a native step."""
    if isinstance(value, numpy.ufunc):  # a ufunc from `frompyfunc` hides the function that it calls
        return not value.__name__.endswith("(vectorized)")
    if isinstance(value, type) and issubclass(value, BaseException):
        return True
    # An extension type may also claim to be in `builtins`.
    if isinstance(value, type) and value.__module__ == "builtins":
        return any(value is x for module in (builtins, types) for x in vars(module).values())
    if value is numpy.random.default_rng:  # with no seed it calls `random`, which the observer sees
        return True
    if not isinstance(value, type | types.ModuleType):
        owner = getattr(value, "__self__", None)
        if owner is not None and not isinstance(owner, type | types.ModuleType):
            return False  # a method, whose object has state
    name = name_of(value)
    # Catenary's functions are checked when called. `get_current_reporter` is refused here instead,
    # because `report`, which is allowed, calls it too.
    if name.startswith("catenary."):
        return value is not get_current_reporter
    return is_pure_name(name)


def is_watched_by_calls(value: object) -> bool:
    """Whether `value` is `os.environ` or a logger, for which `observer` guards each lookup."""
    return issubclass(type(value), type(os.environ) | logging.Logger | logging.LoggerAdapter)
