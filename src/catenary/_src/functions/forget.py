"""`forget`: gradient checkpointing, which saves memory by recomputing activations when needed.

The graph is left intact, so derivatives of every order and in every mode equal those of a plain
call. Only the arrays that the nodes retain are dropped. Each is replaced by a lazy sequence that
reruns the checkpointed call when a derivative pass reads it.

In a compiled step the rerun is traced like any other code. Its inputs pass through a `barrier` that
waits for the gradient of the call's outputs, so native code too recomputes, and does so late.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from catenary._src.autograd.function_node import FunctionNode, in_order
from catenary._src.autograd.internals import (
    raw_array,
    retained_arrays,
    serial_of,
    set_retained_arrays,
)
from catenary._src.autograd.retention import protected
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.arrays import Array
from catenary._src.base.config import config, using_config
from catenary._src.base.dtypes import is_floating
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.primitives.barrier import barrier
from catenary._src.base.random import bits
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.shape import Identity
from catenary._src.functions.operands import Operand, variable

#: The modes of a recomputation, which happens during a derivative pass but is no part of it. A
#: block that ran outside `vmap` may be differentiated inside it.
_NO_PASS = {
    "is_differentiating": False,
    "absorber": None,
    "discards_graph": False,
    "saved_states": None,
    "vmap_scope": None,
}
_NO_COTANGENT = numpy.zeros(())
_RERUN_MISMATCH = (
    "forget: func gave another result when it ran again for the gradient. It must not keep state "
    "between calls, as an LSTM link does, or branch on what has changed since."
)


class _Checkpoint:
    """One checkpointed call, with the inputs, configuration and random state needed to rerun it.

    Attributes:
        trace: The trace of the compiled step that made the call, or None.
        cotangent: In that step, the gradient that has last reached an output, until it is used.
    """

    def __init__(self, func: Callable[..., Any], xs: list[Variable]) -> None:
        self.func, self.trace = func, tracing.current()
        self.cotangent: Array = _NO_COTANGENT
        self.inputs = [(x.array, x.requires_grad, None, x.node.writer) for x in xs]
        #: The first-run values of the node inputs that may be overwritten later, such as
        #: parameters.
        self.exposed: list[Sequence[Array]] = []
        self.modes = {"is_in_transform": modes.is_in_transform, **_NO_PASS}
        names = {"train", "dtype", *vars(config)}
        self.settings = {name: getattr(config, name) for name in names if name[0] != "_"}
        self.settings |= {"enable_backprop": True, "in_recomputing": True}
        self.rewound = bits.replay_point()
        self.first_values: list[Array] = []
        self.outputs: Sequence[Array] = ()
        self.kinds: list[type] = []
        self.retained: list[tuple[Sequence[Array], Sequence[Array]]] | None = None

    def entries(self, copy: Callable[[Array], Array]) -> list[Identity]:
        """Make the node by which each input enters a run. In a compiled step it calls `copy`."""
        return [Identity() if self.trace is None else _Entry(copy) for _ in self.inputs]

    def empty(self, ys: Sequence[Variable], functions: list[FunctionNode]) -> None:
        """Drop the arrays that `functions` retain. Keep the outputs, to verify a rerun."""
        self.outputs = protected([y.array for y in ys], [y.node.writer for y in ys])
        self.kinds = list(map(type, functions))
        for place, function in enumerate(functions):
            inputs, outputs = retained_arrays(function)
            lazy = functools.partial(_LazyRetained, self, place)
            set_retained_arrays(function, lazy(0) if inputs else (), lazy(1) if outputs else ())

    def record(self, arrays: Sequence[Array], nodes: Sequence[VariableNode]) -> Sequence[Array]:
        for i in _mutable_indices(arrays, nodes):
            self.exposed.append(protected([arrays[i]], [nodes[i].writer]))
        return arrays

    def fetch(self) -> list[tuple[Sequence[Array], Sequence[Array]]]:
        """Return each node's retained inputs and outputs, recomputing them if necessary."""
        retained = self.retained
        if retained is None:
            if modes.filled_checkpoint and (previous := modes.filled_checkpoint()):
                previous.retained = None
            retained = self.retained = self._recompute()
            modes.filled_checkpoint = weakref.ref(self)
        return retained

    def _recompute(self) -> list[tuple[Sequence[Array], Sequence[Array]]]:
        trace = self.trace if tracing.current() is self.trace else None
        after, self.cotangent = self.cotangent, _NO_COTANGENT
        entries = self.entries(lambda x: barrier(x, after))
        with contextlib.ExitStack() as stack:
            stack.enter_context(using_modes(**self.modes, trace=trace))
            if trace is not None:
                stack.enter_context(trace.recomputing(after))
            stack.enter_context(self.rewound())
            for name, value in self.settings.items():
                stack.enter_context(using_config(name, value))
            replay = functools.partial(_replayed, iter(self.exposed))
            ys, functions = _run(self, entries, [wrap(*x) for x in self.inputs], replay)
        pairs = zip((_value(y.array) for y in ys), map(_value, self.outputs), strict=False)
        is_same = all(numpy.array_equal(y, old, is_floating(old.dtype)) for y, old in pairs)
        if not is_same or list(map(type, functions)) != self.kinds:
            raise RuntimeError(_RERUN_MISMATCH)
        return list(map(retained_arrays, functions))


def _value(x: Array) -> Array:
    """A tracer's value in this call, in memory of its own. Other arrays are unchanged."""
    return tracing.real_array(x.copy()) if issubclass(type(x), tracing.Traced) else x


class _Entry(Identity):
    """Copies an input. The first run and the rerun both do, so their memory layouts match."""

    def __init__(self, copy: Callable[[Array], Array]) -> None:
        self.copy = copy

    def compute(self, x: Array) -> Array:
        return self.copy(x)


