"""Writing the computational graph of the first iteration to a file."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import threading
from typing import TYPE_CHECKING, Any

from catenary._src.autograd.inspection.graphviz import build_computational_graph
from catenary._src.autograd.variable import Variable
from catenary._src.base.config import using_config
from catenary._src.base.modes import using_modes
from catenary._src.io.protocol.entries import optional
from catenary._src.io.protocol.files import atomic_write
from catenary._src.training.extension import Extension

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer


class _PendingDumps(threading.local):
    """The `DumpGraph` extensions that still need a graph, and the settings that keep graphs alive.

    The extensions share one context, because they may finish in any order.
    """

    def __init__(self) -> None:
        self._extensions: set[Extension] = set()
        self._context = contextlib.ExitStack()

    def add(self, extension: Extension) -> None:
        if not self._extensions:
            self._context.enter_context(using_config("keep_graph_on_report", True))
            self._context.enter_context(using_modes(needs_graph=True))
        self._extensions.add(extension)

    def discard(self, extension: Extension) -> None:
        self._extensions.discard(extension)
        if not self._extensions:
            self._context.close()


_pending_dumps = _PendingDumps()


class DumpGraph(Extension):
    """Writes the computational graph of a reported Variable once, in Graphviz's DOT language.

    If the program `dot` is installed, the graph is also rendered as a PNG file. Until the graph is
    written, which by default takes one iteration, reported Variables keep their graphs and compiled
    steps run eagerly.

    Args:
        root_name: The Variable's key in the observation, such as 'main/loss'.
        filename: The file name in the trainer's output folder. The default is 'cg.dot'.
        variable_style: Graphviz attributes for variable nodes, such as `{"shape": "box"}`.
        function_style: Graphviz attributes for function nodes.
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
        """Return whether the graph is still to be written, and `trainer` has one to write."""
        # A resumed run starts in an iteration whose update ran earlier, so no graph exists.
        return not self._is_done and trainer.updater.iteration != self._resumed_at

    def initialize(self, trainer: Trainer) -> None:
        self._resumed_at = trainer.updater.iteration
        _pending_dumps.discard(self)
        if not self._is_done:
            _pending_dumps.add(self)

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
        _pending_dumps.discard(self)

    def finalize(self) -> None:
        _pending_dumps.discard(self)

    def serialize(self, serializer: Any) -> None:
        optional(serializer, "_original_flag", False)  # Chainer reads this key
        self._is_done = optional(serializer, "_flag_called", self._is_done)


dump_graph = DumpGraph
