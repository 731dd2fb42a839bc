"""Taylor mode: the derivatives of a recorded graph along a curve, to any order.

A linear node is applied to the derivatives of its inputs, and products and quotients follow
Leibniz's rule. Any other node supplies only its first derivative, through `jvp`. Calling `jvp`
records more graph, and derivative k - 1 of that graph is derivative k of the node. Each derivative
is computed once and only on demand, so order n costs O(n^2) operations. Every derivative is a
Variable with its own graph.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy

from catenary._src.autograd.analysis.structural_zeros import apply_again
from catenary._src.autograd.families import (
    Annotated,
    Bilinear,
    Elementwise,
    Fixed,
    Linear,
    Operation,
)
from catenary._src.autograd.function import OnceDifferentiable
from catenary._src.autograd.function_node import FunctionNode, NaNError
from catenary._src.autograd.internals import check_unwritten, origin_of, raw_array
from catenary._src.autograd.reverse.backward import Boundary
from catenary._src.autograd.variable import Variable, check_gradient
from catenary._src.autograd.variable_node import VariableNode, check_differentiable
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.config import config
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.shape import Identity, sum_to
from catenary._src.functions.math.arithmetic import Add, Divide, Subtract
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.math.elementary import exp, log
from catenary._src.functions.math.power import PowerTerm, ScalarPower
from catenary._src.functions.math.selection import where
from catenary._src.transforms.loops.nodes import LoopBuilder, LoopNode, or_zero
from catenary._src.transforms.repeated import inside
from catenary._src.transforms.vmap.nodes import Mapped, MappedResults

#: A derivative. None means that this derivative and all higher ones are zero.
Term: TypeAlias = Variable | None
#: A coroutine that yields `(node, order)` for each derivative that it needs, and is sent that
#: derivative.
Steps: TypeAlias = Generator[tuple[VariableNode, int], Term, Sequence[Term]]

_SMALLEST_BASE, _WHOLE_BITS, _LARGEST_LOGARITHM = 1e-20, 5, 700


def independent(x: Variable) -> Variable:
    """Return `x` at a fresh graph node, so derivatives by it exclude the other uses of `x`."""
    y = Identity()(x)
    y.node.requires_grad = True
    if not (x.requires_grad or modes.is_differentiating):  # a pass needs the history
        y.unchain()
    return y


class Series:
    """Computes the derivatives of any node of a graph, given those of its input nodes.

    Backpropagation must be enabled while it works, since it differentiates the graph that it
    records.

    Args:
        given: For each input node, its derivatives from order 1 up. Omitted orders are zero.
    """

    def __init__(self, given: dict[VariableNode, list[Term]]) -> None:
        self.given = given
        self._known: dict[tuple[VariableNode, int], Term] = {}
        #: Maps a node to `(other, shift)`: its derivative k is derivative k + shift of `other`.
        self._links: dict[VariableNode, tuple[VariableNode | None, int]] = {}
        self._first: dict[Hashable, tuple[VariableNode, FunctionNode]] = {}
        self._inner: dict[FunctionNode, Series] = {}
        self._varying: dict[LoopNode, tuple[list[int], Variable]] = {}
        self._forms: dict[FunctionNode, Variable | None] = {}

    def derivative(self, node: VariableNode, order: int) -> Term:
        """Return a derivative of order 1 or more. An explicit stack allows for deep graphs."""
        known = self._known
        stack: list[tuple[tuple[VariableNode, int], Steps]] = []
        request, answer = (node, order), None
        while True:
            if request in known:
                answer = known[request]
            elif request[0].requires_grad:
                steps = self._steps(*request)
                stack.append((request, _debugged(request[0], steps) if config.debug else steps))
                answer = None
            else:
                answer = None
            while stack:
                try:
                    request = stack[-1][1].send(answer)
                    break
                except StopIteration as stop:
                    answer = known[stack.pop()[0]] = stop.value[0]
            else:
                return answer

    def _steps(self, node: VariableNode, k: int) -> Steps:
        if node in self.given:
            return self.given[node][k - 1 : k] or [None]
        if k > 1 and (yield node, k - 1) is None:
            return [None]
        function = node.creator_node
        if function is not None and node not in self._links:
            outputs = [reference() for reference in function.outputs]
            terms = yield from self._rule(function, outputs, k)
            if node not in self._links:
                for output, term in zip(outputs, terms, strict=False):
                    if output is not None and output.creator_node is function:
                        self._known[output, k] = term
                return [self._known.get((node, k))]
        source, shift = self._links.get(node, (None, 0))
        return [None if source is None else (yield source, k + shift)]

    def _rule(self, function: Any, outputs: list[Any], k: int) -> Steps:
        """Return derivative `k` of each output, or link the outputs to other nodes instead."""
        if isinstance(function, Annotated) and function.passes_first_only:
            return [(yield function.inputs[0], k)]
        if isinstance(function, Boundary) and function.may_hide(self.given):
            function.backward((0,), (None,))  # raises an error that explains the boundary
        if isinstance(function, Elementwise) and self._is_repeat(function, outputs[0]):
            return []
        terms = []
        for x in function.inputs:
            terms.append((yield x, k))
        if any(term is not None for term in terms):
            for output in outputs:
                if output is not None and output.requires_grad:
                    check_differentiable(output)
            if config.debug:
                check_unwritten(function)
        if isinstance(function, Bilinear):
            return (yield from self._product(function, k))
        if isinstance(function, Divide):
            return (yield from self._quotient(function, outputs[0], k))
        if isinstance(function, Mapped):
            return self._mapped(function, terms, k)
        if isinstance(function, LoopNode):
            return self._looped(function, terms, k)
        if all(term is None for term in terms) and k == 1:
            return []
        if isinstance(function, OnceDifferentiable):
            function.backward((0,), (None,))  # raises an error that names the old-style Function
        if isinstance(function, Linear):
            return _linear(function, terms)
        if isinstance(function, PowerTerm) and k == 1 and terms[2] is not None:
            self._forms[function] = self._power_form(function)
        if (form := self._forms.get(function)) is not None:
            return [(yield form.node, k)]
        self._link_to_jvp(function, terms)
        return []

    def _is_repeat(self, function: Elementwise, output: VariableNode) -> bool:
        """Link `output` to an identical earlier node, if any, and return whether there was one.

        This closes cycles of derivatives such as sin, cos, sin.
        """
        settings = [
            (name, value if type(value) in (int, float, bool, str) else id(value))
            for name, value in function.settings().items()
        ]
        key = (type(function), *function.inputs, *settings)
        first, _ = self._first.setdefault(key, (output, function))
        if first is not output:
            self._links[output] = first, 0
        return first is not output

    def _power_form(self, function: PowerTerm) -> Variable | None:
        """Rewrite `x**p`, for a varying `p`, as `x**n * exp((p - n) * log(x))` with integer `n`.

        `n` is the integer nearest to `p`. The high derivatives of `x**n` are exactly zero, where
        those of `exp(p * log(x))` would only nearly cancel. Return None for a base so small that
        the derivatives of its logarithm overflow, or a non-finite `p`. The caller then uses the
        node's own derivatives, whose terms triple at each order.
        """
        inputs = function.get_retained_inputs()
        c, x, p = (as_dtype(v, numpy.float64) for v in inputs)
        is_regular = (raw_array(x) > _SMALLEST_BASE) & numpy.isfinite(raw_array(p))
        if not tracing.expect(is_regular.all()):
            return None
        logarithm = log(x)
        n = Fixed(_whole_part)(p, logarithm)
        y = c * _whole_power(x, n) * exp((p - n) * logarithm) * logarithm**function.logs
        return as_dtype(y, inputs[2].dtype)

    def _link_to_jvp(self, function: FunctionNode, slopes: list[Term]) -> None:
        tangents = tuple([None if slope is None else independent(slope) for slope in slopes])
        for x, tangent in zip(function.inputs, tangents, strict=True):
            if tangent is not None:
                self._links[tangent.node] = x, 1
        results = _jvp(function, tangents)
        for reference, result in zip(function.outputs, results, strict=True):
            output = reference()
            if output is None or output.creator_node is not function or not output.requires_grad:
                continue
            if result is not None:
                if isinstance(function, Operation) and result.shape != output.shape:
                    result = sum_to(result, output.shape)
                check_gradient(output, result, f"a result of {function.label}.jvp")
                self._known[result.node, 0] = result
            self._links[output] = None if result is None else result.node, -1

    def _pairs(self, a: VariableNode, b: VariableNode, k: int) -> Generator[Any, Term, list[Any]]:
        """Return `(binomial, da, db)` for each Leibniz term that differentiates both factors."""
        pairs = []
        for j in range(1, k):
            if (left := (yield a, j)) is None:
                break
            if (right := (yield b, k - j)) is not None:
                pairs.append((math.comb(k, j), left, right))
        return pairs

    def _product(self, function: Bilinear, k: int) -> Steps:
        (a, b), (a0, b0) = function.inputs, function.get_retained_inputs()
        ends = [(1, (yield a, k), b0), (1, a0, (yield b, k))]
        pairs = ends + (yield from self._pairs(a, b, k))
        return [_weighted_sum(pairs, lambda p, q: function.clone()(p, q))]

    def _quotient(self, function: Elementwise, y: VariableNode, k: int) -> Steps:
        """Solve Leibniz's rule for `a = y * b`. Repeated `jvp` would add nodes without end."""
        (a, b), (_, b0) = function.inputs, function.get_retained_inputs()
        (y0,), top = function.get_retained_outputs(), (yield a, k)
        pairs = [(1, (yield b, k), y0), *(yield from self._pairs(b, y, k))]
        rest = _weighted_sum(pairs, operator.mul)
        if rest is not None:
            top = -rest if top is None else top - rest
        return [None if top is None else top / b0]

    def _mapped(self, function: Mapped, terms: list[Term], k: int) -> list[Term]:
        if k == 1 and all(term is None for term in terms):
            return []
        inner = self._inner.setdefault(function, Series({x: [] for x, _ in function.entries}))
        with function.subtrace.entered():
            for (x, by_row), term in zip(function.entries, terms, strict=True):
                inner.given[x][k - 1 :] = [
                    None if term is None else inside(function.subtrace, term, by_row)
                ]
            exits = [(inner.derivative(y, k), by_row) for y, by_row in function.exits]
            results = MappedResults(function.subtrace, exits)
        return results.outside()

    def _looped(self, loop: LoopNode, terms: list[Term], k: int) -> list[Term]:
        """Build one more loop, whose carries are the `k`-th derivatives of the varying carries."""
        count, subtrace = len(loop.carries), loop.subtrace
        if k == 1:
            if not (given := {i: term for i, term in enumerate(terms) if term is not None}):
                return []
            self._varying[loop] = loop.carries_from(given), next(iter(given.values()))
            self._inner[loop] = Series({x: [] for x, _ in [*loop.carries, *loop.entries]})
        (varying, like), inner = self._varying[loop], self._inner[loop]
        initial = {i: or_zero(terms[i], loop.inputs[i], like) for i in varying}
        builder = LoopBuilder(subtrace, loop.reverse)
        with subtrace.entered():
            for i, first in initial.items():
                inner.given[loop.carries[i].start][k - 1 :] = [builder.carry(first)]
            for (x, by_row), term in zip(loop.entries, terms[count:], strict=True):
                inner.given[x][k - 1 :] = [None if term is None else inside(subtrace, term, by_row)]
            builder.close(
                [inner.derivative(loop.carries[i].end, k) for i in varying],
                [(inner.derivative(y, k), by_row) for y, by_row in loop.exits],
            )
        finals, results = builder.outside()
        return [*map(dict(zip(varying, finals, strict=True)).get, range(count)), *results]


