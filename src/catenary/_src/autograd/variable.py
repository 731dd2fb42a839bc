"""`Variable`, the array that records the functions applied to it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy

from catenary._src.autograd.variable_node import VariableNode, Writer
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, Shape, force_array, get_array_module
from catenary._src.base.config import no_backprop_mode
from catenary._src.base.copy_on_write import before_write, note_result
from catenary._src.base.devices import (
    CPU,
    Device,
    check_devices,
    get_device,
    get_device_from_array,
    get_gpu,
)
from catenary._src.base.dtypes import at_least_single, carries_gradient, is_half
from catenary._src.base.tracing_hooks import tracing
from catenary._src.base.tracing_hooks.tracing import StateOwner, Traced

if TYPE_CHECKING:
    from catenary._src.autograd.function_node import FunctionNode


_new = object.__new__


_USER, _OWNER = Writer.USER, Writer.OWNER


class Variable(StateOwner):
    """An array that records the functions applied to it, so that they can be differentiated.

    Args:
        data: A NumPy or CuPy array, which is not copied. None leaves the Variable without a value.
        name: A name for error messages and drawn graphs.
        grad: The initial gradient, with the shape and dtype of `data`.
        requires_grad: Whether backward passes compute a gradient for this Variable. The default is
            False for integers and booleans, and True otherwise. A pass raises if it reaches a dtype
            that cannot be differentiated, such as complex.

    Attributes:
        node: This Variable's node in the graph. The node does not keep the array alive.

    >>> x = Variable(numpy.array([1.0, 2.0]))
    >>> (x * x)[1].backward()
    >>> x.grad
    array([0., 4.])
    """

    __slots__ = ("__dict__", "__weakref__", "_array", "_grad", "_loss_scale", "name", "node")

    # Makes `tracer + variable` call our `__radd__`. NumPy's own arrays use `__array_ufunc__`.
    __array_priority__ = 200
    _writer = Writer.USER

    def __init__(
        self,
        data: Array | None = None,
        *,
        name: str | None = None,
        grad: Array | None = None,
        requires_grad: bool | None = None,
    ) -> None:
        data = _checked_array(data, "a Variable's data")
        differentiable = data is None or carries_gradient(data.dtype)
        if requires_grad and not differentiable:
            raise TypeError(f"only floating-point Variables can require a gradient: {data.dtype}")
        self._array: Array = data
        self._grad: Variable | None = None
        self._loss_scale: float | None = None
        requires_grad = differentiable and requires_grad is not False
        self.node = VariableNode(self, data, requires_grad, self._writer)
        self.name = name
        if grad is not None:
            self.grad = grad

    @property
    def array(self) -> Array:
        """The value as an array, or None in a Parameter that is not initialised yet.

        `data` is another name for this property. The graph does not see a write into the array, so
        use `copydata` or assign a new array while a graph is still to be differentiated.
        """
        if self.node.writer is None:
            note_result(self._array)
        return self._array

    @array.setter
    def array(self, array: Array | None) -> None:
        array, node = _checked_array(array, "a Variable's data"), self.node
        if array is not self._array:  # `x.array *= 2` assigns the array that is already there
            self._array, node.writer = array, self._writer
        if array is not None:
            node.shape, node.dtype = array.shape, array.dtype

    data = array

    @property
    def grad(self) -> Array:
        """The gradient as an array, or None."""
        if (grad := self._grad) is None:
            return None
        if grad.node.writer is _OWNER:  # as in `grad_var`, which is too slow to call here
            grad.node.writer = _USER
        return grad._array

    @grad.setter
    def grad(self, grad: Array | None) -> None:
        if grad is not self.grad:  # `x.grad *= 2` assigns the array that is already there
            self.grad_var = None if grad is None else Variable(_checked_array(grad, "a gradient"))

    @property
    def grad_var(self) -> Variable | None:
        """The gradient as a Variable, which has a graph after a double-backprop pass."""
        if (grad := self._grad) is not None and grad.node.writer is _OWNER:
            grad.node.writer = _USER
        return grad

    @grad_var.setter
    def grad_var(self, grad: Variable | None) -> None:
        if grad is not None and self._array is not None:
            what = f"the gradient of {self.name or 'a Variable'}"
            check_gradient(self.node, grad, what)
            check_devices(what, [self._array, grad._array])
        self._grad = grad
        if grad is None:
            self._loss_scale = None

    @property
    def creator(self) -> Any:
        """The `FunctionNode` or old-style `Function` that computed this Variable, if any."""
        return self.node.creator

    @creator.setter
    def creator(self, creator: Any) -> None:
        self.unchain() if creator is None else self.set_creator(creator)

    @property
    def creator_node(self) -> FunctionNode | None:
        """The node that computed this Variable, or None for a leaf."""
        return self.node.creator_node

    @creator_node.setter
    def creator_node(self, node: FunctionNode | None) -> None:
        self.unchain() if node is None else self.set_creator_node(node)

    @property
    def rank(self) -> int:
        """The length of the longest chain of functions that leads to this Variable."""
        return self.node.rank

    @property
    def label(self) -> str:
        """The shape and the dtype, as text."""
        return self.node.label

    @property
    def requires_grad(self) -> bool:
        """Whether a backward pass gives this Variable a gradient.

        The flag can be set, except to False on the result of a function. A function that was
        applied while the flag was False treats the Variable as a constant. Setting False on a
        `Parameter` also freezes it.
        """
        return self.node.requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        if not isinstance(flag, bool | numpy.bool_):
            raise TypeError(f"requires_grad must be True or False, not {flag!r}")
        old, array = self.node, self._array
        if flag == old.requires_grad:
            return
        if flag and array is not None and not carries_gradient(array.dtype):
            raise TypeError(f"only floating-point Variables can require a gradient: {array.dtype}")
        if not flag and old.creator_node is not None:
            raise RuntimeError(
                f"requires_grad cannot be turned off on the result of {old.creator_node.label}. "
                "To stop the gradient there, pass on its `array`."
            )
        # A function retains nothing for a constant's gradient, so a constant's node must stay one.
        # Turning the flag off makes a new node, and turning it on restores the old node.
        writer = old.writer if old.creator_node is None else old.writer or self._writer
        node = VariableNode(self, array, bool(flag), writer)
        if not flag:
            old.requires_grad, node._suspended = False, old
        elif hasattr(old, "_suspended"):
            node = old._suspended
            node.requires_grad, node.writer = True, writer
            node.shape, node.dtype = old.shape, old.dtype
        self.node = node

    @property
    def shape(self) -> Shape:
        """The lengths of the array's axes."""
        return self._array.shape

    @property
    def dtype(self) -> numpy.dtype[Any]:
        """The type of the array's elements."""
        return self._array.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._array.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._array.size

    @property
    def xp(self) -> Any:
        """The array module of the value."""
        return get_array_module(self._array)

    @property
    def device(self) -> Device:
        """The device that holds the value."""
        return get_device_from_array(self._array)

    def to_device(self, device: Any) -> None:
        """Move the value and the gradient to a device, in place.

        Args:
            device: Anything that `get_device` accepts, such as -1 for the CPU or 0 for a GPU.
        """
        move(get_device(device), [self])

    def _arrays(self) -> list[Array]:
        """List the arrays that move to a device with this Variable."""
        return [self._array, *([] if self._grad is None else self._grad._arrays())]

    def _move_arrays(self, device: Device, sent: Callable[[Array], Array]) -> None:
        """Replace each of `_arrays` by its copy on `device`."""
        self._array = sent(self._array)
        if self._grad is not None:
            self._grad._move_arrays(device, sent)

    def to_cpu(self) -> None:
        """Move the value and the gradient to the CPU."""
        self.to_device(CPU)

    def to_gpu(self, device: Any = None) -> None:
        """Move the value and the gradient to a GPU, in place.

        Args:
            device: Anything that `get_device` accepts. The default is the current GPU.
        """
        self.to_device(get_gpu(device))

    def item(self) -> Any:
        """The value of a one-element Variable, as a Python number."""
        return self._array.item()

    def cleargrad(self) -> None:
        """Set the gradient to None."""
        self._grad = self._loss_scale = None

    def zerograd(self) -> None:
        """Set the gradient to zeros."""
        self._grad, self._loss_scale = Variable(self.xp.zeros_like(self._array)), None

    def copydata(self, var: Variable) -> None:
        """Overwrite the value with that of another Variable. Existing graphs keep the old value.

        Args:
            var: A Variable of the same shape, on any device. If either of the two is an
                uninitialised `Parameter`, it is first initialised to the shape of the other.
        """
        if var._array is not None or self._array is not None:
            self._match_shape(var)
            self._array_to_overwrite()[...] = self.device.send(var._array)

    def _array_to_overwrite(self) -> Array:
        """Return the array for writing, after making sure that no graph reads its memory."""
        if self.node.writer is None:
            self.array = self._array.copy()  # nothing lists the nodes that retain a result
        before_write(self._array)
        return self._array

    def addgrad(self, var: Variable) -> None:
        """Add the gradient of another Variable to this one's. A missing gradient counts as zero.

        Args:
            var: A Variable of the same shape, on any device.
        """
        if var._grad is None:
            return
        if self._array is None:
            self.cleargrad()
        self._match_shape(var)
        addend = self.device.send(var.grad).astype(self.dtype)
        if self._grad is None:
            self.grad, self._loss_scale = addend, var._loss_scale
            return
        with no_backprop_mode():
            gradient, held, self._loss_scale = to_common_scale(
                wrap(addend), var._loss_scale, self._grad, self._loss_scale
            )
            self._grad = _backward_module().stored_sum(self.node, held, gradient, [])

    def _match_shape(self, other: Variable) -> None:
        for empty, full in (self, other), (other, self):
            if empty._array is None:
                if not hasattr(empty, "initialize"):
                    raise ValueError(f"{empty.name or 'a Variable'} has no array")
                empty.initialize(full.shape)
        if self.shape != other.shape:
            raise ValueError(f"the shapes {self.shape} and {other.shape} differ")

    def backward(
        self,
        retain_grad: bool = False,
        enable_double_backprop: bool = False,
        loss_scale: float | None = None,
    ) -> None:
        """Add the gradient of this Variable to `grad` of each leaf that it was computed from.

        The pass starts from `self.grad`, or from 1 for a Variable of one element.

        Args:
            retain_grad: Also store the gradients of intermediate Variables.
            enable_double_backprop: Record a graph, so that `grad_var` can be differentiated.
            loss_scale: Start from this number in place of 1, to keep small float16 gradients from
                rounding to zero. Optimizers divide the scale out again.

        Raises:
            ValueError: The Variable has several elements and no `grad` to start from.

        >>> x = Variable(numpy.array(3.0))
        >>> (x * x).backward()
        >>> (x * 4).backward()  # gradients add up until `cleargrad`
        >>> x.grad
        array(10.)
        """
        _backward_module().backward_from(self, retain_grad, enable_double_backprop, loss_scale)

    def unchain(self) -> None:
        """Forget the creator, so that backward passes stop here."""
        self.node.creator_node = None

    def set_creator(self, gen_func: Any) -> None:
        """Undo `unchain`. `gen_func` must be the `creator` that this Variable had."""
        self.set_creator_node(getattr(gen_func, "_live_adapter", lambda: gen_func)())

    def set_creator_node(self, fnode: FunctionNode) -> None:
        """Undo `unchain`. `fnode` must be the `creator_node` that this Variable had."""
        if not any(output() is self.node for output in getattr(fnode, "outputs", ())):
            raise ValueError(
                "that function's node did not compute this Variable, or has left the graph. To put "
                "a function behind a value, apply a FunctionNode whose forward returns the value."
            )
        self.node.creator_node = fnode

    def unchain_backward(self) -> None:
        """Take apart the whole graph behind this Variable, as truncated backpropagation needs."""
        pending = [self.node]
        while pending:
            creator = pending.pop().creator_node
            if creator is not None:
                pending.extend(creator.inputs)
                creator.unchain()

    def __len__(self) -> int:
        return len(self._array)

    def __bool__(self) -> bool:
        raise TypeError("a Variable has no truth value: test its `array`, or use F.where")

    def __repr__(self) -> str:
        prefix = f"variable {self.name}(" if self.name else "variable("
        shown = tracing.shown(self._array)
        array = gpu.to_host(shown)
        if array.__class__ is numpy.ndarray and not isinstance(array, Traced):
            return f"{prefix}{numpy.array2string(array, separator=', ', prefix=prefix)})"
        return f"{prefix}{shown!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles hold the value and the gradient, but no graph."""
        own = {"data": self.array, "name": self.name, "grad": self.grad}
        own["requires_grad"] = self.requires_grad
        return {"init": own, "attributes": vars(self), "loss_scale": self._loss_scale}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Variable.__init__(self, **state["init"])
        vars(self).update(state["attributes"])
        self._loss_scale = state.get("loss_scale")

    if TYPE_CHECKING:  # `catenary.functions` supplies these
        T: Variable

        def __add__(self, other: Any) -> Variable: ...
        def __radd__(self, other: Any) -> Variable: ...
        def __sub__(self, other: Any) -> Variable: ...
        def __rsub__(self, other: Any) -> Variable: ...
        def __mul__(self, other: Any) -> Variable: ...
        def __rmul__(self, other: Any) -> Variable: ...
        def __truediv__(self, other: Any) -> Variable: ...
        def __rtruediv__(self, other: Any) -> Variable: ...
        def __pow__(self, other: Any) -> Variable: ...
        def __rpow__(self, other: Any) -> Variable: ...
        def __matmul__(self, other: Any) -> Variable: ...
        def __rmatmul__(self, other: Any) -> Variable: ...
        def __floordiv__(self, other: Any) -> Variable: ...
        def __rfloordiv__(self, other: Any) -> Variable: ...
        def __iter__(self) -> Iterator[Variable]: ...
        def __neg__(self) -> Variable: ...
        def __abs__(self) -> Variable: ...
        def __getitem__(self, index: Any) -> Variable: ...
        def reshape(self, *shape: Any) -> Variable: ...
        def transpose(self, *axes: Any) -> Variable: ...
        def __float__(self) -> float: ...
        def __int__(self) -> int: ...
        def sum(
            self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
        ) -> Variable: ...
        def mean(
            self,
            axis: Any = None,
            dtype: Any = None,
            *,
            weights: Any = None,
            keepdims: bool = False,
        ) -> Variable: ...


