"""Stacks of recurrent layers, run over a batch of whole sequences.

The rows of all time steps are packed into one matrix, step after step. So each layer multiplies by
its input weights once, and only the recurrent product is left inside the loop. Consecutive steps
with the same number of rows form one `scan`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.functions.array.joining import Split, concat, separate, split_axis, stack
from catenary._src.functions.array.shape import reshaped
from catenary._src.functions.linalg.products import linear
from catenary._src.functions.math.elementary import tanh
from catenary._src.functions.nn.activation import relu, sigmoid
from catenary._src.functions.nn.dropout import dropout
from catenary._src.functions.nn.lstm import lstm, merge_rows, running_rows
from catenary._src.functions.operands import Operand, check_same_dtype, typed

Weights: TypeAlias = Sequence[Sequence[Operand]]
#: `h`, and then `c` if the cell has one.
State: TypeAlias = tuple[Variable, ...]

_scan: Callable[..., Any]


def set_scan(scan: Callable[..., Any]) -> None:
    """Register `scan_leaves`, which lives in the higher package `transforms`."""
    global _scan
    _scan = scan


class Cell(NamedTuple):
    """A kind of recurrent unit, such as LSTM or GRU.

    Attributes:
        gates: The number of weight matrices for the input, which equals the number for `h`.
        states: The names of the initial states, for error messages.
        join: Combines the gates' matrices, or their biases, into one.
        step: Computes the next state from the projected input, the projected `h` and the state.
    """

    gates: int
    states: tuple[str, ...]
    join: Callable[[list[Variable]], Variable]
    step: Callable[..., State]


def _in_blocks(parts: list[Variable]) -> Variable:
    return concat(parts, 0)


def _interleaved(parts: list[Variable]) -> Variable:
    i, f, a, o = parts
    return reshaped(stack([a, i, f, o], 1), (4 * len(a), *a.shape[1:]))


def _lstm_step(from_x: Variable, from_h: Variable, h: Variable, c: Variable) -> State:
    c, h = lstm(c, from_x + from_h)
    return h, c


def _gru_step(from_x: Variable, from_h: Variable, h: Variable) -> State:
    (xr, xz, xn), (hr, hz, hn) = split_axis(from_x, 3, 1), split_axis(from_h, 3, 1)
    z = sigmoid(xz + hz)
    return ((1 - z) * tanh(xn + sigmoid(xr + hr) * hn) + z * h,)


LSTM = Cell(4, ("hx", "cx"), _interleaved, _lstm_step)
GRU = Cell(3, ("hx",), _in_blocks, _gru_step)
TANH = Cell(1, ("hx",), _in_blocks, lambda from_x, from_h, h: (tanh(from_x + from_h),))
RELU = Cell(1, ("hx",), _in_blocks, lambda from_x, from_h, h: (relu(from_x + from_h),))


class Stack(NamedTuple):
    """A stack of recurrent layers with one kind of cell. `name` is for error messages."""

    name: str
    cell: Cell
    directions: int
    n_layers: int
    dropout_ratio: float
    ws: Weights
    bs: Weights

    def pack(self, xs: Sequence[Operand]) -> tuple[Variable, list[int]]:
        """Concatenate the rows of all `xs` into one matrix. Also return the length of each."""
        if not isinstance(xs, list | tuple) or not xs:
            raise invalid(self.name, "xs must be a list or tuple of at least one array")
        parts = [typed(self.name, x, role="each of xs") for x in xs]
        if parts[0].ndim < 2 or any(x.shape[1:] != parts[0].shape[1:] for x in parts):
            shapes = [x.shape for x in parts]
            raise invalid(self.name, f"xs must be rows of the same features, not {shapes}")
        for x in parts:
            check_same_dtype(self.name, parts[0], x)
        return concat(parts, 0), [len(x) for x in parts]

    def initial_states(self, states: Sequence[Operand], x: Variable) -> list[Variable]:
        """Check the initial states against the stack and the packed input, and return them."""
        checked = [
            typed(self.name, state, role=role)
            for state, role in zip(states, self.cell.states, strict=True)
        ]
        count, shape = self.n_layers * self.directions, checked[0].shape
        for state, role in zip(checked, self.cell.states, strict=True):
            check_same_dtype(self.name, x, state)
            if state.ndim != 3 or state.shape != (count, *shape[1:]):
                problem = f"must have the shape ({count}, batch, units) of every state"
                raise invalid(self.name, f"{role} {problem}, not {state.shape}")
        return checked

    def run(self, states: list[Variable], x: Variable, sizes: list[int]) -> tuple[State, Variable]:
        """Return the final states and packed outputs. Step `t` takes `sizes[t]` rows of `x`."""
        self._check(states[0].shape[1], sizes)
        initial = list(zip(*map(separate, states), strict=True))
        final: list[State] = []
        for layer in range(self.n_layers):
            outputs = []
            for index in range(layer * self.directions, (layer + 1) * self.directions):
                inputs = dropout(x, self.dropout_ratio) if layer and self.dropout_ratio else x
                state, y = self._sweep(index, initial[index], inputs, sizes)
                final.append(state)
                outputs.append(y)
            x = outputs[0] if self.directions == 1 else concat(outputs, 1)
        return tuple(map(stack, zip(*final, strict=True))), x

    def _check(self, batch: int, sizes: list[int]) -> None:
        if not 0 <= self.dropout_ratio < 1:
            problem = f"must be at least 0 and below 1, not {self.dropout_ratio}"
            raise ValueError(f"{self.name}: the dropout ratio {problem}")
        if [batch, *sizes] != sorted([batch, *sizes], reverse=True):
            problem = f"must fall from at most the {batch} rows of hx, but are {sizes}"
            raise invalid(self.name, f"the batch sizes of xs {problem}")
        count, each = self.n_layers * self.directions, 2 * self.cell.gates
        for role, lists in ("ws", self.ws), ("bs", self.bs):
            if count < 1 or [len(items) for items in lists] != [each] * count:
                raise invalid(self.name, f"{role} must hold {count} lists, of {each} arrays each")

    def _joined(self, role: str, index: int, first: int, shape: tuple[int, ...]) -> Variable:
        parts = []
        for place in range(first, first + self.cell.gates):
            where = f"{role}[{index}][{place}]"
            parts.append(typed(self.name, getattr(self, role)[index][place], role=where))
            if parts[-1].shape != shape:
                raise invalid(self.name, f"{where} needs the shape {shape}, not {parts[-1].shape}")
        return self.cell.join(parts)

    def _sweep(
        self, index: int, state: State, x: Variable, sizes: list[int]
    ) -> tuple[State, Variable]:
        """Run one direction of one layer, and return its final state and packed outputs."""
        units, gates, features = state[0].shape[1], self.cell.gates, math.prod(x.shape[1:])
        W, b = (
            self._joined("ws", index, 0, (units, features)),
            self._joined("bs", index, 0, (units,)),
        )
        U = self._joined("ws", index, gates, (units, units))
        bias = self._joined("bs", index, gates, (units,))
        reverse = bool(index % self.directions)

        def step(running: Sequence[Variable], rows: Sequence[Variable]) -> Any:
            stepped = self.cell.step(rows[0], linear(running[0], U, bias), *running)
            return stepped, stepped[:1]

        runs = [(size, len(list(steps))) for size, steps in itertools.groupby(sizes)]
        parts = Split(0, [size * length for size, length in runs]).apply((linear(x, W, b),))
        order, outputs = slice(None, None, -1 if reverse else 1), []
        for (size, length), part in list(zip(runs, parts, strict=True))[order]:
            running, idle = zip(*[running_rows(rows, size) for rows in state], strict=True)
            if length == 1:
                stepped, (y,) = step(running, [part])
            else:
                steps = reshaped(part, (length, size, gates * units))
                stepped, (ys,) = _scan(step, None, running, [steps], length, reverse)
                y = reshaped(ys, (length * size, units))
            outputs.append(y)
            state = tuple([merge_rows(*rows)[0] for rows in zip(stepped, idle, strict=True)])
        return state, concat(outputs[order], 0)
