"""The function table on a device: each row's value and derivatives, as flat lists of arrays."""

import importlib.util
import inspect
import sys
import types
from unittest import mock

import numpy as np

import catenary as ct
import catenary.functions as F
from catenary._src.base.arrays import is_array
from catenary._src.compiler.capture.observation import purity

# A machine with a GPU need not have mpmath. Only the rows' references use it, and none runs here.
if lacks_mpmath := importlib.util.find_spec("mpmath") is None:
    sys.modules["mpmath"] = mock.MagicMock()

from tests.functions.table import TABLE
from tests.functions.test_table import TOLERANCES, direction, phases, point, several

if lacks_mpmath:
    del sys.modules["mpmath"]

#: Arguments that are settings, though they may be given as arrays.
SETTINGS = {"indices_or_sections", "pad_width", "constant_values", "repeats"}


def _row(case):
    """A row without its reference, which a compiled step would look through for state."""
    parts = inspect.getclosurevars(case.call).nonlocals
    plain = {name: vars(case)[name] for name in ("name", "shapes", "domains", "differentiable")}
    return types.SimpleNamespace(
        call=parts["call"] or case.function, options=parts["options"], **plain
    )


ROWS = [*map(_row, TABLE)]


def sending(function, device):
    """`function`, for rows that hand it NumPy arrays of their own, such as labels."""

    def send(x):
        if type(x) in (list, tuple):
            return type(x)(map(send, x))
        return device.send(x) if is_array(x) else x

    def call(*args, **kwargs):
        names = [*inspect.signature(function).parameters, *[None] * len(args)]
        args = [x if name in SETTINGS else send(x) for x, name in zip(args, names, strict=False)]
        return function(*args, **{k: x if k in SETTINGS else send(x) for k, x in kwargs.items()})

    return call


def send_constants(patch, device):
    # A step that looks at the stack stays eager. `_for_rows` only asks which module has called it.
    patch.setitem(purity._IS_PURE, "sys._getframe", True)
    for name in F.__all__:
        if inspect.isfunction(function := getattr(F, name)):
            patch.setattr(F, name, sending(function, device))
    for case in ROWS:  # a row may have been handed the function itself
        for cell in getattr(case.call, "__closure__", None) or ():
            if (
                case.call.__module__.startswith("tests.")
                and getattr(cell.cell_contents, "__name__", None) in F.__all__
            ):
                patch.setattr(cell, "cell_contents", sending(cell.cell_contents, device))
    for name in "add", "sub", "mul", "truediv", "pow":
        for method in f"__{name}__", f"__r{name}__":
            patch.setattr(ct.Variable, method, _for_rows(getattr(ct.Variable, method), device))


def _for_rows(method, device):
    """The library's own arithmetic gets no such help."""

    def call(x, other):
        is_ours = (
            sys._getframe(1)
            .f_globals["__name__"]
            .startswith(("tests.", "catenary._src.functions.numpy_protocol.numpy_rules"))
        )
        return method(x, device.send(other) if is_ours and is_array(other) else other)

    return call


def derivatives(case, arrays, orders):
    """The outputs, and the gradients of each order, of the objective in test_table.py."""
    device, xs = ct.backend.get_device_from_array(*arrays), [ct.Variable(x) for x in arrays]
    ys = several(sending(case.call, device)(*xs, **case.options))
    found = [y.array for y in ys]
    if case.differentiable:
        terms = [F.sin(y + device.send(phases(i, y.shape))) for i, y in enumerate(ys)]
        for _ in range(orders):
            gradients = ct.grad([F.add(*map(F.sum, terms))], xs, enable_double_backprop=True)
            terms = [g * device.send(v) for g, v in zip(gradients, direction(case), strict=True)]
            found += [g.array for g in gradients]
    return found


def inputs(case, dtype, device, seed=1):
    return [device.send(x.astype(dtype)) for x in point(case, seed)]


def assert_match(found, expected, device, dtype, what):
    """Relative to the largest element of each array."""
    for y, reference in zip(found, expected, strict=True):
        assert ct.backend.get_device_from_array(y) == device, what
        assert (y.shape, y.dtype) == (reference.shape, reference.dtype), what
        bound = TOLERANCES[dtype] * max(1, float(abs(reference).max(initial=0)))
        np.testing.assert_allclose(ct.cuda.to_cpu(y), reference, 0, bound, err_msg=what)
