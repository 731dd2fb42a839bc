"""The import hook that serves `chainer`, `chainermn`, `chainerx` and `mxnet` from catenary."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from catenary._src.exports import unsupported_names
from catenary.compat import _chainer, _chainermn


def _mxnet(path: str) -> ModuleType | None:
    from catenary.compat._mxnet.names import module_at

    return module_at(path)


_LIBRARIES: dict[str, Callable[[str], ModuleType | None]] = {
    "chainer": _chainer.module_at,
    "chainermn": _chainermn.module_at,
    "chainerx": _chainer.module_at,
    "mxnet": _mxnet,
}


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Finds and loads the modules under the names in `_LIBRARIES`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        module_at = _LIBRARIES.get(name.partition(".")[0])
        if module_at is None:
            return None
        module = module_at(name)
        if module is None:
            raise _unsupported_error(name)
        return importlib.machinery.ModuleSpec(name, self, loader_state=module)

    def exec_module(self, module: ModuleType) -> None:
        """Swap the placeholder for the real module, since a copy would have distinct classes."""
        assert module.__spec__ is not None
        real = sys.modules[module.__name__] = module.__spec__.loader_state
        vars(real).setdefault("__path__", [])  # so that submodule imports reach this hook
        if real.__spec__ is None:
            real.__spec__ = module.__spec__


class _UnsupportedNameFinder(importlib.abc.MetaPathFinder):
    """The last finder on `sys.meta_path`: explains that a missing `catenary.*` name is unsupported.

    When `from chainer.functions import x` finds no attribute, Python tries to import a submodule
    under the module's real name, `catenary.functions.x`, which `_Importer` does not handle.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        if name.startswith("catenary."):
            raise _unsupported_error(name)


def _unsupported_error(name: str) -> ImportError:
    """Build a plain ImportError: `from a import b` would discard a ModuleNotFoundError's text."""
    return ImportError(unsupported_names.message(name), name=name)


_importer = _Importer()


def install() -> None:
    """Make `chainer`, `chainermn`, `chainerx` and `mxnet` importable, backed by catenary.

    Call this function before any of those names is first imported. The effect lasts for the whole
    process, and a second call does nothing.

    Raises:
        RuntimeError: One of the real packages has already been imported.
    """
    if _importer in sys.meta_path:
        return
    for name in _LIBRARIES:
        if sys.modules.get(name) is not None:
            origin = getattr(sys.modules[name], "__file__", None) or "another source"
            raise RuntimeError(
                f"{name} is already imported, from {origin}, and the two cannot be mixed. "
                f"Call catenary.compat.install() before the first `import {name}`."
            )
    sys.meta_path.insert(0, _importer)
    sys.meta_path.append(_UnsupportedNameFinder())
