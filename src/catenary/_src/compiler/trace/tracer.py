"""`Tracer`, the proxy for an array during a trace.

A tracer carries its concrete value, so tracing really runs the step, and NumPy itself decides
shapes, dtypes, errors and aliasing. Each tracer is a view of a `Storage`, which holds the node for
the current contents of a buffer.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy
from numpy.lib.mixins import NDArrayOperatorsMixin as _Operators

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, Shape
from catenary._src.base.devices import CPU, GpuDevice
from catenary._src.base.tracing_hooks.tracing import Traced, current, has_owner
from catenary._src.base.user_frames import Line, user_line
from catenary._src.compiler import errors
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import DType, Node
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.trace.storage import Fork, Storage

if TYPE_CHECKING:
    from catenary._src.compiler.trace.recording import Recording

_FLAGS = operator.attrgetter("flags.num")


class Tracer(Traced, _Operators):
    """The proxy for an array or a NumPy scalar, which records the operations on it.

    It does not subclass `ndarray`, since NumPy would then read its memory unobserved.
    """

    __slots__ = ("_fork", "_is_writeable", "_recording", "_storage", "_value", "_view")
    __array_priority__ = 0.0

    def __init__(
        self, recording: Recording, storage: Storage, value: Any, view: View | None, writeable: bool
    ) -> None:
        if isinstance(value, numpy.ndarray):  # read-only, so that an untraced write raises
            value = value.view()
            value.flags.writeable = False
        self._recording, self._storage, self._value = recording, storage, value
        self._view, self._is_writeable = view, writeable
        self._fork: Fork | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value.item() if self._storage.is_python_number else self._value)

    # Reading and writing

    @property
    def _root(self) -> Storage:
        """The storage that this tracer views, or would view if the inputs had other strides."""
        return self._storage if self._fork is None else self._fork.source

    def _node(self) -> Node:
        """The node for the present contents."""
        self._root.note_read(self._recording, self._fork)
        whole = self._storage.node(self._recording)
        for subtrace in self._recording.subtraces:
            if subtrace not in self._storage.subtraces:
                subtrace.captured.add(whole)
        if self._view is None:
            return whole
        node = build.view(build.permute(whole, self._storage.memory_order()), self._view)
        self._recording.lines.setdefault(node, user_line())
        return node

    def _write(self, node: Node, perform: Callable[[], object], add: bool = False) -> None:
        """Record a store of `node`, or an addition, and call `perform` to do the concrete write."""
        recording, storage = self._recording, self._storage
        if not self._value.size:
            return
        if storage.tied_to is not None:
            recording.fail(errors.moving_view(user_line()))
        for subtrace in recording.subtraces:
            if subtrace not in storage.subtraces:
                subtrace.on_side_effect("writes to an outer array")
        if self._view is None and not add:
            contents = node
        else:
            order = storage.memory_order()
            layout = self._view or storage.view_of(self._value)
            memory = build.update(build.permute(storage.node(recording), order), layout, node, add)
            contents = build.permute(memory, numpy.argsort(order).tolist())
        if storage.is_lent and contents.varies:
            recording.fail(errors.untracked_write(user_line()))
        self._root.note_write(recording, self._fork)
        if self._root is not storage:
            storage.note_write(recording, None)
        if storage.original is None:
            perform()
        elif storage.source is None or not recording.skips_write(storage.source, contents):
            recording.undo_log.save(storage.original)
            perform()
        is_constant = storage.source is None and not contents.varies
        storage.current, storage.is_written = None if is_constant else contents, True
        recording.lines.setdefault(contents, user_line())

    def _concrete(self) -> Any:
        """The array that eager code would have."""
        storage = self._storage
        if not self._is_writeable:
            return self._value
        if self._view is None:
            return storage.value
        return self._view.of_array(storage.value.transpose(storage.memory_order()))

    @property
    def _gpu(self) -> int | None:
        return self._storage.gpu

    @property
    def _memory(self) -> Any:
        return self._root.value

    @property
    def _original(self) -> Any:
        return self._storage.original if self._view is None else None

    def _is_being_traced(self) -> bool:
        return self._recording is current()

    def _peek(self) -> Any:
        return self._recording.holds(self)

    def _sent(self, number: int | None) -> Any:
        if not self._recording.is_active:
            return (CPU if number is None else GpuDevice(number)).send(self._release())
        self._recording.use_gpu(self._gpu if number is None else number)
        copy = self._recording.tracer(numpy.array(self._value, order="C"), self._node())
        copy._storage.gpu = number
        return copy

    def _release(self) -> Any:
        """Return the plain array for use outside the recording, and abandon an unfinished trace."""
        recording, storage = self._recording, self._storage
        if not recording.is_finished:
            recording.abandon()  # another thread is using the array, unobserved
            original = storage.original
            if original is not None and original.flags.c_contiguous and self._gpu is None:
                return recording.undo_log.lend(original, self._concrete())
        elif storage.original is not None and self._view is None:
            return storage.original
        elif not recording.is_abandoned and storage.line and storage.node(recording).varies:
            if recording.is_eager:
                raise errors.escaped_example(storage.line)
            raise errors.leak(storage.line, f"used at {user_line()}, after the call has ended")
        return (
            self._concrete() if self._gpu is None else GpuDevice(self._gpu).send(self._concrete())
        )

    def _as_escaped(self) -> tuple[Shape, DType, Line] | None:
        """The arguments for `escaped_tracer` if this tracer escaped from `vmap`, else None."""
        recording, storage = self._recording, self._storage
        if recording.is_eager and not recording.is_active and storage.node(recording).varies:
            return self.shape, self.dtype, storage.line or user_line()
        return None

    def _pinned(self, error: Callable[[Line], errors.CompileError] = errors.escape) -> Any:
        """Pin and return the concrete value, for a use that the graph cannot express."""
        if not self._recording.is_active:
            return self._release()
        self._recording.pin_sources(self._node(), error)
        return self._value

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if has_owner(map(type, inputs)):
            return NotImplemented
        return self._recording.call_ufunc(ufunc, method, inputs, kwargs)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """Trace `cupy_array * tracer`. CuPy takes a tracer for an ndarray, and does not defer."""
        ufunc = gpu.numpy_ufunc(kernel)
        if ufunc is None or len(args) != ufunc.nin or kwargs.pop("out", None) is not None:
            raise TypeError(f"this call of CuPy's kernel {kernel.name} cannot be traced")
        return self.__array_ufunc__(ufunc, "__call__", *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if has_owner(types):
            return NotImplemented
        return self._recording.call_function(function, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self._recording.namespace

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = numpy.array(self._pinned(), dtype, copy=copy)
        self._storage.is_lent |= array.base is not None
        return array

    def __getitem__(self, index: Any) -> Any:
        if self._gpu is not None and isinstance(self._value, numpy.ndarray):
            parts = index if type(index) is tuple else (index,)
            if all(type(part) is int for part in parts):  # in CuPy, one element is a view too
                index = (*parts, ...)
        return self._recording.call_function(operator.getitem, (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        self._recording.call_function(operator.setitem, (self, index, value), {})

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(numpy.any(self == value))

    def __hash__(self) -> int:
        hash(self._value)  # raises unless the value is a scalar
        return hash(self._pinned())

    def __bool__(self) -> bool:
        bool(self._value)  # NumPy's own error comes first
        return bool(self._pinned(errors.branch))

    def __index__(self) -> int:
        operator.index(self._value)
        return operator.index(self._pinned())

    def _shown(self) -> Any:
        recording = self._recording
        if recording.is_active and self._node().varies:
            if recording.is_eager or recording.is_of_one_example(self._node()):
                return self  # under `vmap`, a tracer has no single value
            recording.abandon("turns an array into text", is_lasting=True)
        return self._pinned() if recording.is_active or recording.is_abandoned else self

    def __repr__(self) -> str:
        shown = self._shown()
        return f"<traced {self.dtype}{list(self.shape)}>" if shown is self else repr(shown)

    def __str__(self) -> str:
        self._shown()
        return str(self._pinned())

    def __format__(self, specification: str) -> str:
        self._shown()
        return format(self._pinned(), specification)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K") if self._as_escaped() is None else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a tracer that escaped `vmap` as None, so that a link holding one can be saved."""
        if self._as_escaped() is not None:
            return type(None), ()
        return self._pinned().__reduce_ex__(protocol)

    # ndarray's attributes and methods

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @shape.setter
    def shape(self, _: object) -> None:
        self._recording.fail(errors.unsupported(user_line(), "an assignment to an array's `shape`"))

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    def __getattr__(self, name: str) -> Any:
        if name == "get" and self._gpu is not None:
            return lambda: self._sent(None)
        if name == "device" and self._gpu is not None:
            return GpuDevice(self._gpu).device
        if name in ("ndim", "size", "itemsize", "nbytes", "device"):
            return getattr(self._value, name)
        if name.startswith("__") or not hasattr(self._value, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        if name == "flags":
            return self._flags()
        if name in ("T", "mT", "real", "imag"):
            return self._recording.call_function(getattr, (self, name), {})
        if name in _SAME_AS_FUNCTION:
            return lambda *args, **kwargs: _SAME_AS_FUNCTION[name](self, *args, **kwargs)
        if not self._recording.is_active:
            return getattr(self._release(), name)
        if name == "strides":
            self._storage.rely_on_order(self._recording, user_line())
            return self._value.strides
        if name in ("item", "tolist", "tobytes"):
            return getattr(self._pinned(), name)
        return self._recording.fail(errors.unsupported(user_line(), f"an array's `{name}`"))

    def _flags(self) -> Any:
        """The array's `flags`, pinned for an input since they may differ in the next call.

        Library code needs no pin, because none of its results depend on flags.
        """
        recording, source = self._recording, self._storage.source
        is_ours = str(sys._getframe(2).f_globals.get("__name__")).startswith("catenary.")
        if is_ours or source is None or self._view is not None or self._gpu is not None:
            return self._concrete().flags
        if recording.is_active:
            recording.compute(_FLAGS, recording.number(source.register))._pinned()
        return self._original.flags

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        return self._recording.call_function(astype, (self, dtype, *args), kwargs)

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> Any:
        return numpy.clip(self, min, max, out=out, **kwargs)

    def conjugate(self) -> Any:
        return self  # the same array, unlike the ufunc's result

    conj = conjugate

    def copy(self, order: str = "C") -> Any:
        return self.astype(self._value.dtype, order=order)

    def fill(self, value: Any) -> None:
        self[...] = value

    def flatten(self, order: Any = "C") -> Any:
        return numpy.ravel(self, order).copy()

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return numpy.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return numpy.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def view(self, *args: Any, **kwargs: Any) -> Any:
        if not self._recording.is_active:
            return self._release().view(*args, **kwargs)
        return self._recording.call_function(numpy.ndarray.view, (self, *args), kwargs)


def astype(x: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
    return x.astype(dtype, *args, **kwargs)


#: Array methods that equal the NumPy function of the same name. The functions are looked up once,
#: since patching `numpy.sum` does not change `ndarray.sum`.
_SAME_AS_FUNCTION = {
    name: getattr(numpy, name)
    for name in """all any argmax argmin argsort cumprod cumsum diagonal dot max mean min nonzero
    prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var""".split()
}


def _gives_way(other: Any) -> bool:
    """Whether ndarray's operators would defer to `other`, as they do to a Variable."""
    priority = getattr(type(other), "__array_priority__", None)
    refuses = getattr(type(other), "__array_ufunc__", True) is None
    return refuses or (isinstance(priority, int | float) and priority > Tracer.__array_priority__)


def _binary(name: str) -> Any:
    def method(self: Tracer, other: Any) -> Any:
        if _gives_way(other):
            return NotImplemented
        is_scalar: bool = numpy.isscalar(self)
        if name in ("mul", "rmul") and isinstance(other, list | tuple) and is_scalar:
            return other * self._pinned()  # a NumPy integer repeats a sequence
        if name == "pow" and type(other) is int and other == 2 and self.ndim:
            return numpy.square(self)  # as ndarray does; for booleans the dtypes differ
        return getattr(_Operators, f"__{name}__")(self, other)

    return method


def _in_place(name: str) -> Any:
    def method(self: Tracer, other: Any) -> Any:
        is_array = isinstance(self._value, numpy.ndarray)  # NumPy's scalars are immutable
        if not is_array or _gives_way(other):
            return NotImplemented
        getattr(_Operators, f"__i{name}__")(self, other)
        return self

    return method


def _conversion(function: Callable[..., Any]) -> Any:
    return lambda self, *args: function(self._pinned(), *args)


for _name in "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split():
    setattr(Tracer, f"__{_name}__", _binary(_name))
    setattr(Tracer, f"__i{_name}__", _in_place(_name))
Tracer.__rmul__ = _binary("rmul")  # type: ignore[method-assign]
for _function in float, int, complex, round:
    setattr(Tracer, f"__{_function.__name__}__", _conversion(_function))