class _Exit(Identity):
    """The identity on an output in a compiled step. It hands its gradient to the checkpoint."""

    def __init__(self, block: _Checkpoint) -> None:
        self.block = block

    def transpose(self, gy: Variable) -> Variable:
        if modes.vmap_scope is None:  # the recomputation must not depend on one example
            self.block.cotangent = raw_array(gy)
        return gy


def _mutable_indices(arrays: Sequence[Array], nodes: Sequence[VariableNode]) -> list[int]:
    """Return the indices of the node inputs that may be overwritten later.

    The tracers of a `vmap` inside the block are skipped, since a rerun makes new ones.
    """

    def is_mapped(x: Array) -> bool:
        is_traced = modes.vmap_scope is not None and isinstance(x, tracing.Traced)
        return is_traced and tracing.original(x) is None

    pairs = enumerate(zip(arrays, nodes, strict=True))
    return [i for i, (x, node) in pairs if node.writer and not is_mapped(x)]


def _replayed(
    recorded: Iterator[Sequence[Array]], arrays: Sequence[Array], nodes: Sequence[VariableNode]
) -> list[Array]:
    """Return a node's inputs, with each mutable one replaced by its value from the first run."""
    arrays = list(arrays)
    for i in _mutable_indices(arrays, nodes):
        (old,) = next(recorded, [None])
        if old is None or (old.shape, old.dtype) != (arrays[i].shape, arrays[i].dtype):
            raise RuntimeError(_RERUN_MISMATCH)
        arrays[i] = old
    return arrays


class _LazyRetained(Sequence[Array]):
    """A lazy replacement for the retained inputs (`side` 0) or outputs (`side` 1) of one node."""

    def __init__(self, block: _Checkpoint, place: int, side: int) -> None:
        self.block, self.place, self.side = block, place, side

    def __getitem__(self, index: Any) -> Array:
        return self.block.fetch()[self.place][self.side][index]

    def __len__(self) -> int:
        return len(self[:])


def _call(func: Callable[..., Any], xs: list[Variable]) -> tuple[Variable, ...]:
    with using_modes(needs_graph=True):
        result = func(*xs)
    ys = result if isinstance(result, tuple) else (result,)
    for y in ys:
        if not isinstance(y, Variable):
            kind = y.__class__.__name__
            raise RuntimeError(f"forget: func must return a Variable or a tuple of them: {kind}")
    return ys


def replay_value(array: Array) -> Array:
    """Return `array`, or during a recomputation the array that the first run passed here."""
    if modes.checkpoint is None:
        return array
    values, number = modes.checkpoint.first_values, modes.replayed_values
    modes.replayed_values += 1
    if number == len(values):
        values.append(array)
    return values[number]


def _run(
    block: _Checkpoint,
    entries: list[Identity],
    xs: list[Variable],
    replay: Callable[..., Sequence[Array]],
) -> tuple[tuple[Variable, ...], list[FunctionNode]]:
    """Run the block. Return its outputs, and the nodes from `xs` to them in a fixed order."""
    with using_modes(checkpoint=block, replayed_values=0, replay_inputs=replay):
        ys = _call(block.func, [entry(x) for entry, x in zip(entries, xs, strict=True)])

    found: dict[int, FunctionNode] = {}
    pending = [y.node for y in ys if entries]
    while pending:
        function = pending.pop().creator_node
        if function is None or id(function) in found:
            continue
        if serial_of(function) > serial_of(entries[-1]):
            found[id(function)] = function
            pending.extend(function.inputs)
    inner = set(map(id, entries))
    for function in in_order(found.values()):
        if any(id(x.creator_node) in inner for x in function.inputs):
            inner.add(id(function))
    inner.difference_update(map(id, entries))
    return ys, [function for key, function in found.items() if key in inner]


def forget(func: Callable[..., Any], *xs: Operand) -> Any:
    """Call `func(*xs)` without keeping its intermediate arrays (gradient checkpointing).

    The backward pass calls `func` again to recompute them (Chen et al. 2016). That call draws the
    same random numbers, and has `config.in_recomputing` set so that running statistics are updated
    only once. `func` may use links and other Variables, and the result has derivatives of every
    order.

    It saves memory under `ct.compile` too. Under `ct.func.vmap`, in a loop's body, in a private
    loss and inside another `forget`, it is a plain call. So is a call that initialises a parameter.

    Args:
        func: Takes Variables, and returns a Variable or a tuple of Variables.
        xs: The arguments of `func`, as Variables or arrays.

    Returns:
        The result of `func`. A tuple of one Variable is unpacked.

    Raises:
        RuntimeError: In the backward pass, if the second call of `func` gives a different result.

    Example:
        >>> x = ct.Variable(numpy.zeros(2))
        >>> ct.grad([F.forget(lambda x: F.sin(F.tanh(x) * 3), x)], [x])
        [variable([3., 3.])]
    """
    if not callable(func):
        raise TypeError(f"forget: func must be callable, not {func.__class__.__name__}")
    variables = [variable("forget", x) for x in xs]
    is_mapped = modes.vmap_scope is not None or (modes.is_single_example and tracing.current())
    if not config.enable_backprop or modes.checkpoint is not None or is_mapped:
        ys = _call(func, variables)
    else:
        block, abandoned = _Checkpoint(func, variables), modes.abandon_count
        ys, functions = _run(block, block.entries(lambda x: x.copy("K")), variables, block.record)
        # A call that did lazy initialisation cannot be repeated.
        if modes.abandon_count == abandoned:
            block.empty(ys, functions)
        if block.trace is not None:
            ys = tuple(_Exit(block)(y) for y in ys)
    return ys[0] if len(ys) == 1 else ys
