"""Writing the computational graph of the first iteration to a file."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import threading
from typing import TYPE_CHECKING, Any

from catenary._autograd.variable import Variable
from catenary._backend.config import using_config
from catenary._backend.tracing import needing_graph
from catenary._serialization.entries import optional
from catenary._serialization.files import atomic_write
from catenary.computational_graph import build_computational_graph
from catenary.training.extension import Extension

if TYPE_CHECKING:
    from catenary.training._trainer import Trainer


class _Waiting(threading.local):
    """The extensions that wait for a graph. They share a context, as any may finish first."""

    def __init__(self) -> None:
        self._extensions: set[Extension] = set()
        self._context = contextlib.ExitStack()

    def add(self, extension: Extension) -> None:
        if not self._extensions:
            self._context.enter_context(using_config("keep_graph_on_report", True))
            self._context.enter_context(needing_graph())
        self._extensions.add(extension)

    def discard(self, extension: Extension) -> None:
        self._extensions.discard(extension)
        if not self._extensions:
            self._context.close()


_waiting = _Waiting()


class DumpGraph(Extension):
    """Writes the graph behind a reported Variable once, in Graphviz's language.

    If the program `dot` is installed, it also draws a PNG file. Until the graph is written, reports
    keep their graphs and compiled steps run eagerly, which by default is for one iteration.

    Args:
        root_name: The Variable's name in the observation, such as 'main/loss'.
        filename: The file in the trainer's folder, 'cg.dot' by default.
        variable_style: Graphviz's attributes for a variable.
        function_style: The same for a function.
        out_name: An older name of `filename`.
    """

    default_name = "dump_graph"
    _initializes_from_state = True
    _is_output = True

    def __init__(
        self,
        root_name: str,
        filename: str | None = None,
        variable_style: dict[str, str] | None = None,
        function_style: dict[str, str] | None = None,
        *,
        out_name: str = "cg.dot",
    ) -> None:
        self._root_name = root_name
        self._filename = out_name if filename is None else filename
        styles = {"variable_style": variable_style, "function_style": function_style}
        self._styles: dict[str, Any] = {k: v for k, v in styles.items() if v is not None}
        self._is_done = False
        self._resumed_at = -1

    def trigger(self, trainer: Trainer) -> bool:
        """Fires until the graph is written."""
        # The iteration that a run resumes in was made earlier, and has no graph.
        return not self._is_done and trainer.updater.iteration != self._resumed_at

    def initialize(self, trainer: Trainer) -> None:
        self._resumed_at = trainer.updater.iteration
        _waiting.discard(self)
        if not self._is_done:
            _waiting.add(self)

    def __call__(self, trainer: Trainer) -> None:
        if self._is_done:
            return
        root = trainer.observation.get(self._root_name)
        if not isinstance(root, Variable):
            names = sorted(k for k, v in trainer.observation.items() if isinstance(v, Variable))
            raise KeyError(f"DumpGraph: {self._root_name!r} is not among the Variables {names}")
        text = build_computational_graph([root], **self._styles).dump().encode()
        path = os.path.join(trainer.out, self._filename)
        with atomic_write(path) as file:
            file.write(text)
        picture = os.path.splitext(path)[0] + ".png"
        if (dot := shutil.which("dot")) and picture != path:
            with atomic_write(picture) as file:
                file.write(subprocess.check_output([dot, "-Tpng"], input=text))
        self._is_done = True
        _waiting.discard(self)

    def finalize(self) -> None:
        _waiting.discard(self)

    def serialize(self, serializer: Any) -> None:
        optional(serializer, "_original_flag", False)  # Chainer reads this key
        self._is_done = optional(serializer, "_flag_called", self._is_done)


dump_graph = DumpGraph
