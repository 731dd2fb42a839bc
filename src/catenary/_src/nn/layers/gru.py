"""Gated recurrent unit (GRU) cells, which advance one time step on each call."""

from typing import Any

from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.functions.math.elementary import tanh
from catenary._src.functions.nn.activation import sigmoid
from catenary._src.functions.operands import Operand, typed
from catenary._src.nn.containers import Chain
from catenary._src.nn.layers.connections import Linear


class _Gates(Chain):
    """The six linear layers and the state update that the GRU cells share."""

    def __init__(
        self,
        in_size: int | None,
        out_size: int,
        init: Any = None,
        inner_init: Any = None,
        bias_init: Any = None,
    ) -> None:
        super().__init__()
        self.state_size = out_size
        with self.init_scope():
            self.W_r = Linear(in_size, out_size, initialW=init, initial_bias=bias_init)
            self.U_r = Linear(out_size, out_size, initialW=inner_init, initial_bias=bias_init)
            self.W_z = Linear(in_size, out_size, initialW=init, initial_bias=bias_init)
            self.U_z = Linear(out_size, out_size, initialW=inner_init, initial_bias=bias_init)
            self.W = Linear(in_size, out_size, initialW=init, initial_bias=bias_init)
            self.U = Linear(out_size, out_size, initialW=inner_init, initial_bias=bias_init)

    def _step(self, h: Operand, x: Operand) -> Variable:
        h = typed(type(self).__name__, h, role="h")
        if h.shape != (needed := (len(x), self.state_size)):
            raise invalid(type(self).__name__, f"x needs a state of shape {needed}, not {h.shape}")
        r = sigmoid(self.W_r(x) + self.U_r(h))
        z = sigmoid(self.W_z(x) + self.U_z(h))
        return z * tanh(self.W(x) + self.U(r * h)) + (1 - z) * h


class StatelessGRU(_Gates):
    """A gated recurrent unit (Cho et al. 2014) whose caller passes the state in.

    With `W_r`, `U_r`, `W_z`, `U_z`, `W` and `U` as `Linear` children, one step is:

        r = sigmoid(W_r(x) + U_r(h))
        z = sigmoid(W_z(x) + U_z(h))
        h = z * tanh(W(x) + U(r * h)) + (1 - z) * h

    Args:
        in_size: The number of input features, or None to infer it from the first input.
        out_size: The number of hidden units.
        init: An initializer, a number or an array for the weights of `W_r`, `W_z` and `W`. The
            default is `ct.initializers.LeCunNormal`.
        inner_init: Like `init`, for the weights of `U_r`, `U_z` and `U`.
        bias_init: An initializer, a number or an array for all six biases. The default is 0.

    Example:
        >>> StatelessGRU(2, 3)(numpy.zeros((5, 3), "f"), numpy.ones((5, 2), "f")).shape
        (5, 3)
    """

    def forward(self, h: Operand, x: Operand) -> Variable:
        """Advance one time step.

        Args:
            h: The previous state, of shape `(batch, out_size)`.
            x: The input, of shape `(batch, in_size)`.

        Returns:
            The new state, of shape `(batch, out_size)`.
        """
        return self._step(h, x)


class StatefulGRU(_Gates):
    """A gated recurrent unit that keeps its state between calls.

    `StatelessGRU` gives the formula. The first step has no state, so it skips `U_r`, `U_z` and `U`,
    including their biases. End a compiled step with `loss.unchain_backward()`: the state's values
    can carry over to the next call, but the state's graph cannot.

    Args:
        in_size: The number of input features, or None to infer it from the first input.
        out_size: The number of hidden units.
        init: An initializer, a number or an array for the weights of `W_r`, `W_z` and `W`. The
            default is `ct.initializers.LeCunNormal`.
        inner_init: Like `init`, for the weights of `U_r`, `U_z` and `U`.
        bias_init: An initializer, a number or an array for all six biases. The default is 0.

    Attributes:
        h: The state, of shape `(batch, out_size)`, or None before the first step.

    Example:
        >>> layer = StatefulGRU(2, 3)
        >>> layer(numpy.ones((5, 2), "f")) is layer.h
        True
    """

    def __init__(
        self,
        in_size: int | None,
        out_size: int,
        init: Any = None,
        inner_init: Any = None,
        bias_init: Any = 0,
    ) -> None:
        super().__init__(in_size, out_size, init, inner_init, bias_init)
        self.h: Variable | None = None

    def reset_state(self) -> None:
        """Clear the state, to begin new sequences."""
        self.h = None

    def set_state(self, h: Operand) -> None:
        """Set the state to `h`, of shape `(batch, out_size)`."""
        self.h = typed(type(self).__name__, h, role="h")

    def forward(self, x: Operand) -> Variable:
        """Advance one time step.

        Args:
            x: The input, of shape `(batch, in_size)`.

        Returns:
            The new state `h`, of shape `(batch, out_size)`.
        """
        if self.h is None:
            self.h = sigmoid(self.W_z(x)) * tanh(self.W(x))
        else:
            self.h = self._step(self.h, x)
        return self.h


class GRU(StatefulGRU):
    """A gated recurrent unit that keeps its state: `StatefulGRU` under a shorter name.

    Args:
        in_size: The number of input features, or None to infer it from the first input.
        out_size: The number of hidden units.
        init: An initializer, a number or an array for the weights of `W_r`, `W_z` and `W`. The
            default is `ct.initializers.LeCunNormal`.
        inner_init: Like `init`, for the weights of `U_r`, `U_z` and `U`.
        bias_init: An initializer, a number or an array for all six biases. The default is 0.

    Attributes:
        h: The state, of shape `(batch, out_size)`, or None before the first step.
    """
