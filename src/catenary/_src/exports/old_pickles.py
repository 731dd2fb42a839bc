"""Opening pickles of version 0.1, which name classes and functions by their private modules.

An import hook serves each of those modules as an empty one, which looks a name up in the package of
`_src` that took over its code. tests/io/test_pickles.py loads a file that 0.1 wrote.
"""

import functools
import importlib
import re
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from catenary._src.base.config import mixed16
from catenary._src.base.provenance import defining_module, find_picklable

#: The packages of 0.1, each with the packages of `_src` that now have its definitions.
_MOVED_PACKAGES = {
    "_autograd": "autograd",
    "_backend": "base",
    "_compiler": "compiler",
    "_serialization": "io",
    "backends": "base",
    "dataset": "data",
    "datasets": "data.datasets",
    "distributed": "distributed",
    "func": "transforms optim.solvers",
    "function_hooks": "autograd",
    "functions": "functions",
    "gradient_check": "testing",
    "initializers": "nn.initializers",
    "iterators": "data.iterators",
    "link_hooks": "nn.link_hooks",
    "links": "nn",
    "optimizer_hooks": "optim.hooks optim.monitor",
    "optimizers": "optim",
    "privacy": "privacy",
    "reporter": "reporting",
    "serializers": "io",
    "testing": "testing",
    "training": "training",
    "utils": "base",
}
#: The new file for an old file and name, where two files of the package define that name.
_MOVED_NAMES = {("learnt", "Parameter"): "parametric"}


class OldModules:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        private = re.fullmatch(r"catenary(?=.*\._[a-z])\.(\w+).*", name)
        if private is None or private[1] not in _MOVED_PACKAGES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_moved_definition, module.__name__)


def _moved_definition(old_module: str, name: str) -> Any:
    """Find what `old_module` called `name`, trying files with that module's own name first."""
    _, package, *_ = parts = old_module.split(".")
    file = parts[-1].lstrip("_")
    file = _MOVED_NAMES.get((file, name), file)
    if not name.startswith("__"):
        for module in sorted(_modules_of(package), key=lambda x: not x.endswith(f".{file}")):
            value = vars(importlib.import_module(module)).get(name)
            if defining_module(value) == module or value is mixed16:
                return value
    return find_picklable(name)  # a definition that has been renamed, or else an error


@functools.cache
def _modules_of(old_package: str) -> list[str]:
    import pkgutil  # slow to load

    names = [f"catenary._src.{package}" for package in _MOVED_PACKAGES[old_package].split()]
    walks = [pkgutil.walk_packages(importlib.import_module(x).__path__, f"{x}.") for x in names]
    return [found.name for walk in walks for found in walk]
