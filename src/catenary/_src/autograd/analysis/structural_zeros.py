"""Making what a program discards add exactly zero to its derivatives.

A discarded element has a cotangent or a tangent of zero, and zero times an infinite or NaN partial
derivative is NaN. But not every zero may absorb: in `sqrt(x)**2` at 0 that would hide a real
singularity. A zero is *structural* if it stays zero when the inputs move: a mask, an index, a seed
or a score of -inf put it there. The *support* of a value is the mask of its other elements.

A score of -inf that is a pole, such as `log(p)` at 0, stays a mask only while `p` does not move.
Its zero absorbs the infinite *value* of the score, as the derivative by a temperature needs, but
not the infinite *slope* of the pole.

A pass first runs with plain products. Only if its result has a NaN is it repeated with products in
which structural zeros absorb. That records the same graph and changes only elements that were NaN,
so the supports can be read off the graph later, at any order.
"""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy

from catenary._src.autograd.families import (
    Annotated,
    BackwardOnly,
    Bilinear,
    Elementwise,
    Linear,
    SameZeros,
    Select,
)
from catenary._src.autograd.function_node import FunctionNode
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.arrays import Array, Shape, force_array, get_array_module, is_array
from catenary._src.base.config import config
from catenary._src.base.copy_on_write import memory_id
from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.base.weak_groups import WeakGroups

#: A boolean array that broadcasts to the shape of a value. None is the usual case, whose meaning
#: depends on the analysis: a support that is everywhere, or poles that are nowhere.
Mask: TypeAlias = Array | None

#: The results of passes, by `memory_id`.
_gradients: WeakGroups[Array] = WeakGroups()


class KnownSupport(FunctionNode):
    """The creator of a constant whose support is given.

    Attributes:
        at_poles: If known, its support and its steep elements by `_AtPoles`.
    """

    at_poles: tuple[Mask, Mask] | None = None

    def __init__(self, support: Mask) -> None:
        self.support = support


class Enclosing(FunctionNode):
    """A node that wraps an inner graph, as the node of `vmap` does."""

    _discards = True

    def output_masks(self, analyse: Callable[[VariableNode], Mask]) -> list[Mask]:
        """Compute the mask of each output, where `analyse` gives the mask of an inner node."""
        raise NotImplementedError


def with_support(array: Array, support: Mask) -> Variable:
    """A constant whose elements outside `support` are structural zeros."""
    variable = wrap(array, False, None, None)
    if config.enable_backprop:
        KnownSupport(support)._connect((), (variable,))
    return variable


def zeros(shape: Shape, dtype: Any, xp: Any) -> Variable:
    """A derivative that vanishes everywhere."""
    array = xp.zeros(shape, dtype)
    return with_support(array, xp.zeros((), bool) if config.enable_backprop else None)


def apply_again(function: Linear, terms: Sequence[Variable | None]) -> Sequence[Variable]:
    """Apply `function` to other linear inputs, with the same masks and indices. None is zero."""
    fixed = dict(zip(function._input_indexes, function.get_retained_inputs(), strict=True))
    xp = get_array_module(*terms)
    operands = [
        fixed[i] if i in fixed else zeros(x.shape, x.dtype, xp) if term is None else term
        for i, (x, term) in enumerate(zip(function.inputs, terms, strict=True))
    ]
    return function.clone().apply(operands)


def may_have_any(functions: Iterable[FunctionNode]) -> bool:
    """Whether a pass over `functions` can meet a structural zero that its seeds do not have."""
    return any(function._discards or function._is_derivative for function in functions)


def as_seed(v: Variable) -> Variable:
    """Mark the zeros of a user's cotangent or tangent as structural, unless a pass computed it."""
    has_graph = v.requires_grad and v.creator_node is not None
    if has_graph or not config.enable_backprop or memory_id(v._array) in _gradients:
        return v
    return SameZeros()(v)


def note_computed(gradient: Array) -> None:
    """Keep a pass's result from counting as a seed if the user hands it on to another pass."""
    array = tracing.real_array(gradient)
    if is_array(array):
        _gradients.add(memory_id(array), array)


