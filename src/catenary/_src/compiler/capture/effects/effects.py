"""Recording a step's effects as a tape of Python calls, which is replayed after each native call.

The effects are all that a step does besides writing to arrays: assignments, reports, and building
the return value.
"""

import collections
import dataclasses
import operator
import sys
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy

from catenary._src.autograd.function_node import FunctionNode
from catenary._src.autograd.internals import loss_scale_of, raw_array, set_gradient
from catenary._src.autograd.reverse.backward import Boundary
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, as_strided, get_array_module
from catenary._src.base.object_graph import refill
from catenary._src.base.tracing_hooks import tracing
from catenary._src.base.user_frames import Line, user_line
from catenary._src.compiler import errors
from catenary._src.compiler.capture.discovery import code
from catenary._src.compiler.capture.discovery.discovery import VALUES
from catenary._src.compiler.capture.effects.bindings import Change
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.trace import python_numbers
from catenary._src.compiler.trace.complex_tracer import ComplexTracer
from catenary._src.compiler.trace.gpu.devices import as_constant_tracer
from catenary._src.compiler.trace.host import HostScalar
from catenary._src.compiler.trace.recording import Recording, escaped_tracer
from catenary._src.compiler.trace.stand_ins import StandIn
from catenary._src.compiler.trace.storage import Storage
from catenary._src.compiler.trace.tape import Tape
from catenary._src.compiler.trace.tracer import Tracer

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, numpy.ufunc)


class CompiledCall(Boundary):
    """The creator of a Variable whose graph crosses a compiled call. Its `backward` raises."""

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> Any:
        error = errors.hidden_graph(user_line())
        recording: Any = tracing.current()
        if recording is not None:
            recording.fail(error)
        raise error


class Effects:
    """Builds the effects tape, whose inputs are the host tape's registers and the output list.

    After an abandoned trace the tape runs only once, so it may hold any object as a constant.

    Args:
        recording: The trace, which has just ended.
        known: The register of each object that existed before the step, by `id`.
        line: Where the step is defined, for errors.
        whole: The storages to output as one array each, with each of their tracers as a view.

    Attributes:
        outputs: The node of each array that the tape needs.
        values: The values of `outputs` in the traced call.
        on_host: The indexes of the outputs that eager code would keep on the host.
        shared: The storages in which two outputs overlap. If there are any, the caller records the
            effects again with those storages as `whole`.
    """

    def __init__(
        self, recording: Recording, known: dict[int, int], line: Line, whole: Collection[Storage]
    ) -> None:
        self.tape = Tape(len(recording.registers) + 1)
        self.outputs: list[Node] = []
        self.values: list[Array] = []
        self.on_host: set[int] = set()
        self._recording, self._line = recording, line
        self._registers = dict(known)
        self._seen: list[object] = []  # kept alive, so that no `id` is used twice
        self._open: set[int] = set()
        self.shared: set[Storage] = set()
        self._whole: dict[Storage, int | None] = dict.fromkeys(whole)
        self._delivered: dict[Storage, list[Tracer]] = {}
        self._is_state = True

    def assign(self, change: Change) -> None:
        """Record an assignment, or the refill of a container."""
        owner, place, key, old, new = change
        if place is not None and place.assign is not None:
            self.tape.call(place.assign, owner.number, self.tape.constant(key), self._register(new))
            return
        count = len(self.outputs)
        self.tape.call(refill, owner.number, self._register(new))
        is_bounded = getattr(self._recording.registers[owner.number], "maxlen", None) is not None
        grows = isinstance(new, list) and len(new) > len(old) and not is_bounded
        if grows and len(self.outputs) > count:
            made = self._recording.lines.get(self.outputs[count], self._line)
            raise errors.leak(made, f"appended to {owner.name}")

    def call(self, function: Callable[..., object], args: Sequence[object]) -> None:
        """Record a deferred call, such as a report."""
        self._is_state = False
        self.tape.call(function, *map(self._register, args))

    def finish(self, result: object) -> None:
        """Make `result` the last register."""
        self._is_state = False
        self.tape.call(_same, self._register(result))

    def _register(self, value: Any) -> int:
        """Return the register for `value`, first recording how to rebuild it if it is new."""
        kind = type(value)
        if kind is HostScalar and value._recording is self._recording:
            return value._register
        if issubclass(kind, VALUES):
            return self.tape.constant(value)
        if id(value) not in self._registers:
            if id(value) in self._open:
                raise errors.cannot_deliver(self._line, f"a {kind.__name__} that contains itself")
            self._open.add(id(value))
            self._seen.append(value)
            self._registers[id(value)] = self._build(value, kind)
        return self._registers[id(value)]

    def _build(self, value: Any, kind: type) -> int:
        is_once = self._recording.is_abandoned
        if kind is Tracer and self._is_state and (left := value._as_escaped()) is not None:
            return self.tape.call(escaped_tracer, *map(self.tape.constant, left))
        if kind in (Tracer, HostScalar) and (is_once or value._recording is not self._recording):
            plain = value._release()
            return self._register(plain.item() if python_numbers.is_traced(value) else plain)
        if python_numbers.is_traced(value):
            return self.tape.call(numpy.generic.item, self._array(value))
        if kind is Tracer:
            return self._array(value)
        if kind is ComplexTracer:
            if is_once:
                return self._register(value._release())
            made = value._pairs._storage.line
            raise errors.cannot_deliver(made, f"an array of dtype {value.dtype}")
        if kind is numpy.ndarray and build.is_supported(value.dtype) and not is_once:
            return self._output(build.constant(value), value, None)
        if gpu.is_gpu_array(value) and not is_once:
            return self._array(as_constant_tracer(self._recording, value))
        if kind is Variable:
            has_graph = value.requires_grad and value.creator_node is not None
            gradient = value.grad_var, loss_scale_of(value)
            parts = (raw_array(value), value.requires_grad, has_graph, *gradient)
            return self.tape.call(
                _variable, *map(self._register, (*parts, value.name, vars(value) or None))
            )
        if kind in (dict, collections.OrderedDict, collections.Counter, collections.defaultdict):
            items = map(self._register, [x for item in value.items() for x in item])
            factory = [value.default_factory] if kind is collections.defaultdict else []
            empty = self.tape.call(kind, *map(self._register, factory))
            return self.tape.call(_filled, empty, *items)
        if kind in (list, set) or issubclass(kind, tuple):
            items = map(self._register, (getattr(value, "__dict__", None) or None, *value))
            return self.tape.call(_sequence, self.tape.constant(kind), *items)
        if kind is types.SimpleNamespace or dataclasses.is_dataclass(kind) or _is_record(kind):
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(kind) else ()
            names = getattr(value, "__dict__", None) or [field.name for field in fields]
            attributes = self._register({name: getattr(value, name) for name in names})
            return self.tape.call(_instance, self.tape.constant(kind), attributes)
        if issubclass(kind, StandIn):
            return self.tape.constant(value._real)
        if is_once or issubclass(kind, _CODE):
            return self.tape.constant(value)
        what = "a graph" if issubclass(kind, FunctionNode) else f"a new {kind.__name__}"
        raise errors.cannot_deliver(self._line, f"{what} that outlives the call")

    def _array(self, tracer: Tracer) -> int:
        """Return the register for a tracer's array, keeping the aliasing that eager code has."""
        storage, node = tracer._storage, tracer._node()
        if self._is_state and self._recording.is_of_one_example(node):
            traits = (node.shape, node.dtype, storage.line or self._line)
            return self.tape.call(escaped_tracer, *map(self.tape.constant, traits))
        if storage.source is not None and self._is_state and tracer._view is not None:
            parts = (tracer._view, tracer._fork is None)
            return self.tape.call(_view, storage.source.register, *map(self.tape.constant, parts))
        if storage in self._whole:
            order, register = storage.memory_order(), self._whole[storage]
            if register is None:
                memory = build.permute(storage.node(self._recording), order)
                register = self._output(memory, storage.value.transpose(order), storage.gpu)
                self._whole[storage] = register
            parts = (tracer._view or storage.view_of(tracer._value), True)
            return self.tape.call(_view, register, *map(self.tape.constant, parts))
        others = self._delivered.setdefault(storage, [])
        if storage.source is None and any(
            numpy.shares_memory(tracer._value, other._value) for other in others
        ):
            self.shared.add(storage)
        others.append(tracer)
        return self._output(node, tracer._concrete(), storage.gpu)

    def _output(self, node: Node, value: Any, gpu_number: int | None) -> int:
        if gpu_number is None:
            self.on_host.add(len(self.outputs))
        else:
            self._recording.use_gpu(gpu_number)
        number = self.tape.constant(len(self.outputs))
        self.outputs.append(node)
        self.values.append(numpy.asarray(value))
        array = self.tape.call(operator.getitem, self.tape.given - 1, number)
        if isinstance(value, numpy.ndarray):
            return array
        return self.tape.call(operator.getitem, array, self.tape.constant(()))


