"""Helpers that attach derivatives to a value that was computed outside the graph."""

from collections.abc import Iterable

from catenary._src.autograd.families import Elementwise, Partial
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.config import config
from catenary._src.functions.array.shape import broadcast_for_grad


class Differential(Elementwise):
    """Zeros whose derivative by the first input is the second. See `differential`."""

    label = "differential"
    _input_indexes = (0, 1)

    def compute(self, x: Array, slope: Array) -> Array:
        # Adding -0.0 changes no float, not even the sign of a zero.
        return get_array_module(x).full_like(x, -0.0)

    def derivative(self, index: int, *values: Variable) -> Partial:
        return values[1] if index == 0 else None


def needs_grad(xs: Iterable[Variable]) -> bool:
    """Return whether a function of `xs` would be recorded for backpropagation."""
    return config.enable_backprop and any(x.requires_grad for x in xs)


def differential(slope: Variable, x: Variable) -> Variable:
    """Return `slope * dx`: zeros with the shape of `x`, whose derivative by `x` is `slope`.

    To attach derivatives to the constant value of a function `f`, add `differential(df/dx, x)` for
    each of its inputs. The sum has every derivative of `f`, provided that the slopes are themselves
    differentiable functions of the inputs. A sum that omits an input is not the differential of any
    function, so its higher derivatives are meaningless.
    """
    return Differential()(x, broadcast_for_grad(slope, x.shape))