@functools.cache
def _backward_module() -> Any:
    """Import the module of backward passes on first use, since that module imports this one."""
    from catenary._src.autograd.reverse import backward

    return backward


def wrap(
    array: Array,
    requires_grad: bool = False,
    node: VariableNode | None = None,
    writer: Writer | None = _USER,
) -> Variable:
    """Make a Variable without checking the array, with a new graph node unless `node` is given."""
    variable = _new(Variable)
    variable._array = array
    variable._grad = variable._loss_scale = variable.name = None
    if node is None:  # `VariableNode.__init__`, less the cost of two calls for each operation
        node = _new(VariableNode)
        node._variable, node.creator_node, node.writer = weakref.ref(variable), None, writer
        node.shape, node.dtype = array.shape, array.dtype
        node.requires_grad = requires_grad
    variable.node = node
    return variable


def to_common_scale(
    a: Variable, a_scale: float | None, b: Any, b_scale: float | None
) -> tuple[Variable, Any, float | None]:
    """Bring two gradients to one loss scale, and return them with that scale.

    The common scale is `b_scale`. In float16 it is the larger of the two, since an overflow is
    noticed and an underflow is not.
    """
    if a_scale is b_scale or a_scale == b_scale:
        return a, b, b_scale
    if is_half(a.dtype) and (a_scale or 1) > (b_scale or 1):
        return a, b if b is None else _times(b, (a_scale or 1) / (b_scale or 1)), a_scale
    return _times(a, (b_scale or 1) / (a_scale or 1)), b, b_scale


def _times(gradient: Variable, factor: float) -> Variable:
    """Multiply a gradient by a factor that may itself be too large for float16."""
    if gradient.creator_node is not None:
        return gradient * factor
    array = gradient._array
    return wrap(force_array(array.astype(at_least_single(array.dtype)) * factor, array.dtype))


def move(
    device: Device, variables: Sequence[Variable], others: Sequence[Array] = ()
) -> list[Array]:
    """Move all the Variables to a device, or none if memory runs out. Shared arrays stay shared.

    Returns:
        `others`, on the device too.
    """
    arrays = {id(x): x for x in (*(x for v in variables for x in v._arrays()), *others)}
    copies = dict(zip(arrays, device.send(list(arrays.values())), strict=True))
    for variable in variables:
        variable._move_arrays(device, lambda x: copies.get(id(x), x))
    return [copies[id(x)] for x in others]


def as_variable(obj: Variable | Array) -> Variable:
    """Wrap an array as a constant, for code that takes both arrays and Variables.

    Args:
        obj: A Variable, or a NumPy or CuPy array.

    Returns:
        `obj` itself if it is a Variable. Otherwise a Variable that shares the array's memory and
        requires no gradient.
    """
    return obj if isinstance(obj, Variable) else wrap(_required_array(obj, "a function's input"))


def as_array(obj: Variable | Array) -> Array:
    """Unwrap a Variable, for code that takes both arrays and Variables.

    Args:
        obj: Any value.

    Returns:
        `obj.array` if `obj` is a Variable, and otherwise `obj` itself.
    """
    return obj.array if isinstance(obj, Variable) else obj


def check_gradient(node: VariableNode, grad: Variable, what: str) -> None:
    """Raise unless `grad` has the shape and dtype of the Variable at `node`."""
    if not isinstance(grad, Variable):
        raise TypeError(f"{what} must be a Variable, not {type(grad).__name__}")
    if grad._array.dtype != node.dtype:
        raise TypeError(f"{what} has dtype {grad.dtype}, but the value has {node.dtype}")
    if grad._array.shape != node.shape:
        raise ValueError(f"{what} has shape {grad.shape}, but the value has {node.shape}")


def _checked_array(data: Any, what: str) -> Array:
    return None if data is None else _required_array(data, what)


def _required_array(data: Any, what: str) -> Array:
    if isinstance(data, numpy.ndarray) or gpu.is_gpu_array(data):
        return data
    if isinstance(data, numpy.generic):
        return force_array(data)
    raise TypeError(f"{what} must be a NumPy array, not {data.__class__.__name__}")
