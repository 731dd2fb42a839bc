"""Legacy Chainer names that old programs use and new code does not need.

The names are added to catenary's modules and classes only when `chainer` is first imported.
"""

import collections.abc
import functools
import os
import tempfile
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn, TextIO

import numpy

import catenary
from catenary._src.autograd.variable import Variable
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.arrays import Array
from catenary._src.base.config import LocalConfig, using_config
from catenary._src.data.convert import stacked
from catenary._src.exports import unsupported_names
from catenary._src.nn.containers import layer_list
from catenary._src.nn.initializers.fixed import as_initializer
from catenary._src.nn.initializers.random import LeCunNormal
from catenary.compat._modules import proxy
from catenary.training import Extension


def add_to(chainer: Any, chainerx: ModuleType) -> None:
    """Add the legacy names to their modules and classes, without replacing any existing name."""
    intel64 = proxy(
        "chainer.backends.intel64",
        is_ideep_available=lambda: False,
        should_use_ideep=lambda level: False,
        mdarray=no_instances("intel64.mdarray"),
    )
    additions: dict[Any, dict[str, Any]] = {
        chainer: {
            "DebugMode": functools.partial(using_config, "debug"),
            "disable_experimental_feature_warning": False,
            "get_array_types": lambda: (numpy.ndarray, chainer.cuda.ndarray),
            "get_cpu_array_types": lambda: (numpy.ndarray,),
            "static_code": _no_decoration,
            "static_graph": _no_decoration,
        },
        chainer.backend: {"chainerx": chainerx, "copyto": _copyto, "intel64": intel64},
        chainer.backends: {"intel64": intel64},
        chainer.cuda: (cuda := _cuda_names(chainer)),
        chainer.backends.cuda: cuda,
        chainer.dataset: {"cache_or_load_file": _cache_or_load_file},
        chainer.dataset.convert: dict.fromkeys(
            ["_concat_arrays", "_concat_arrays_with_padding"],
            lambda arrays, padding: stacked(arrays, padding, "the arrays"),
        ),
        chainer.initializers: {"_get_initializer": lambda x: as_initializer(x, LeCunNormal())},
        chainer.training.extensions: {"unchain_variables": unchain_variables},
        chainer.utils: {
            "collections_abc": collections.abc,
            "experimental": functools.partial(_experimental, chainer),
            "force_type": lambda dtype, value: numpy.asarray(value, dtype)[()],
            "sum_to": lambda x, shape: catenary.functions.sum_to(x, shape).array,
        },
        chainer.utils.type_check: {"expect_broadcast_shapes": _expect_broadcast_shapes},
        chainer.variable: {"VariableNode": VariableNode},
        catenary.Link: {"_device_id": property(lambda link: _gpu_number(link.device))},
        catenary.Sequential: {"_layers": property(layer_list)},
        LocalConfig: {"show": _show_config},
        Variable: {"debug_print": _debug_print},
    }
    for owner, names in additions.items():
        for name, value in names.items():
            if not hasattr(owner, name):
                setattr(owner, name, value)


def no_instances(path: str) -> type:
    """Create a class that cannot be instantiated, so that old `isinstance` checks are false."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(unsupported_names.message(path))

    return type(path.rpartition(".")[2], (), {"__new__": refuse})


def _cuda_names(chainer: Any) -> dict[str, Any]:
    def on_gpu(name: str) -> Any:
        return lambda *arrays: getattr(chainer.backends.cuda.cupy, name)(*arrays)

    hints = {"workspace": 0}  # for cuDNN, which is never called
    gpuarray = proxy("chainer.cuda.gpuarray", minimum=on_gpu("minimum"), maximum=on_gpu("maximum"))
    return {
        "check_cuda_available": lambda: chainer.get_device(0) and None,
        "fuse": _no_decoration,
        "get_max_workspace_size": lambda: hints["workspace"],
        "gpuarray": gpuarray,
        "init": lambda device=None: chainer.get_device(device or 0).use(),
        "set_max_workspace_size": lambda size: hints.update(workspace=size),
    }


def _no_decoration(function: Any = None, **options: Any) -> Any:
    """A no-op in place of a decorator that only added speed. It works with or without arguments."""
    return _no_decoration if function is None else function


def _gpu_number(device: Any) -> int | None:
    kind, _, number = device.name.partition(":")
    return int(number) if kind == "@cupy" else None


def _copyto(dst: Array, src: Array) -> None:
    dst[...] = catenary.backend.get_device_from_array(dst).send(src)


def _experimental(chainer: Any, api_name: str) -> None:
    if not chainer.disable_experimental_feature_warning:
        warnings.warn(f"{api_name} is experimental, and may change", FutureWarning, stacklevel=2)


def _expect_broadcast_shapes(*shape_types: Any) -> None:
    type_check = catenary.utils.type_check
    shapes = type_check.eval(shape_types)
    try:
        numpy.broadcast_shapes(*shapes)
    except ValueError:
        raise type_check.InvalidType("shapes that broadcast together", str(shapes)) from None


def _cache_or_load_file(
    path: str, creator: Callable[[str], Any], loader: Callable[[str], Any]
) -> Any:
    """Return `loader(path)` if the file exists; else create it atomically with `creator`."""
    if os.path.exists(path):
        return loader(path)
    folder, name = os.path.split(os.path.abspath(path))
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        content = creator(draft := os.path.join(scratch, name))
        os.replace(draft, path)
    return content


def _show_config(settings: LocalConfig, file: TextIO | None = None) -> None:
    """Print each setting."""
    names = [name for name in dir(settings) if not name.startswith("_") and name != "show"]
    width = max(map(len, names))
    for name in names:
        print(name.ljust(width), getattr(settings, name), file=file)


def _debug_print(variable: Variable) -> str:
    """Describe a Variable: name, shape, dtype, and the mean and std of its value and gradient."""

    def moments(x: Array) -> str:
        return "None" if x is None else f"mean={float(x.mean()):.8f}, std={float(x.std()):.8f}"

    return (
        f"<variable {variable.name or hex(id(variable))}>: {variable.label} on {variable.device}\n"
        f"- statistics: {moments(variable.array)}\n- grad: {moments(variable.grad)}"
    )


class unchain_variables(Extension):
    """An extension that frees the graphs of reported Variables. It runs late, at priority 0."""

    priority = 0

    def __call__(self, trainer: Any) -> None:
        for value in trainer.observation.values():
            if isinstance(value, Variable):
                value.unchain_backward()
