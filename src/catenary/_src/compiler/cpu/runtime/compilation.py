"""Compile a graph to loaded native code, using the disk cache."""

import contextlib
import functools
import hashlib
import pathlib
import threading
from collections.abc import Iterator

import numpy

from catenary._src.compiler import cache
from catenary._src.compiler.cpu.codegen import module
from catenary._src.compiler.cpu.plan import CpuPlan, make_plan
from catenary._src.compiler.cpu.runtime import jit, pool
from catenary._src.compiler.cpu.runtime.interface import Interface
from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.passes.pipeline import optimize


class Compilation:
    """The compilation of one graph. Optimising, planning and code generation all run lazily.

    A disk cache entry is a header line followed by the object code. If the header holds the
    `Interface`, the key is the source graph, so a later process skips optimising and planning.
    Otherwise the header is empty and the key is the optimised graph.
    """

    def __init__(
        self, source: Graph, target: Target, is_optimized: bool = True, timed: bool = False
    ) -> None:
        self.source, self.target = source, target
        self._is_optimized, self._timed = is_optimized, timed
        self._forget()

    def _forget(self) -> None:
        self._interface: Interface | None = None
        self._code: bytes | None = None
        self._key, self._line, self._text = "", b"", ""

    @functools.cached_property
    def graph(self) -> Graph:
        return self.source if self._is_optimized else optimize(self.source)

    @functools.cached_property
    def plan(self) -> CpuPlan:
        return make_plan(self.graph, self.target)

    def begin(self) -> Interface:
        """Find the code in the disk cache or generate its IR, without running LLVM."""
        self._interface = self._interface or self._find_or_generate()
        return self._interface

    def _find_or_generate(self) -> Interface:
        jit.check_host()
        # A graph with a CALL cannot be its own key: the text omits the call's arguments, and the
        # optimiser may fold the call into a constant.
        is_key = all(node.op is not Op.CALL for node in self.source.nested_nodes())
        if is_key:
            self._key = self._key_for(self.source, "given" if self._is_optimized else "traced")
            if found := cache.look_up(self._key):
                line, _, self._code = found.partition(b"\n")
                return Interface.from_line(line)
        interface = Interface.of(self.graph, self.plan)
        if is_key and interface.can_be_kept:
            self._line = interface.to_line()
        else:
            self._key = self._key_for(self.graph, "planned")
            if found := cache.look_up(self._key):
                self._code = found.partition(b"\n")[2]
                return interface
        self._text = module.module_text(self.plan, self.target, self._timed)
        return interface

    def _key_for(self, graph: Graph, form: str) -> str:
        versions = _compiler_digest(), jit.TOOLCHAIN, numpy.__version__  # NumPy folds constants
        return "\n".join(map(str, (*versions, self.target, self._timed, form, graph)))

    @contextlib.contextmanager
    def meanwhile(self) -> Iterator[None]:
        """Compile on a background thread while the `with` block runs. LLVM releases the GIL."""
        text = self._text  # empty if the code came from the disk cache or is already loaded
        thread = threading.Thread(target=self._attempt, args=[text], name="catenary-compiler")
        if text and self._code is None and pool.thread_count() > 1:
            with contextlib.suppress(RuntimeError):  # the system may refuse a thread
                thread.start()
        try:
            yield
        finally:
            if thread.is_alive():
                thread.join()

    def _attempt(self, text: str) -> None:
        with contextlib.suppress(Exception):  # `load` compiles again and raises the error
            self._code = jit.compile_module(text, self.target)

    def load(self) -> jit.Library:
        """Finish compiling, store new code in the disk cache, and link it into this process."""
        self.begin()
        code = self._code or jit.compile_module(self._text, self.target)
        if self._text:
            cache.keep(self._key, self._line + b"\n" + code)
        self._forget()  # free the large IR text, since a program keeps its compilation alive
        return jit.load(code)


@functools.cache
def _compiler_digest() -> str:
    """Hash the source of `compiler` and `base`, so that any edit invalidates the disk cache."""
    compiler = pathlib.Path(cache.__file__).parent
    files = sorted([*compiler.rglob("*.py"), *compiler.with_name("base").rglob("*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