def _debugged(node: VariableNode, steps: Steps) -> Steps:
    """Run `steps` in debug mode, attributing any NaN to the function that the user called."""
    function, answer = node.creator_node, None
    origin = None if function is None else origin_of(function)
    while True:
        try:
            with using_modes(debug_origin=origin):
                request = steps.send(answer)
        except StopIteration as stop:
            return stop.value
        except NaNError:
            if origin is None:
                raise
            name, line = origin
            raise NaNError(f"a derivative of {name} is NaN; it was applied at {line}") from None
        answer = yield request


def _whole_part(p: Array, logarithm: Array) -> Array:
    """Round `p` to an exponent that `_whole_power` accepts, or to 0 if the power overflows."""
    whole = numpy.rint(p).clip(0, 2**_WHOLE_BITS - 1)
    return get_array_module(p).where(whole * logarithm < _LARGEST_LOGARITHM, whole, 0)


def _whole_power(x: Variable, n: Variable) -> Variable:
    """Compute `x**n` by repeated squaring, for a constant array `n` of small whole numbers."""
    factors = [
        where(Fixed(lambda n, bit=bit: n // 2**bit % 2 == 1)(n), x, 1)
        for bit in reversed(range(_WHOLE_BITS))
    ]
    return functools.reduce(lambda y, factor: y * y * factor, factors)


def _weighted_sum(
    pairs: Iterable[tuple[int, Term, Term]], product: Callable[[Variable, Variable], Variable]
) -> Term:
    """The sum of `weight * product(a, b)`, with one multiplication for each distinct weight."""
    groups = collections.defaultdict(list)
    for weight, a, b in pairs:
        if a is not None and b is not None:
            groups[weight].append(product(a, b))
    sums = {weight: functools.reduce(operator.add, terms) for weight, terms in groups.items()}
    terms = [total if weight == 1 else total * float(weight) for weight, total in sums.items()]
    return functools.reduce(operator.add, terms) if terms else None


def _linear(function: Linear, terms: list[Term]) -> Sequence[Term]:
    if isinstance(function, Add | Subtract) and any(term is None for term in terms):
        a, b = terms
        return [a if b is None else b if isinstance(function, Add) else -b]
    if all(term is None for term in terms):
        return []
    return apply_again(function, terms)


def _jvp(function: FunctionNode, tangents: tuple[Term, ...]) -> Sequence[Term]:
    if isinstance(function, ScalarPower) and function.exponent < 0:
        # Zero is a pole anyway, so divide by x. That avoids an endless chain of lower powers.
        (x,), (y,) = function.get_retained_inputs(), function.get_retained_outputs()
        return [y * (function.exponent / x) * tangents[0]]
    results = function.jvp(tangents)
    if not isinstance(results, tuple | list) or len(results) != len(function.outputs):
        raise TypeError(
            f"{function.label}.jvp must return a tuple with a Variable or None for each of its "
            f"{len(function.outputs)} outputs"
        )
    return results
