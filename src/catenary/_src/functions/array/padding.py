"""`pad`, a differentiable `numpy.pad`."""

import functools
from typing import Any

import numpy

from catenary._src.autograd.families import Fixed
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import is_integral
from catenary._src.functions.array.indexing import along, scatter
from catenary._src.functions.array.joining import concat
from catenary._src.functions.array.shape import Identity, broadcast_to, swapaxes
from catenary._src.functions.linalg.products import matmul
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.selection import keep
from catenary._src.functions.operands import Operand, constant, typed, variable
from catenary._src.functions.reductions import reduction

#: The option that each mode takes, with its default.
_OPTIONS: dict[str, dict[str, Any]] = {
    "constant": {"constant_values": 0},
    "empty": {},
    "edge": {},
    "wrap": {},
    "reflect": {"reflect_type": "even"},
    "symmetric": {"reflect_type": "even"},
    "linear_ramp": {"end_values": 0},
    "maximum": {"stat_length": None},
    "minimum": {"stat_length": None},
    "mean": {"stat_length": None},
    "median": {"stat_length": None},
}


def pad(x: Operand, pad_width: Any, mode: str, **keywords: Any) -> Variable:
    """Pad an array, as `numpy.pad` does in each of its named modes.

    The gradient of the border flows back to the elements that the border was computed from.

    Args:
        x: Input of any shape. A mode that computes its border, and does not copy or fill it, needs
            floating point.
        pad_width: Width of the border: one integer, a pair `(before, after)` for all axes, or such
            a pair for each axis.
        mode: "constant", "edge", "reflect", "symmetric", "wrap", "linear_ramp", "maximum",
            "minimum", "mean", "median", or "empty", which pads with zeros.
        keywords: The option of the mode, as in NumPy: `constant_values` (default 0), `reflect_type`
            (default "even"), `end_values` (default 0) or `stat_length` (default: the whole axis).

    Returns:
        A Variable that is longer than `x` by `before + after` along each axis.

    Example:
        >>> F.pad(numpy.array([1.0, 2.0, 3.0]), (2, 1), "reflect")
        variable([3., 2., 1., 2., 3., 2.])
    """
    x = variable("pad", x)
    if mode not in _OPTIONS:
        raise ValueError(f"pad: mode must be one of {', '.join(_OPTIONS)}, not {mode!r}")
    if unknown := keywords.keys() - _OPTIONS[mode].keys():
        raise ValueError(f"pad: the mode {mode!r} takes no {', '.join(sorted(unknown))}")
    (option,) = (_OPTIONS[mode] | keywords).values() or (0,)
    if mode == "linear_ramp" or mode in _STATISTICS or keywords.get("reflect_type") == "odd":
        typed("pad", x, role=f"x, whose border the mode {mode!r} computes,")
    widths = _pairs("pad_width", pad_width, x.ndim)
    if not is_integral(widths.dtype):
        raise TypeError(f"pad: pad_width must hold integers, not {pad_width}")
    if (widths < 0).any():
        raise ValueError(f"pad: pad_width must not be negative: {pad_width}")
    if not widths.any():
        return Identity()(x)
    if mode in ("constant", "empty") and numpy.ndim(option) == 0 and option == 0:
        return zero_padded(x, widths.tolist())
    options = _pairs(next(iter(_OPTIONS[mode]), "option"), option, x.ndim)
    for axis, (width, settings) in enumerate(zip(widths.tolist(), options.tolist(), strict=True)):
        if any(width):
            if not x.shape[axis] and mode != "constant":
                raise ValueError(f"pad: the mode {mode!r} cannot extend the empty axis {axis}")
            before, after = _borders(x, axis, width, mode, settings)
            x = concat([before, x, after], axis)
    return x


def zero_padded(x: Variable, widths: list[list[int]]) -> Variable:
    """Pad `x` with zeros. `widths` has a pair `(before, after)` for each axis."""
    spans = [(before, n, after) for n, (before, after) in zip(x.shape, widths, strict=True)]
    inside = tuple([slice(before, before + n) for before, n, _ in spans])
    return scatter(x, inside, tuple(map(sum, spans)))


def _pairs(name: str, value: Any, ndim: int) -> Array:
    try:
        return numpy.broadcast_to(numpy.asarray(value), (ndim, 2))
    except ValueError:
        raise ValueError(f"pad: {name}, {value}, gives no pair for each of {ndim} axes") from None


def _borders(
    x: Variable, axis: int, width: list[int], mode: Any, settings: list[Any]
) -> list[Variable]:
    """Return the two borders that go before and after `x` along `axis`."""
    n = x.shape[axis]
    sides = [slice(width[0]), slice(width[0] + n, None)]
    shapes = [(*x.shape[:axis], length, *x.shape[axis + 1 :]) for length in width]
    if mode == "constant":
        values = [constant(value, x) for value in settings]
    elif mode == "linear_ramp":
        rising, falling = (numpy.arange(w).reshape(-1, *[1] * (x.ndim - axis - 1)) for w in width)
        shares = rising / max(width[0], 1), falling[::-1] / max(width[1], 1)
        edges = along(x, axis, slice(1)), along(x, axis, slice(n - 1, n))
        values = [
            edge * constant(share, x) + constant(end * (1 - share), x)
            for edge, share, end in zip(edges, shares, settings, strict=True)
        ]
    elif mode in _STATISTICS:
        first, last = (n if length is None else min(round(length), n) for length in settings)
        if min(first, last) < 1:
            raise ValueError(f"pad: stat_length must be positive, not {settings}")
        windows = along(x, axis, slice(first)), along(x, axis, slice(n - last, n))
        values = [_STATISTICS[mode](window, axis) for window in windows]
    elif settings[0] == "odd":
        weights = numpy.pad(numpy.eye(n), (width, (0, 0)), mode, reflect_type="odd")
        rows = swapaxes(x, axis, -1)
        products = [matmul(rows, constant(weights[side], x), transb=True) for side in sides]
        values = [swapaxes(product, axis, -1) for product in products]
    elif settings[0] in ("even", 0):
        sources = numpy.pad(numpy.arange(n), width, mode)
        values = [along(x, axis, sources[side]) for side in sides]
    else:
        raise ValueError(f"pad: reflect_type must be 'even' or 'odd', not {settings[0]!r}")
    return [broadcast_to(value, shape) for value, shape in zip(values, shapes, strict=True)]


def _median(x: Variable, axis: int) -> Variable:
    n = x.shape[axis]

    def find_middle(x: Array) -> Array:
        ranks = numpy.argsort(numpy.argsort(x, axis), axis)
        return (ranks == n // 2) | (ranks == (n - 1) // 2) | (x != x)

    middle = keep(Fixed(find_middle)(x), widened(x)) / (2 - n % 2)
    return as_dtype(reduction.summed(middle, (axis,), keepdims=True), x.dtype)


_STATISTICS: dict[str, Any] = {
    "maximum": functools.partial(reduction.max, keepdims=True),
    "minimum": functools.partial(reduction.min, keepdims=True),
    "mean": functools.partial(reduction.mean, keepdims=True),
    "median": _median,
}
