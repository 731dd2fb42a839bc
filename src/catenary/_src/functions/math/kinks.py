"""`absolute`, and the mark that it and the 2-norms leave in the graph where they may be zero.

Both have a kink at zero. `transforms/kinks` starts from the marks, and gives smooth functions of
such a value, like `absolute(x)**2`, their exact derivatives there.
"""

from collections.abc import Sequence

import numpy

from catenary._src.autograd.families import Annotated
from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.variable import Variable
from catenary._src.base.modes import modes
from catenary._src.functions.differential import needs_grad
from catenary._src.functions.math.selection import Absolute
from catenary._src.functions.operands import Operand, typed


class Kink(Annotated):
    """Marks its first input as a 2-norm: of all the other inputs, or of one along `axes`."""

    _has_kink = True

    def __init__(self, count: int, axes: tuple[int, ...] | None) -> None:
        self.axes, self._input_indexes = axes, range(count + 1)


def marked_as_norm(y: Variable, xs: Sequence[Variable], axes: tuple[int, ...] | None) -> Variable:
    """Mark `y` as the 2-norm of `xs` (see `Kink`), unless `y` is known to contain no zero."""
    has_no_zero = type(array := raw_array(y)) is numpy.ndarray and array.all()
    if has_no_zero or not needs_grad(xs) or modes.is_differentiating:
        return y
    return Kink(len(xs), axes)(y, *xs)


def absolute(x: Operand) -> Variable:
    """Compute the absolute value.

    The derivative at zero is 0. Smooth functions of it, such as `abs(x)**2` or `cos(abs(x))`, still
    get their exact derivatives there.
    """
    x = typed("absolute", x)
    return marked_as_norm(Absolute()(x), [x], ())