class Absorber:
    """Computes the products of one pass so that structural zeros absorb infinity and NaN.

    Args:
        in_matrices: Whether zeros also absorb in matrix products, which then cost five times more.
    """

    def __init__(self, in_matrices: bool) -> None:
        self._in_matrices = in_matrices
        # A mask that was computed under `vmap` has no meaning outside, so each scope has its own.
        self._known: dict[Any, weakref.WeakKeyDictionary[VariableNode, Mask]] = {}
        #: The further analysis that a pass needs once it has met a score that may be a pole.
        self._at_poles: _AtPoles | None = None

    def product(self, function: Any, arrays: Sequence[Array], nodes: Sequence[Any]) -> Array:
        """`function.compute(*arrays)`, for a `Bilinear` node or a quotient."""
        a, b = arrays
        left = self.support(nodes[0], a)
        right = self.support(nodes[1], a) if isinstance(function, Bilinear) else None
        if self._at_poles is not None and function.is_pointwise:
            left = _all([left, self._at_poles.unabsorbed(function, arrays, nodes)])
        if left is None and right is None:
            return function.compute(a, b)
        if function.is_pointwise:
            xp, support = get_array_module(a), _all([left, right])
            return function.compute(xp.where(support, a, 0), xp.where(support, b, 1))
        if not self._in_matrices:
            return function.compute(a, b)
        return _absorbing_contraction(function, a, b, left, right)

    def detached(self, gradient: Variable) -> Variable:
        """`gradient` with its support, but without the graph that this was read from."""
        array, node = gradient._array, gradient.node
        result = with_support(array, self.support(node, array))
        if self._at_poles is not None and isinstance(known := result.creator_node, KnownSupport):
            known.at_poles = self._at_poles.support(node, array), self._at_poles.steep(node, array)
        return result

    def support(self, node: VariableNode, like: Array) -> Mask:
        """Mark the elements at `node` that are not structural zeros, on the device of `like`."""
        return self._analyse(node, like, _support_needs, self._supports)

    def _poles(self, node: VariableNode, like: Array) -> Mask:
        """Mark the elements at `node` whose infinity may be a pole, with finite neighbours."""
        return self._analyse(node, like, _pole_needs, self._poles_of)

    def _analyse(self, root: VariableNode, like: Array, needs: Any, rule: Any) -> Mask:
        """Compute the mask of `root` as `rule` of the masks of the inputs that it `needs`."""
        known = self._known.setdefault((needs, modes.vmap_scope), weakref.WeakKeyDictionary())
        stack = [root]  # graphs are too deep for recursion
        while stack:
            node = stack[-1]
            function = node.creator_node
            if function is None or node in known:
                known.setdefault(stack.pop(), None)
            elif missing := [x for x in needs(function) if x not in known]:
                stack += missing
            else:
                masks = rule(function, [known[x] for x in needs(function)], like)
                for reference, mask in zip(function.outputs, masks, strict=False):
                    if (output := reference()) is not None:
                        known[output] = mask
                known.setdefault(node, None)
        return known[root]

    def _supports(self, function: Any, inputs: list[Mask], like: Array) -> Sequence[Mask]:
        """The support of each output, from those of `_support_needs`."""
        if isinstance(function, KnownSupport):
            return [function.support]
        if isinstance(function, SameZeros):
            (x,) = function._retained_inputs
            return [None if any(mask is None for mask in inputs) else _any([x != 0, *inputs])]
        if isinstance(function, Annotated):
            return inputs
        if isinstance(function, Elementwise) and function.vanishes_at_infinity:
            x, y = function._retained_inputs[0], function._retained_outputs[0]
            # The lowest float is a mask too: no finite slope makes up for its exponential.
            is_moderate = abs(x) < math.sqrt(numpy.finfo(x.dtype).max)
            poles = self._poles(function.inputs[0], like)
            if poles is not None and self._at_poles is None:
                self._at_poles = _AtPoles(self._in_matrices)
            return [_any([(y != 0) | is_moderate, poles])]
        if isinstance(function, Enclosing):
            return function.output_masks(lambda node: self.support(node, like))
        if not function._is_derivative:  # the user's own zero times NaN is a NaN, and must show
            return []
        if isinstance(function, Linear) and not function.stays_on_device:
            mask = self.support(function.inputs[0], function.source.xp.zeros(()))  # type: ignore[attr-defined]
            return [None if mask is None else function.compute(mask)]
        if isinstance(function, Linear):
            if not function._makes_zeros and all(mask is None for mask in inputs):
                return []
            if function.is_pointwise:
                return [None if any(mask is None for mask in inputs) else _any(inputs)]
            return _reached(function, inputs, like, default=True)
        if isinstance(function, Bilinear):
            return [_all(function.reached(i, _whole(function, i, x)) for i, x in _given(inputs))]
        return inputs

    def _poles_of(self, function: Any, inputs: list[Mask], like: Array) -> Sequence[Mask]:
        """`_poles` of each output, from those of `_pole_needs`."""
        if not any(x.requires_grad for x in function.inputs) or not function._differentiable:
            return []
        if isinstance(function, Enclosing):
            return function.output_masks(lambda node: self._poles(node, like))
        if isinstance(function, Elementwise):
            xs, (y,) = function._retained_inputs, function._retained_outputs
            # A quotient by anything but zero has only overflowed.
            is_pole = xs[1] == 0 if function._absorbs else _all(abs(x) != math.inf for x in xs)
            return [_any([is_pole & (abs(y) == math.inf), *inputs])]
        if isinstance(function, Bilinear) and not function.is_pointwise:
            factors = [*enumerate(function._retained_inputs)]
            factors = [(i, x) for i, x in factors if function.inputs[i].requires_grad]
            return [_any(function.reached(i, abs(x) == math.inf) for i, x in factors)]
        return _passed_on(function, inputs, like)


