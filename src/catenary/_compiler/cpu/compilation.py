"""From a graph to loaded code, through the disk cache."""

import contextlib
import functools
import hashlib
import pathlib
import threading
from collections.abc import Iterator

from catenary._compiler import cache
from catenary._compiler.cpu import codegen, jit, pool
from catenary._compiler.cpu.plan import make_plan
from catenary._compiler.cpu.target import Target
from catenary._compiler.ir.graph import Graph


class Compilation:
    """The native code of an optimised graph, in the making."""

    def __init__(self, graph: Graph, target: Target, timed: bool = False) -> None:
        self.graph, self.target, self.plan = graph, target, make_plan(graph, target)
        self._key = f"{_compiler_digest()}\n{target}\n{timed}\n{graph}"
        self._code = cache.look_up(self._key)
        self._text = "" if self._code else codegen.module_text(self.plan, target, timed)

    @contextlib.contextmanager
    def meanwhile(self) -> Iterator[None]:
        """LLVM needs no GIL, so it works on another thread while the block runs."""
        thread = threading.Thread(target=self._attempt, name="catenary-compiler")
        if self._code is None and pool.thread_count() > 1:
            with contextlib.suppress(RuntimeError):  # the system may refuse a thread
                thread.start()
        try:
            yield
        finally:
            if thread.is_alive():
                thread.join()

    def _attempt(self) -> None:
        with contextlib.suppress(Exception):  # `load` then meets it again, and raises it
            self._code = jit.compile_module(self._text, self.target)

    def load(self) -> jit.Library:
        code = self._code or jit.compile_module(self._text, self.target)
        if self._text:
            cache.keep(self._key, code)
        return jit.load(code)


@functools.cache
def _compiler_digest() -> str:
    """Stands for the compiler's version in the disk cache, so that any change to it rebuilds."""
    files = sorted(pathlib.Path(cache.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
