"""Long short-term memory (LSTM) cells, which advance one time step on each call."""

from collections.abc import Sequence
from typing import Any

import numpy

from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape, is_array
from catenary._src.base.provenance import pickled_as
from catenary._src.functions.nn.lstm import lstm, merge_rows, running_rows
from catenary._src.functions.operands import typed
from catenary._src.nn.containers import Chain
from catenary._src.nn.initializers.base import Initializer, generate_array
from catenary._src.nn.initializers.fixed import One, Zero, as_initializer
from catenary._src.nn.initializers.random import LeCunNormal
from catenary._src.nn.layers.connections import Linear


@pickled_as("_Quarters")
class _PerGateInitializer(Initializer):
    """An initializer that fills each quarter of the rows with a separate initializer.

    A quarter is a contiguous block of rows, or every fourth row if `interleaved` is true.
    """

    def __init__(self, quarters: Sequence[Any], interleaved: bool = False) -> None:
        super().__init__(getattr(quarters[0], "dtype", None))
        self.quarters, self.interleaved = quarters, interleaved

    @property
    def rng(self) -> Any:
        return getattr(self.quarters[0], "rng", None)

    def _values(self, shape: Shape) -> Array:
        part = (shape[0] // 4, *shape[1:])
        parts = [generate_array(fill, part, numpy) for fill in self.quarters]
        return numpy.stack(parts, 1 if self.interleaved else 0).reshape(shape)


def _bias(value: Any, default: Initializer) -> Any:
    return as_initializer(value.ravel() if is_array(value) else value, default)


class _Cell(Chain):
    """The two linear layers and the state update that the LSTM cells share."""

    def __init__(
        self,
        in_size: int | None,
        out_size: int | None = None,
        lateral_init: Any = None,
        upward_init: Any = None,
        bias_init: Any = None,
        forget_bias_init: Any = None,
    ) -> None:
        super().__init__()
        if out_size is None:
            in_size, out_size = None, in_size
        if out_size is None:
            raise TypeError(f"{type(self).__name__} needs an out_size")
        self.state_size = out_size
        upward = _PerGateInitializer([as_initializer(upward_init, LeCunNormal())] * 4)
        lateral = _PerGateInitializer([as_initializer(lateral_init, LeCunNormal())] * 4)
        bias, forget = _bias(bias_init, Zero()), _bias(forget_bias_init, One())
        biases = _PerGateInitializer([bias, bias, forget, bias], interleaved=True)
        with self.init_scope():
            self.upward = Linear(in_size, 4 * out_size, initialW=upward, initial_bias=biases)
            self.lateral = Linear(out_size, 4 * out_size, nobias=True, initialW=lateral)

    def _step(
        self, c: Variable | Array | None, h: Variable | Array | None, x: Variable | Array
    ) -> tuple[Variable, Variable]:
        gates = self.upward(x)
        if h is not None:
            if len(h) != len(x):
                raise invalid(type(self).__name__, f"h has {len(h)} rows but x has {len(x)}")
            gates += self.lateral(h)
        if c is None:
            c = self.xp.zeros((len(x), self.state_size), gates.dtype)
        return lstm(c, gates)


class StatelessLSTM(_Cell):
    """An LSTM cell whose caller passes the state in: `c, h = F.lstm(c, upward(x) + lateral(h))`.

    Args:
        in_size: The number of input features. If it is None or omitted, it is inferred from the
            first input.
        out_size: The number of hidden units.
        lateral_init: An initializer, a number or an array for each of the four blocks of `out_size`
            rows of `lateral.W`. The default is `ct.initializers.LeCunNormal`.
        upward_init: Like `lateral_init`, for `upward.W`.
        bias_init: An initializer, a number or an array for the bias of each gate except the forget
            gate. The default is 0.
        forget_bias_init: Like `bias_init`, for the forget gate. The default is 1.

    Attributes:
        upward: The `Linear` layer from the input to the `4 * out_size` gate values.
        lateral: The `Linear` layer, with no bias, from `h` to the gate values.

    Example:
        >>> c, h = StatelessLSTM(3)(None, None, numpy.ones((5, 2), "f"))
        >>> c.shape, h.shape
        ((5, 3), (5, 3))
    """

    def forward(
        self, c: Variable | Array | None, h: Variable | Array | None, x: Variable | Array
    ) -> tuple[Variable, Variable]:
        """Advance one time step.

        Args:
            c: The previous cell state, of shape `(batch, out_size)`, or None for zeros.
            h: The previous output, of shape `(batch, out_size)`, or None for zeros.
            x: The input, of shape `(batch, in_size)`.

        Returns:
            The new `(c, h)`, each of shape `(batch, out_size)`.
        """
        return self._step(c, h, x)


class LSTM(_Cell):
    """An LSTM cell that keeps its state between calls.

    Each call computes `c, h = F.lstm(c, upward(x) + lateral(h))` and returns `h`. For whole
    sequences, see `NStepLSTM`. End a compiled step with `loss.unchain_backward()`: the state's
    values can carry over to the next call, but the state's graph cannot.

    Args:
        in_size: The number of input features. If it is None or omitted, it is inferred from the
            first input.
        out_size: The number of hidden units.
        lateral_init: An initializer, a number or an array for each of the four blocks of `out_size`
            rows of `lateral.W`. The default is `ct.initializers.LeCunNormal`.
        upward_init: Like `lateral_init`, for `upward.W`.
        bias_init: An initializer, a number or an array for the bias of each gate except the forget
            gate. The default is 0.
        forget_bias_init: Like `bias_init`, for the forget gate. The default is 1.

    Attributes:
        upward: The `Linear` layer from the input to the `4 * out_size` gate values.
        lateral: The `Linear` layer, with no bias, from `h` to the gate values.
        c: The cell state, of shape `(batch, out_size)`, or None before the first step.
        h: The last output, of the same shape, or None before the first step.

    Example:
        >>> layer = LSTM(3)
        >>> [layer(numpy.ones((rows, 2), "f")).shape for rows in (5, 4)], layer.h.shape
        ([(5, 3), (4, 3)], (5, 3))
    """

    def __init__(
        self,
        in_size: int | None,
        out_size: int | None = None,
        lateral_init: Any = None,
        upward_init: Any = None,
        bias_init: Any = None,
        forget_bias_init: Any = None,
    ) -> None:
        super().__init__(in_size, out_size, lateral_init, upward_init, bias_init, forget_bias_init)
        self.c: Variable | None = None
        self.h: Variable | None = None

    def reset_state(self) -> None:
        """Clear the state, to begin new sequences."""
        self.c = self.h = None

    def set_state(self, c: Variable | Array, h: Variable | Array) -> None:
        """Set the cell state `c` and the last output `h`, each of shape `(batch, out_size)`."""
        self.c, self.h = typed("LSTM", c, role="c"), typed("LSTM", h, role="h")

    def forward(self, x: Variable | Array) -> Variable:
        """Advance one time step.

        Args:
            x: The input, of shape `(rows, in_size)`. It may have fewer rows than the state, for
                sequences sorted by decreasing length. The remaining rows of the state are kept.

        Returns:
            The output, of shape `(rows, out_size)`.

        Raises:
            TypeError: `x` has more rows than the state.
        """
        h = ended = None
        if self.h is not None:
            if len(x) > len(self.h):
                raise TypeError(
                    f"LSTM: x has {len(x)} rows, but the state has only {len(self.h)}. "
                    "To begin new sequences, call reset_state"
                )
            h, ended = running_rows(self.h, len(x))
        self.c, y = self._step(self.c, h, x)
        self.h, y = merge_rows(y, ended)
        return y