class _AtPoles(Absorber):
    """The analysis for scores of -inf that may be poles, such as `log(p)` at 0.

    Its supports treat every such score as a mask. An element is *steep* if it may hold a pole's
    infinite slope, which the zeros of those masks must not absorb.
    """

    def unabsorbed(self, function: Any, arrays: Sequence[Array], nodes: Sequence[Any]) -> Mask:
        """Mark the elements of a pointwise product that no zero of such a mask absorbs."""
        (a, b), is_product = arrays, isinstance(function, Bilinear)
        masks = []
        for i in range(1 + is_product):
            if (support := self.support(nodes[i], a)) is not None:
                steep = self.steep(nodes[1 - i], a) if is_product else b == 0
                masks.append(_any([support, arrays[i] != 0, steep]))
        return _all(masks)

    def steep(self, node: VariableNode, like: Array) -> Mask:
        """Mark the elements at `node` that may hold the slope of a pole."""
        return self._analyse(node, like, _steep_needs, self._steep_of)

    def _poles(self, node: VariableNode, like: Array) -> Mask:
        return None

    def _supports(self, function: Any, inputs: list[Mask], like: Array) -> Sequence[Mask]:
        if isinstance(function, KnownSupport) and function.at_poles is not None:
            return function.at_poles[:1]
        return super()._supports(function, inputs, like)

    def _steep_of(self, function: Any, inputs: list[Mask], like: Array) -> Sequence[Mask]:
        """Compute `steep` for each output, given that of each node in `_steep_needs`."""
        if isinstance(function, KnownSupport) and function.at_poles is not None:
            return function.at_poles[1:]
        if isinstance(function, KnownSupport) and function.support is not None:
            return [function.support]
        if not function._is_derivative:
            return []
        if isinstance(function, Enclosing):
            return function.output_masks(lambda node: self.steep(node, like))
        if isinstance(function, Elementwise):
            is_infinite = ~numpy.isfinite(function._retained_outputs[0])
            if not function._absorbs:
                return [is_infinite]
            return [is_infinite & _any([function._retained_inputs[1] == 0, *inputs])]
        return _passed_on(function, inputs, like)


def _passed_on(function: Any, inputs: list[Mask], like: Array) -> Sequence[Mask]:
    """Propagate steep elements through a node. One that may create infinities marks them all."""
    if isinstance(function, Linear) and function.stays_on_device:
        is_clear = all(mask is None for mask in inputs)
        return [] if is_clear else _reached(function, inputs, like, default=False)
    is_product = isinstance(function, Bilinear) and function.is_pointwise
    if is_product or isinstance(function, Annotated | BackwardOnly):
        return [_any(inputs)]
    if isinstance(function, Select):
        mask = _any(inputs)
        output: Any = function.outputs[0]()
        return [None if mask is None else _reduced_to(mask, output.shape)]
    return [get_array_module(like).ones((), bool)] * len(function.outputs)


