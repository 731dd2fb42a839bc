"""`NDArray`, a mutable handle on a Variable, and `operator`, which registers `nd` functions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from catenary._src.autograd.internals import array_to_overwrite, protect_retained
from catenary._src.autograd.type_check import InvalidType
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.autograd.variable_node import Writer
from catenary._src.base.arrays import Array, Shape, force_array
from catenary._src.base.config import using_config
from catenary._src.base.dtypes import is_floating
from catenary._src.base.tracing_hooks.tracing import StateOwner
from catenary._src.exports import unsupported_names
from catenary.compat._mxnet import modes
from catenary.compat._mxnet.base import Context, MXNetError, cpu, require_cpu

#: The functions of `nd`, by name. Each is also an NDArray method, with the array as first argument.
OPERATORS: dict[str, Callable[..., Any]] = {}


@dataclasses.dataclass(eq=False)
class Attachment(StateOwner):
    """The gradient buffer that `attach_grad` attaches to a Variable.

    Attributes:
        grad: The array that backward passes write to.
        grad_req: 'write' to overwrite `grad`, 'add' to accumulate, or 'null' for no gradient.
        is_fresh: Whether a backward pass has written `grad` since the last update.
    """

    grad: NDArray
    grad_req: str
    is_fresh: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class NDArray(StateOwner):
    """MXNet's array type. It always has at least one axis, so a scalar has the shape `(1,)`."""

    _variable: Variable

    __array_priority__ = 1000
    __hash__ = object.__hash__

    @property
    def shape(self) -> Shape:
        return self._variable.shape

    @property
    def size(self) -> int:
        return self._variable.size

    @property
    def ndim(self) -> int:
        return self._variable.ndim

    @property
    def dtype(self) -> type:
        return self._variable.dtype.type

    @property
    def context(self) -> Context:
        return cpu()

    ctx = context

    @property
    def stype(self) -> str:
        return "default"

    @property
    def T(self) -> NDArray:
        return self.transpose()

    # Conversion to NumPy and Python values

    def asnumpy(self) -> Array:
        """A copy, as a NumPy array."""
        return self._variable.array.copy()

    def asscalar(self) -> Any:
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is not a scalar")
        return self._variable.array.reshape(-1)[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return numpy.array(self._variable.array, dtype)

    def __bool__(self) -> bool:
        return self.size > 0 and bool(self.asscalar())

    def __float__(self) -> float:
        return float(self.asscalar())

    def __int__(self) -> int:
        return int(self.asscalar())

    def __repr__(self) -> str:
        return f"\n{self._variable.array}\n<NDArray {'x'.join(map(str, self.shape))} @cpu(0)>"

    def wait_to_read(self) -> None:
        """Do nothing, since every operation is synchronous."""

    # Copies

    def as_in_context(self, context: Context) -> NDArray:
        require_cpu(context)
        return self

    as_in_ctx = as_in_context

    def as_np_ndarray(self) -> NDArray:
        """Return `self`: this class stands for both `mxnet.nd` and `mxnet.np` arrays."""
        return self

    as_nd_ndarray = as_np_ndarray

    def astype(self, dtype: Any, copy: bool = True) -> NDArray:
        return self if not copy and self._variable.dtype == dtype else self.cast(dtype)

    def copy(self) -> NDArray:
        return self.identity()

    def copyto(self, other: NDArray | Context) -> NDArray:
        if isinstance(other, Context):
            return self.as_in_context(other).copy()
        if other.shape != self.shape:
            raise MXNetError(f"copyto: the shapes {self.shape} and {other.shape} differ")
        other._assign(self.astype(other.dtype))
        return other

    def reshape(self, *shape: Any, **kwargs: Any) -> NDArray:
        if len(shape) == 1 and isinstance(shape[0], list | tuple):
            (shape,) = shape
        return OPERATORS["reshape"](self, shape or kwargs.pop("shape"), **kwargs)

    def transpose(self, *axes: Any, **kwargs: Any) -> NDArray:
        is_spread = len(axes) > 1
        return OPERATORS["transpose"](self, *([axes] if is_spread else axes), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in OPERATORS:
            raise AttributeError(unsupported_names.message(f"NDArray.{name}"))
        return functools.partial(OPERATORS[name], self)

    # Indexing and writing

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[NDArray]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> NDArray:
        return run(lambda x: x[_plain_index(index)], self, may_share=True)

    def __setitem__(self, index: Any, value: Any) -> None:
        variables = [x._variable for x in (self, value) if isinstance(x, NDArray)]
        if modes.is_recording() and any(x.requires_grad for x in variables):
            is_whole = isinstance(index, slice) and index == slice(None)
            if is_whole and isinstance(value, NDArray) and not self._variable.requires_grad:
                value.broadcast_to(self.shape).copyto(self)
                return
            raise MXNetError(
                "assigning to elements cannot be differentiated. Do it outside record(), or build "
                "the array with nd.concat or nd.where."
            )
        index, array = _plain_index(index), array_to_overwrite(self._variable)
        value = value._variable.array if isinstance(value, NDArray) else value
        array[index] = value[0] if numpy.shape(value) == (1,) else value

    def _assign(self, result: NDArray) -> None:
        """Assign `result` to this array: in place, or by rebinding if `result` has a graph."""
        if modes.is_recording() and result._variable.requires_grad:
            if self._attachment is not None:
                raise MXNetError("an array with attach_grad cannot be overwritten inside record()")
            self._variable = result._variable
        else:
            array_to_overwrite(self._variable)[...] = result._variable.array

    # Gradients

    @property
    def _attachment(self) -> Attachment | None:
        return getattr(self._variable, "mxnet_attachment", None)

    @property
    def grad(self) -> NDArray | None:
        return None if self._attachment is None else self._attachment.grad

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> None:
        """Detach this array from its graph, and allocate a `grad` for backward passes to fill."""
        if stype not in (None, "default"):
            raise MXNetError(unsupported_names.message("sparse gradients"))
        self._attach(from_array(self._variable.xp.zeros_like(self._variable.array)), grad_req)

    def _attach(self, grad: NDArray, grad_req: str) -> None:
        if grad_req not in ("write", "add", "null"):
            raise ValueError(f"grad_req is 'write', 'add' or 'null', not {grad_req!r}")
        is_wanted = grad_req != "null" and is_floating(self._variable.dtype)
        self._variable = wrap(self._variable.array, is_wanted, None, Writer.LIBRARY)
        vars(self._variable)["mxnet_attachment"] = Attachment(grad, grad_req)

    def detach(self) -> NDArray:
        """Return an array that shares this memory, but has no graph."""
        return from_array(self._variable.array)

    def backward(
        self, out_grad: NDArray | None = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        from catenary.compat._mxnet.autograd import backward

        backward([self], [out_grad], retain_graph, train_mode)


def from_array(array: Array) -> NDArray:
    return NDArray(wrap(array if array.ndim else force_array(array).reshape(1)))


def _plain_index(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_plain_index, index))
    return index._variable.array.astype(numpy.int64) if isinstance(index, NDArray) else index


def run(
    function: Callable[..., Any],
    *args: Any,
    may_share: bool = False,
    **kwargs: Any,
) -> Any:
    """Call a function of Variables on NDArrays, and wrap its results as NDArrays.

    The call follows MXNet's recording and training modes and, like MXNet, gives no floating-point
    warnings.

    Args:
        function: Takes Variables, and returns a Variable, an array, or a list of those.
        args: The function's arguments. NDArrays are unwrapped to Variables.
        may_share: Allow a result to be a view of an operand. Otherwise such a result is copied.
        kwargs: The function's keyword arguments, unwrapped likewise.
    """
    is_recording = modes.is_recording()
    operands = [x._variable for x in (*args, *kwargs.values()) if isinstance(x, NDArray)]

    def variable(x: Any) -> Any:
        return x._variable if isinstance(x, NDArray) else x

    def finish(y: Any) -> NDArray:
        y = y if isinstance(y, Variable) else wrap(force_array(y))
        y = y if y.ndim else y.reshape(1)
        array = y.array
        if not array.flags.writeable or (
            not may_share and any(numpy.may_share_memory(array, x.array) for x in operands)
        ):
            array = array.copy()
        if not (is_recording and y.requires_grad):
            return from_array(array)
        y = y[...] if any(y is x for x in operands) else y
        y.array = array
        # An NDArray is mutable, but notifies the graph before each write.
        y.node.writer = Writer.LIBRARY
        if y.creator_node is not None and len(y.creator_node.outputs) == 1:
            protect_retained(y.creator_node, [y])
        return NDArray(y)

    with (
        using_config("enable_backprop", is_recording),
        using_config("train", modes.is_training()),
        numpy.errstate(all="ignore"),
    ):
        try:
            result = function(*map(variable, args), **{k: variable(x) for k, x in kwargs.items()})
        except (InvalidType, numpy.exceptions.AxisError) as error:
            raise MXNetError(str(error)) from error
        return [*map(finish, result)] if isinstance(result, list | tuple) else finish(result)


def operator(*names: str, **options: bool) -> Callable[[Callable[..., Any]], Any]:
    """Register a function of Variables in `nd` as `names`, adding the options `out` and `name`."""

    def register(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def call(*args: Any, out: Any = None, name: str | None = None, **kwargs: Any) -> Any:
            result = run(function, *args, **options, **kwargs)
            if out is None:
                return result
            out._assign(result)
            return out

        OPERATORS.update(dict.fromkeys(names, call))
        return function

    return register
