"""The protocol methods of `Variable`: NumPy dispatch, DLPack and conversion to Python numbers.

`_operators.install` attaches them. `numpy_rules.py` implements each supported NumPy function.
"""

import dis
import functools
import inspect
import numbers
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, is_writeable
from catenary._src.functions.array.shape import distinct_from

_ADVICE = "Use catenary.functions, or pass the Variable's `array` if no gradient should flow"
#: NumPy keywords that can be ignored when they have these default values.
_NO_OP = {"out": None, "dtype": None, "order": "C", "where": True, "subok": False}


@functools.cache
def _rules() -> Any:
    """Import `_numpy_rules` lazily, because it imports all of `catenary.functions`."""
    from catenary._src.functions.numpy_protocol import numpy_rules

    return numpy_rules


def _name(function: Any) -> str:
    module = getattr(function, "__module__", None)
    if module is None and getattr(numpy, function.__name__, None) is function:
        module = "numpy"
    return f"{module}.{function.__name__}" if module else f"the ufunc {function.__name__}"


def _refusal(what: str) -> TypeError:
    return TypeError(f"{what} is not differentiated, so it takes no Variables. {_ADVICE}")


def _conversion_error() -> TypeError:
    return TypeError(
        "A conversion to a plain array, as by numpy.asarray or numpy.array, would drop a "
        "Variable's graph. Use its `array` for that. Join a list of them with numpy.stack"
    )


def _nondefault(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in kwargs.items()
        if not (key in _NO_OP and type(value) is type(_NO_OP[key]) and value == _NO_OP[key])
    }


def _array_ufunc(self: Variable, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    rule = _rules().rule_for(ufunc)
    if rule is None or method != "__call__":
        raise _refusal(_name(ufunc) if method == "__call__" else f"{_name(ufunc)}.{method}")
    # `array += variable` passes `out`. Ignore it, so the statement rebinds the name, as in Chainer.
    if kwargs and _instruction(sys._getframe(1)) != "BINARY_OP" and (asked := _nondefault(kwargs)):
        raise _refusal(f"{_name(ufunc)} with `{next(iter(asked))}`")
    result = rule(*[_rules().as_operand(ufunc.__name__, x) for x in inputs])
    return _with_own_nodes(result, inputs)


def _instruction(caller: types.FrameType) -> str:
    """Return the caller's current bytecode operation, which NumPy's arguments do not reveal."""
    return dis.opname[caller.f_code.co_code[caller.f_lasti]]


def _array_function(self: Variable, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    rule = _rules().rule_for(function)
    if rule is None:
        raise _refusal(_name(function))
    kwargs = _nondefault(kwargs)
    try:
        result = rule(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(rule).bind(*args, **kwargs)
        except TypeError as error:
            raise _refusal(f"{_name(function)} with these arguments ({error})") from None
        raise
    return _with_own_nodes(result, [*args, *kwargs.values()])


def _with_own_nodes(result: Any, arguments: Sequence[Any]) -> Any:
    if isinstance(result, list | tuple):
        return type(result)([_with_own_nodes(item, arguments) for item in result])
    return distinct_from(result, *arguments) if isinstance(result, Variable) else result


def _array(self: Variable, dtype: Any = None, copy: bool | None = None) -> Array:
    """Implement `__array__`: return an object array of 0-d Variables, which keep their graph.

    Chainer programs rely on this. NumPy does not dispatch on a list, so `numpy.sum([loss1, loss2])`
    calls this method on each item. Any conversion that would drop the graph raises.
    """
    if numpy.dtype(dtype) != object and not (dtype is None and self.size == 1):
        raise _conversion_error()
    items = numpy.empty(self.size, object)
    for index, item in enumerate(self.reshape(-1) if self.ndim else [self]):
        items[index] = item
    return items.reshape(self.shape)


def _number(self: Variable) -> Any:
    if self._array is None:
        raise ValueError(f"{self.name or 'the Variable'} is not initialised")
    if self.size != 1:
        raise TypeError(f"only a Variable of one element is a number, not one of {self.shape}")
    return self.item()


def _float(self: Variable) -> float:
    caller = sys._getframe(1)
    # Refuse implicit conversions, which would silently drop the graph: `numpy.mean([loss1, loss2])`
    # calls `float` on the sum, and so does `array[0] = loss`.
    in_numpy = str(caller.f_globals.get("__name__")).startswith("numpy.")
    if in_numpy or _instruction(caller) == "STORE_SUBSCR":
        raise _conversion_error()
    return float(_number(self))


def _format(self: Variable, specification: str) -> str:
    return format(_number(self), specification) if specification else str(self)


def _equality(self: Variable, other: Any) -> Any:
    """Implement `==` and `!=` by identity, but refuse a comparison with a number.

    Otherwise `numpy.where(v != 0, a, b)` would silently always give `a`.
    """
    if isinstance(other, numbers.Number):
        raise TypeError("a Variable cannot be compared with a number: compare its `array`")
    return NotImplemented


def _dlpack(self: Variable, **options: Any) -> Any:
    """Export the array by DLPack, as a copy if the consumer could not safely share its memory."""
    array = _exported(self)
    # PyTorch aborts the process on a negative stride. DLPack before 1.0 has no read-only flag.
    is_reversed = any(step < 0 for step in array.strides)
    has_flags = (options.get("max_version") or (0,))[0] >= 1
    if is_reversed or not (has_flags or is_writeable(array)):
        if options.get("copy") is False:
            raise BufferError("a reversed or read-only array can only be exported as a copy")
        array = array.copy()
    return array.__dlpack__(**options)


def _exported(self: Variable) -> Array:
    if self._array is None:
        raise BufferError(f"{self.name or 'the Variable'} is not initialised")
    return self.array


MEMBERS = {
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
    "__array__": _array,
    "__float__": _float,
    "__int__": lambda self: int(_number(self)),
    "__format__": _format,
    "__eq__": _equality,
    "__ne__": _equality,
    "__dlpack__": _dlpack,
    "__dlpack_device__": lambda self: _exported(self).__dlpack_device__(),
}