def _steep_needs(function: FunctionNode) -> Sequence[VariableNode]:
    return _pole_needs(function) if function._is_derivative else ()


def _support_needs(function: FunctionNode) -> Sequence[VariableNode]:
    if isinstance(function, SameZeros):
        return function.inputs[1:]
    if isinstance(function, Annotated):
        return function.inputs[:1]
    if not function._is_derivative:
        return ()
    if isinstance(function, Linear):
        return _linear_inputs(function) if function.stays_on_device else ()
    if isinstance(function, Elementwise):
        return function.inputs[:1] if function._absorbs else ()
    return function.inputs if isinstance(function, Bilinear) else ()


def _pole_needs(function: FunctionNode) -> Sequence[VariableNode]:
    if isinstance(function, Annotated):
        return function.inputs[:1]
    if isinstance(function, Linear):
        return _linear_inputs(function) if function.stays_on_device else ()
    is_pointwise = isinstance(function, Bilinear) and function.is_pointwise
    is_followed = is_pointwise or isinstance(function, Elementwise | Select | BackwardOnly)
    return function.inputs if is_followed else ()


def _linear_inputs(function: Linear) -> list[VariableNode]:
    """List the inputs other than masks and indices, which are what a linear node retains."""
    return [x for i, x in enumerate(function.inputs) if i not in function._input_indexes]


def _reached(function: Linear, masks: list[Mask], like: Array, default: bool) -> list[Mask]:
    """Mark the output elements that depend on a marked input element, by sending NaNs through."""
    xp, remaining = get_array_module(like), iter(masks)
    fixed = dict(zip(function._input_indexes, function._retained_inputs, strict=True))
    probes = []
    for index, node in enumerate(function.inputs):
        if index in fixed:
            probes.append(fixed[index])
            continue
        mask = next(remaining)
        marked = xp.asarray(default) if mask is None else mask
        probe = xp.where(marked, xp.asarray(math.nan, node.dtype), xp.zeros((), node.dtype))
        probes.append(xp.broadcast_to(probe, node.shape))
    if modes.vmap_scope is not None:
        probes = modes.vmap_scope.lift(probes)
    return [force_array(y != 0) for y in function.forward(tuple(probes))]


def _absorbing_contraction(
    function: Bilinear, a: Array, b: Array, left: Mask, right: Mask
) -> Array:
    """A matrix product without the terms in which either factor is outside its support."""
    xp = get_array_module(a)
    a, b = (x if mask is None else xp.where(mask, x, 0) for x, mask in ((a, left), (b, right)))
    plain, finite = function.compute(a, b), [xp.isfinite(a), xp.isfinite(b)]
    if tracing.current() is None and finite[0].all() and finite[1].all():
        return plain

    def count(p: Mask, q: Mask) -> Array:
        """How many terms of each sum have both factors marked."""
        marks = [xp.ones((), bool) if mask is None else mask for mask in (p, q)]
        pairs = zip(marks, (a, b), strict=True)
        return function.compute(*[xp.broadcast_to(m, x.shape).astype("f") for m, x in pairs])

    finite_terms = function.compute(xp.where(finite[0], a, 0), xp.where(finite[1], b, 0))
    return xp.where(count(~finite[0], right) + count(left, ~finite[1]) > 0, plain, finite_terms)


def _whole(function: Bilinear, index: int, mask: Array) -> Array:
    """Broadcast `mask` to the shape of input `index`, unless the node is pointwise."""
    shape = function.inputs[index].shape
    return mask if function.is_pointwise else get_array_module(mask).broadcast_to(mask, shape)


def _reduced_to(mask: Array, shape: Shape) -> Array:
    """Whether any element is marked, along each axis on which `shape` has length 1."""
    axes = tuple(axis for axis in range(-mask.ndim, 0) if shape[axis] == 1)
    return mask.any(axes, keepdims=True)


def _given(masks: Iterable[Mask]) -> list[tuple[int, Array]]:
    return [(index, mask) for index, mask in enumerate(masks) if mask is not None]


def _combined(combine: Callable[[Array, Array], Array], masks: Iterable[Mask]) -> Mask:
    given = [mask for _, mask in _given(masks)]
    return force_array(functools.reduce(combine, given)) if given else None


_all = functools.partial(_combined, operator.and_)
_any = functools.partial(_combined, operator.or_)
