"""Names that load when they are first used, which keeps `import catenary` quick."""

import importlib
from types import ModuleType
from typing import Any


def load_on_first_use(module: ModuleType, source: str | None = None) -> None:
    """Load each name in `module.__all__` that is not bound yet when it is first used.

    Such a name is an attribute of the module called `source`, or by default a submodule.
    """

    def __getattr__(name: str) -> Any:
        if name not in module.__all__:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        if source is None:
            return importlib.import_module(f"{module.__name__}.{name}")
        return vars(module).setdefault(name, getattr(importlib.import_module(source), name))

    def __dir__() -> list[str]:
        return sorted({*vars(module), *module.__all__})

    vars(module).update(__getattr__=__getattr__, __dir__=__dir__)