def _same(value: Any) -> Any:
    return value


def _view(array: Array, view: View, ignores_strides: bool) -> Array:
    """Return the view of `array` that eager code would have. A strided `array` may be copied."""
    joined = None
    if ignores_strides and view.size and not array.flags.c_contiguous:
        joined = view.through(View.of(array.shape, array.strides))
    if joined is None:
        strides = [stride * array.itemsize for stride in view.strides]
        flat = get_array_module(array).ascontiguousarray(array).reshape(-1)
        return as_strided(flat[view.offset :], view.shape, strides)
    first = array[(*numpy.unravel_index(view.offset, array.shape), ...)]
    return as_strided(first, joined.shape, joined.strides)


def _is_record(kind: type) -> bool:
    """Whether `kind` is a user's class whose instances keep all their state in `__dict__`."""
    return kind is not object and all(
        base.__module__ in sys.modules
        and code.is_users(vars(sys.modules[base.__module__]), "")
        and not {"__new__", "__del__", "__slots__"} & vars(base).keys()
        for base in kind.__mro__[:-1]
    )


def _variable(
    array: Array,
    requires_grad: bool,
    has_graph: bool,
    grad: Variable | None,
    loss_scale: float | None,
    name: str | None,
    attributes: dict[str, Any] | None,
) -> Variable:
    variable = wrap(array, requires_grad)
    variable.name = name
    set_gradient(variable, grad, loss_scale)
    if attributes:
        vars(variable).update(attributes)
    if has_graph:
        CompiledCall().attach(variable)
    return variable


def _filled(mapping: Any, *items: Any) -> Any:
    for key, value in zip(items[::2], items[1::2], strict=True):
        mapping[key] = value
    return mapping


def _sequence(kind: type, attributes: dict[str, Any] | None, *items: Any) -> Any:
    sequence = kind(items) if kind in (list, set) else tuple.__new__(kind, items)
    if attributes:
        vars(sequence).update(attributes)
    return sequence


def _instance(kind: Any, attributes: dict[str, Any]) -> Any:
    instance = kind.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance
