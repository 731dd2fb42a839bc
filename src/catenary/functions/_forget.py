"""Trading time for memory, by computing a part of the graph again when its arrays are needed.

The graph itself stays as it is, so derivatives of every order and in every mode are those of a
plain call. Only the arrays that its nodes retain are dropped, for stand-ins that fetch them.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from catenary._autograd import batching, ongoing
from catenary._autograd.node import FunctionNode, in_order
from catenary._autograd.retention import protected
from catenary._autograd.variable import Variable, VariableNode, wrap
from catenary._backend import bits, tracing
from catenary._backend.arrays import Array
from catenary._backend.config import config, using_config
from catenary.functions._operands import Operand, variable
from catenary.functions._shape import Identity


class _ThreadState(threading.local):
    #: The block that is running, and how many values it has passed to `as_at_first`.
    running: "_Block | None" = None
    recalled = 0
    #: The one block that holds its arrays.
    filled: "weakref.ref[_Block] | None" = None


_thread = _ThreadState()
#: A block is repeated during a derivative pass, but is no part of it.
_NO_PASS = {"is_differentiating": False, "absorber": None, "discards_graph": False}


class _Block:
    """One call under `forget`, with all that it takes to repeat it."""

    def __init__(self, func: Callable[..., Any], xs: list[Variable]) -> None:
        self.func = func
        self.inputs = _protected(xs)
        self.requires_grad = [x.requires_grad for x in xs]
        self.captured: list[Variable] = []
        self.captured_values: Sequence[Array] = ()
        self.pass_state = {"is_in_transform": ongoing.thread.is_in_transform, **_NO_PASS}
        names = {"train", "dtype", *vars(config)}
        self.settings = {name: getattr(config, name) for name in names if name[0] != "_"}
        self.settings |= {"enable_backprop": True, "in_recomputing": True}
        self.rewound = bits.bookmark()
        self.first_values: list[Array] = []
        self.outputs: Sequence[Array] = ()
        self.kinds: list[type] = []
        self.first_serial = 0
        self.retained: list[tuple[Sequence[Array], Sequence[Array]]] | None = None

    def empty(self, ys: Sequence[Variable], functions: list[FunctionNode]) -> None:
        self.outputs = _protected(ys)
        self.kinds = list(map(type, functions))
        self.captured = _leaves_behind(ys, self.first_serial)
        self.captured_values = _protected(self.captured)
        for place, function in enumerate(functions):
            if function._retained_inputs:
                function._retained_inputs = _Forgotten(self, place, 0)
            if function._retained_outputs:
                function._retained_outputs = _Forgotten(self, place, 1)

    def fetch(self) -> list[tuple[Sequence[Array], Sequence[Array]]]:
        """What each function retained."""
        retained = self.retained
        if retained is None:
            if _thread.filled is not None and (previous := _thread.filled()) is not None:
                previous.retained = None
            retained = self.retained = self._recompute()
            _thread.filled = weakref.ref(self)
        return retained

    def _recompute(self) -> list[tuple[Sequence[Array], Sequence[Array]]]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_untraced())
            stack.enter_context(self.rewound())
            for name, value in self.settings.items():
                stack.enter_context(using_config(name, value))
            for name, value in self.pass_state.items():
                stack.enter_context(ongoing.setting(name, value))
            for x, value in zip(self.captured, self.captured_values, strict=True):
                if x._array is not value:  # a copy from before it changed
                    stack.callback(setattr, x, "_array", x._array)
                    x._array = value
            ys, functions = _run(self, list(map(wrap, self.inputs, self.requires_grad)))
        pairs = zip(ys, self.outputs, strict=False)
        is_same = all(numpy.array_equal(y.array, old, old.dtype.kind == "f") for y, old in pairs)
        if not is_same or list(map(type, functions)) != self.kinds:
            raise RuntimeError(
                "forget: func gave another result when it ran again for the gradient. It must not "
                "keep state between calls, as an LSTM link does, or draw from a generator of its "
                "own. A plain array that it reads and that changes later must be among its inputs."
            )
        return [(f._retained_inputs, f._retained_outputs) for f in functions]


class _Forgotten(Sequence[Array]):
    """Stands for the inputs or the outputs that one node retained."""

    def __init__(self, block: _Block, place: int, side: int) -> None:
        self.block, self.place, self.side = block, place, side

    def __getitem__(self, index: Any) -> Array:
        return self.block.fetch()[self.place][self.side][index]

    def __len__(self) -> int:
        return len(self[:])


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    """Leave `vmap` for a while. A block was run outside it, but may be differentiated inside."""
    outer = tracing.thread.trace, batching.thread.scope
    tracing.thread.trace = batching.thread.scope = None
    try:
        yield
    finally:
        tracing.thread.trace, batching.thread.scope = outer


def _protected(xs: Sequence[Variable]) -> Sequence[Array]:
    return protected([x.array for x in xs], [x._node.writer for x in xs])


def _leaves_behind(ys: Sequence[Variable], first_serial: int) -> list[Variable]:
    """The parameters and other leaves that functions after `first_serial` computed `ys` from."""
    seen: set[VariableNode] = set()
    pending = [y._node for y in ys if first_serial]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if node.creator_node is not None and node.creator_node._serial > first_serial:
                pending.extend(node.creator_node.inputs)
    leaves = [x._variable() for x in seen if x.creator_node is None and x.writer is not None]
    return [x for x in leaves if x is not None]


def _call(func: Callable[..., Any], xs: list[Variable]) -> tuple[Variable, ...]:
    with tracing.needing_graph():
        result = func(*xs)
    ys = result if isinstance(result, tuple) else (result,)
    for y in ys:
        if not isinstance(y, Variable):
            kind = y.__class__.__name__
            raise RuntimeError(f"forget: func must return a Variable or a tuple of them: {kind}")
    return ys


def as_at_first(array: Array) -> Array:
    """`array`; or while `forget` repeats a call, what this was given at that point of the call."""
    if _thread.running is None:
        return array
    values, number = _thread.running.first_values, _thread.recalled
    _thread.recalled += 1
    if number == len(values):
        values.append(array)
    return values[number]


def _run(block: _Block, xs: list[Variable]) -> tuple[tuple[Variable, ...], list[FunctionNode]]:
    """The results, and the functions between `xs` and them, in an order that repeats."""
    entries = [Identity() for _ in xs]
    xs = [entry(x) for entry, x in zip(entries, xs, strict=True)]
    block.first_serial = entries[-1]._serial if entries else 0
    outer = _thread.running, _thread.recalled
    _thread.running, _thread.recalled = block, 0
    try:
        ys = _call(block.func, xs)
    finally:
        _thread.running, _thread.recalled = outer

    found: dict[int, FunctionNode] = {}
    pending = [y._node for y in ys if entries]
    while pending:
        function = pending.pop().creator_node
        if function is None or id(function) in found:
            continue
        if function._serial > entries[-1]._serial:
            found[id(function)] = function
            pending.extend(function.inputs)
    inner = set(map(id, entries))
    for function in in_order(found.values()):
        if any(id(x.creator_node) in inner for x in function.inputs):
            inner.add(id(function))
    inner.difference_update(map(id, entries))
    return ys, [function for key, function in found.items() if key in inner]


def forget(func: Callable[..., Any], *xs: Operand) -> Any:
    """`func(*xs)`, without keeping what it computes from `xs` on the way (Chen et al. 2016).

    A backward pass calls `func` again, with the same random numbers and with
    `config.in_recomputing` set, so that running statistics move only once. `func` may use links
    and other Variables, and the result has derivatives of every order. Under `compile` and `vmap`,
    and inside another `forget`, this is a plain call. So is one that initialises a parameter.

    Args:
        func: Takes Variables, and returns a Variable or a tuple of them. A tuple of one is
            unpacked.
        xs: Its arguments.

    Raises:
        RuntimeError: In the backward pass, if `func` gives another result the second time.

    >>> x = ct.Variable(numpy.zeros(2))
    >>> ct.grad([forget(lambda x: F.sin(F.tanh(x) * 3), x)], [x])
    [variable([3., 3.])]
    """
    if not callable(func):
        raise TypeError(f"forget: func must be callable, not {func.__class__.__name__}")
    variables = [variable("forget", x) for x in xs]
    if not config.enable_backprop or _thread.running is not None or tracing.current() is not None:
        ys = _call(func, variables)
    else:
        block, abandoned = _Block(func, variables), tracing.thread.abandoned
        ys, functions = _run(block, variables)
        if tracing.thread.abandoned == abandoned:  # a call that set something up will not repeat
            block.empty(ys, functions)
    return ys[0] if len(ys) == 1 else ys
