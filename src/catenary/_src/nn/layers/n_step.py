"""Multi-layer recurrent networks that process whole sequences, of any lengths and in any order."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy

from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.tracing_hooks.tracing import RunsLoops
from catenary._src.functions.array.joining import Split
from catenary._src.functions.nn.recurrent import GRU, LSTM, RELU, TANH, Cell, Stack
from catenary._src.functions.operands import Operand
from catenary._src.nn.containers import ChainList
from catenary._src.nn.initializers.fixed import Zero, as_initializer
from catenary._src.nn.initializers.random import LeCunNormal
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter


class _NStep(ChainList, RunsLoops):
    """The base class of the recurrent stacks, with one child link for each layer and direction."""

    _cell: ClassVar[Cell]
    direction = 1

    def __init__(
        self,
        n_layers: int,
        in_size: int,
        out_size: int,
        dropout: float,
        *,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        if in_size is None or n_layers < 1:
            raise ValueError(f"{type(self).__name__} needs an in_size, and at least one layer")
        super().__init__()
        self.n_layers, self.out_size, self.dropout = n_layers, out_size, dropout
        weight, bias = as_initializer(initialW, LeCunNormal()), as_initializer(initial_bias, Zero())
        gates = self._cell.gates
        for index in range(n_layers * self.direction):
            inputs = in_size if index < self.direction else out_size * self.direction
            self.append(link := Link())
            with link.init_scope():
                for place, columns in enumerate([inputs] * gates + [out_size] * gates):
                    setattr(link, f"w{place}", Parameter(weight, (out_size, columns)))
                    setattr(link, f"b{place}", Parameter(bias, out_size))

    @property
    def use_bi_direction(self) -> bool:
        """Whether each layer also reads the sequences backwards."""
        return self.direction == 2

    @property
    def n_weights(self) -> int:
        """The number of weight matrices in each layer and direction."""
        return 2 * self._cell.gates

    @property
    def n_cells(self) -> int:
        """The number of state arrays, which is 2 for an LSTM and otherwise 1."""
        return 2 if self._cell is LSTM else 1

    @property
    def ws(self) -> list[list[Parameter]]:
        """A list of weight matrices for each layer and direction."""
        return self._params_by_prefix("w")

    @property
    def bs(self) -> list[list[Parameter]]:
        """A list of biases for each layer and direction."""
        return self._params_by_prefix("b")

    def _params_by_prefix(self, letter: str) -> list[list[Parameter]]:
        names = [f"{letter}{place}" for place in range(self.n_weights)]
        return [[getattr(link, name) for name in names] for link in self]

    def init_hx(self, xs: Sequence[Operand]) -> Variable:
        """Return a zero state for `xs`, of shape `(n_layers * directions, len(xs), out_size)`."""
        return Variable(self.xp.zeros((len(self), len(xs), self.out_size), xs[0].dtype))

    def _run(self, given: Sequence[Operand | None], xs: Sequence[Operand]) -> Any:
        """Sort the sequences by length, run the stack time-major, and restore their order."""
        name = type(self).__name__
        options = self.direction, self.n_layers, self.dropout, self.ws, self.bs
        stack = Stack(name, self._cell, *options)
        x, lengths = stack.pack(xs)
        states = stack.initial_states([self.init_hx(xs) if s is None else s for s in given], x)
        if states[0].shape[1] != len(xs):
            raise invalid(name, f"hx is for {states[0].shape[1]} sequences, but xs has {len(xs)}")

        longest_first = numpy.argsort(-numpy.array(lengths), kind="stable")
        position = numpy.argsort(longest_first)
        times = numpy.concatenate([numpy.arange(length) for length in lengths])
        by_time = numpy.lexsort((numpy.repeat(position, lengths), times))
        sizes = numpy.bincount(times, minlength=1).tolist()
        final, y = stack.run([state[:, longest_first] for state in states], x[by_time], sizes)
        ys = Split(0, lengths).apply((y[numpy.argsort(by_time)],))
        return (*[state[:, position] for state in final], list(ys))


class _WithOneState(_NStep):
    """The base class of the stacks whose only state is `h`."""

    def forward(self, hx: Operand | None, xs: Sequence[Operand]) -> tuple[Variable, list[Variable]]:
        """Run the network over a batch of sequences.

        Args:
            hx: The initial state, of shape `(n_layers * directions, batch, out_size)`, or None for
                zeros.
            xs: A list of `batch` sequences, each of shape `(length, in_size)`. Their lengths may
                differ, in any order.

        Returns:
            `(hy, ys)`. `hy` is the final state of each sequence, shaped like `hx`. `ys` lists the
            last layer's outputs, each of shape `(length, directions * out_size)`.
        """
        return self._run([hx], xs)


class NStepLSTM(_NStep):
    """A multi-layer LSTM over a list of sequences, with the formula of `F.n_step_lstm`.

    Child link `i` holds the parameters `w0`, `b0`, `w1` and so on of `ws[i]` and `bs[i]`, for one
    layer and direction. A compiled step is compiled separately for each combination of sequence
    lengths.

    Args:
        n_layers: The number of stacked layers.
        in_size: The number of input features.
        out_size: The number of hidden units.
        dropout: The dropout ratio on the input of each layer except the first.
        initialW: An initializer, a number or an array for each weight matrix. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for each bias. The default is 0, also for
            the forget gate.

    Example:
        >>> xs = [numpy.ones((length, 3), "f") for length in (2, 4)]
        >>> hy, cy, ys = NStepLSTM(1, 3, 5, 0.0)(None, None, xs)
        >>> hy.shape, [y.shape for y in ys]
        ((1, 2, 5), [(2, 5), (4, 5)])
    """

    _cell = LSTM

    def forward(
        self, hx: Operand | None, cx: Operand | None, xs: Sequence[Operand]
    ) -> tuple[Variable, Variable, list[Variable]]:
        """Run the network over a batch of sequences.

        Args:
            hx: The initial `h`, of shape `(n_layers * directions, batch, out_size)`, or None for
                zeros.
            cx: The initial cell state, of the same shape, or None for zeros.
            xs: A list of `batch` sequences, each of shape `(length, in_size)`. Their lengths may
                differ, in any order.

        Returns:
            `(hy, cy, ys)`. `hy` and `cy` are the final states of each sequence, shaped like `hx`.
            `ys` lists the last layer's outputs, each of shape `(length, directions * out_size)`.
        """
        return self._run([hx, cx], xs)


class NStepBiLSTM(NStepLSTM):
    """A bidirectional multi-layer LSTM over a list of sequences, as in `F.n_step_bilstm`.

    Each output concatenates the two directions, so it has `2 * out_size` features. The parameters
    are laid out as in `NStepLSTM`.

    Args:
        n_layers: The number of stacked layers.
        in_size: The number of input features.
        out_size: The number of hidden units in each direction.
        dropout: The dropout ratio on the input of each layer except the first.
        initialW: An initializer, a number or an array for each weight matrix. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for each bias. The default is 0, also for
            the forget gate.

    Example:
        >>> hy, cy, ys = NStepBiLSTM(1, 3, 5, 0.0)(None, None, [numpy.ones((4, 3), "f")])
        >>> hy.shape, ys[0].shape
        ((2, 1, 5), (4, 10))
    """

    direction = 2


class NStepGRU(_WithOneState):
    """A multi-layer GRU over a list of sequences, with the formula of `F.n_step_gru`.

    The parameters are laid out as in `NStepLSTM`.

    Args:
        n_layers: The number of stacked layers.
        in_size: The number of input features.
        out_size: The number of hidden units.
        dropout: The dropout ratio on the input of each layer except the first.
        initialW: An initializer, a number or an array for each weight matrix. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for each bias. The default is 0.

    Example:
        >>> hy, ys = NStepGRU(2, 3, 5, 0.0)(None, [numpy.ones((4, 3), "f")])
        >>> hy.shape, ys[0].shape
        ((2, 1, 5), (4, 5))
    """

    _cell = GRU


class NStepBiGRU(_WithOneState):
    """A bidirectional multi-layer GRU over a list of sequences, as in `F.n_step_bigru`.

    Each output concatenates the two directions, so it has `2 * out_size` features. The parameters
    are laid out as in `NStepLSTM`.

    Args:
        n_layers: The number of stacked layers.
        in_size: The number of input features.
        out_size: The number of hidden units in each direction.
        dropout: The dropout ratio on the input of each layer except the first.
        initialW: An initializer, a number or an array for each weight matrix. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for each bias. The default is 0.
    """

    _cell = GRU
    direction = 2


class NStepRNNTanh(_WithOneState):
    """A multi-layer RNN with tanh units over a list of sequences, as in `F.n_step_rnn`.

    Each layer computes `h = tanh(w0 @ x + b0 + w1 @ h + b1)`. The parameters are laid out as in
    `NStepLSTM`.

    Args:
        n_layers: The number of stacked layers.
        in_size: The number of input features.
        out_size: The number of hidden units.
        dropout: The dropout ratio on the input of each layer except the first.
        initialW: An initializer, a number or an array for each weight matrix. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for each bias. The default is 0.
    """

    _cell = TANH


class NStepBiRNNTanh(_WithOneState):
    """A bidirectional `NStepRNNTanh` over a list of sequences, as in `F.n_step_birnn`.

    Each output concatenates the two directions, so it has `2 * out_size` features. The parameters
    are laid out as in `NStepLSTM`.

    Args:
        n_layers: The number of stacked layers.
        in_size: The number of input features.
        out_size: The number of hidden units in each direction.
        dropout: The dropout ratio on the input of each layer except the first.
        initialW: An initializer, a number or an array for each weight matrix. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for each bias. The default is 0.
    """

    _cell = TANH
    direction = 2


class NStepRNNReLU(_WithOneState):
    """A multi-layer RNN with ReLU units over a list of sequences, as in `F.n_step_rnn`.

    Each layer computes `h = relu(w0 @ x + b0 + w1 @ h + b1)`. The parameters are laid out as in
    `NStepLSTM`.

    Args:
        n_layers: The number of stacked layers.
        in_size: The number of input features.
        out_size: The number of hidden units.
        dropout: The dropout ratio on the input of each layer except the first.
        initialW: An initializer, a number or an array for each weight matrix. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for each bias. The default is 0.
    """

    _cell = RELU


class NStepBiRNNReLU(_WithOneState):
    """A bidirectional `NStepRNNReLU` over a list of sequences, as in `F.n_step_birnn`.

    Each output concatenates the two directions, so it has `2 * out_size` features. The parameters
    are laid out as in `NStepLSTM`.

    Args:
        n_layers: The number of stacked layers.
        in_size: The number of input features.
        out_size: The number of hidden units in each direction.
        dropout: The dropout ratio on the input of each layer except the first.
        initialW: An initializer, a number or an array for each weight matrix. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number or an array for each bias. The default is 0.
    """

    _cell = RELU
    direction = 2
