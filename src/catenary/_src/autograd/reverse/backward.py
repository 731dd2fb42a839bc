"""Reverse mode: one walk over the graph, behind `Variable.backward`, `backward` and `grad`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy

from catenary._src.autograd.analysis import structural_zeros
from catenary._src.autograd.families import Annotated, is_unobserved
from catenary._src.autograd.function_node import FunctionNode, GradientNaNError, NaNError, in_order
from catenary._src.autograd.internals import has_kink
from catenary._src.autograd.passes import Pass, differentiate, transformed_nodes
from catenary._src.autograd.reverse.accumulation import (
    OwnedTotals,
    PartialRead,
    add_partial_use,
    add_use,
    keep_unrounded,
    resumed_sum,
    rounded,
)
from catenary._src.autograd.reverse.steps import fault_message, plain_step, watched_step
from catenary._src.autograd.reverse.user_nodes import users_step
from catenary._src.autograd.variable import (
    Variable,
    as_variable,
    check_gradient,
    to_common_scale,
    wrap,
)
from catenary._src.autograd.variable_node import VariableNode, Writer, check_differentiable
from catenary._src.base import gpu
from catenary._src.base.arrays import force_array, get_array_module
from catenary._src.base.config import config
from catenary._src.base.dtypes import is_differentiable, is_half
from catenary._src.base.modes import modes

Gradients = dict[VariableNode, Variable | None]

_correct_kinks: Callable[[list[FunctionNode]], None]


class _Seed(NamedTuple):
    """The cotangent that a pass starts with at `root`, and whether the caller supplied it."""

    root: VariableNode
    gradient: Variable
    is_given: bool


class Derivative(Annotated):
    """The identity on a finished gradient, which is the first input.

    The other inputs are the outputs that were differentiated. No gradient flows to them, but they
    keep the whole forward graph reachable. A later pass can then tell a derivative that vanishes,
    which is zeros, from an input that was never used, which gives None.
    """


class Boundary(FunctionNode):
    """A placeholder for a graph that was not recorded, and so may depend on any Variable.

    A backward pass that reaches the node calls its `backward`, which a subclass makes raise.
    """

    _behind = Variable(numpy.zeros(())).node

    def attach(self, variable: Variable) -> Self:
        """Become the creator of `variable`."""
        self._connect([self._behind], [variable])
        self._serial = 0  # before whatever has used the variable already
        return self

    def may_hide(self, nodes: Collection[VariableNode]) -> bool:
        """Whether any of `nodes` may lie in the graph that was not recorded."""
        return any(node is not self.outputs[0]() for node in nodes)


def grad(
    outputs: Sequence[Variable],
    inputs: Sequence[Variable],
    grad_outputs: Sequence[Variable | None] | None = None,
    grad_inputs: Sequence[Variable | None] | None = None,
    set_grad: bool = False,
    retain_grad: bool = False,
    enable_double_backprop: bool = False,
    loss_scale: float | None = None,
) -> list[Any]:
    """Compute the gradient of the sum of `outputs` with respect to each of `inputs`.

    Only the part of the graph between the two is differentiated, and no `grad` attribute changes
    unless you ask for that.

    Args:
        outputs: The Variables to differentiate.
        inputs: The Variables to differentiate by.
        grad_outputs: The gradient to start each output from. None stands for ones.
        grad_inputs: A gradient that each input starts with, or None. Like any other gradient of
            that input, it flows on to the inputs that this one was computed from.
        set_grad: Also store each result in `grad_var` of its input.
        retain_grad: Also store the gradients of intermediate Variables.
        enable_double_backprop: Record a graph, so that the results can be differentiated. Inside
            a function that a transform of `ct.func` differentiates, one is always recorded.
        loss_scale: Start from this number in place of ones.

    Returns:
        A list with a Variable for each input, in that input's shape. A derivative that vanishes is
        zeros. An input that the outputs were not computed from gives None.

    >>> x = Variable(numpy.array([2.0]))
    >>> (slope,) = grad([x**3], [x], enable_double_backprop=True)
    >>> grad([slope], [x])
    [variable([12.])]
    """
    _check_variables("outputs", outputs)
    _check_variables("inputs", inputs)
    starts = _one_each("grad_outputs", grad_outputs, outputs)
    offsets = _one_each("grad_inputs", grad_inputs, inputs)
    seeds = [_seed(y, g, loss_scale) for y, g in zip(outputs, starts, strict=True)]
    seeds += [_seed(x, g, None) for x, g in zip(inputs, offsets, strict=True) if g is not None]
    roots = [seed.root for seed in seeds]
    results = []
    # Inside another pass, `grad_outputs` come from that pass and carry its loss scale.
    scale = modes.loss_scale if loss_scale is None and grad_outputs else loss_scale
    with Pass(enable_double_backprop or _is_transformed(roots), scale):
        found = _gradients(seeds, {x.node for x in inputs}, retain_grad)
        for x, offset in zip(inputs, offsets, strict=True):
            result = _finish(x.node, found[x.node], roots) if x.node in found else offset
            if set_grad:
                x._grad, x._loss_scale = result, loss_scale
            results.append(result)
    return results


def backward(
    outputs: Sequence[Variable],
    grad_outputs: Sequence[Variable | None] | None = None,
    *,
    enable_double_backprop: bool = False,
) -> None:
    """Run one backward pass from several outputs, as `Variable.backward` does from one.

    Args:
        outputs: The Variables to differentiate.
        grad_outputs: The gradient to start each from. By default it is the output's `grad`.
        enable_double_backprop: Record a graph, so that `grad_var` can be differentiated.
    """
    _check_variables("outputs", outputs)
    starts = _one_each("grad_outputs", grad_outputs, outputs)
    pairs = zip(outputs, starts, strict=True)
    seeds = [_own_seed(y, None) if g is None else _seed(y, g, None) for y, g in pairs]
    for y, start in zip(outputs, starts, strict=True):
        if start is None:
            y._grad = None
    _accumulate(seeds, False, enable_double_backprop, None)


def backward_from(y: Variable, retain_grad: bool, record: bool, loss_scale: float | None) -> None:
    """Implement `Variable.backward`."""
    if y.node.creator_node is not None:
        _accumulate([_own_seed(y, loss_scale)], retain_grad, record, loss_scale)
        if not retain_grad:
            y._grad = None
    elif y._grad is None and y.requires_grad and y.size == 1:
        y._grad, y._loss_scale = _ones(y, loss_scale), loss_scale


def _accumulate(
    seeds: list[_Seed], retain_grad: bool, record: bool, loss_scale: float | None
) -> None:
    if modes.vmap_scope is not None:
        modes.vmap_scope.on_side_effect("calls backward")
        raise RuntimeError(
            "backward under vmap would store a different gradient for each example in one place. "
            "Return the gradients, from ct.grad or ct.func.grad, or call it after vmap."
        )
    roots = [seed.root for seed in seeds]
    with Pass(record or _is_transformed(roots), loss_scale):
        for node, gradient in _gradients(seeds, None, retain_grad).items():
            leaf = node._variable()
            if leaf is None:
                continue
            if (held := leaf._grad) is None:
                leaf._grad, leaf._loss_scale = _finish(node, gradient, roots), loss_scale
            else:
                held, gradient, scale = to_common_scale(
                    held, leaf._loss_scale, gradient, loss_scale
                )
                leaf._grad, leaf._loss_scale = stored_sum(node, held, gradient, roots), scale
            if not config.enable_backprop:
                leaf._grad.node.writer = Writer.OWNER


def stored_sum(
    node: VariableNode, held: Variable, gradient: Variable | None, roots: list[VariableNode]
) -> Variable:
    """Add `gradient` to the stored gradient `held`, giving the Variable to store in its place."""
    total = add_use(resumed_sum(held), gradient)
    result = _finish(node, rounded(node, total), roots)
    keep_unrounded(result, total)
    return result


def _is_transformed(roots: list[VariableNode]) -> bool:
    """Whether a transform will differentiate the gradients of `roots`, which then need a graph."""
    if modes.is_in_transform:
        return config.enable_backprop
    if not (transformed_nodes and config.enable_backprop):
        return False
    inputs = (x for function in ancestors(roots) for x in function.inputs)
    return not transformed_nodes.isdisjoint(inputs)  # a transformed function started this thread


def _gradients(
    seeds: list[_Seed], targets: set[VariableNode] | None, retain_grad: bool
) -> Gradients:
    """Run a whole pass from `seeds`, and return what `propagate` does."""
    roots = [seed.root for seed in seeds]
    functions = ancestors_for_higher_orders(roots) if config.enable_backprop else ancestors(roots)
    # Only a user's seeds have structural zeros. Those of a nested pass were computed.
    is_outermost = not modes.is_differentiating

    def run() -> tuple[Gradients, Gradients]:
        starts = [
            structural_zeros.as_seed(gradient) if is_given and is_outermost else gradient
            for _, gradient, is_given in seeds
        ]
        inner: Gradients = {}
        return propagate(functions, roots, starts, targets, inner if retain_grad else None), inner

    def delivered(both: tuple[Gradients, Gradients]) -> list[Variable | None]:
        pairs = [*both[0].items(), *both[1].items()]
        wants_all = targets is not None or config.debug
        return [g for node, g in pairs if wants_all or node._variable() is not None]

    may_discard = any(seed.is_given for seed in seeds) or structural_zeros.may_have_any(functions)
    found, inner = differentiate(run, delivered, may_discard)
    for node, gradient in inner.items():
        if (variable := node._variable()) is not None:
            variable._grad = _finish(node, gradient, roots)
    return found


def propagate(
    functions: list[FunctionNode],
    roots: list[VariableNode],
    seeds: list[Variable],
    targets: set[VariableNode] | None,
    inner: Gradients | None = None,
) -> Gradients:
    """Run reverse mode over `functions`, starting from the cotangents `seeds` at `roots`.

    Args:
        functions: The `ancestors` of `roots`.
        roots: The nodes to start from.
        seeds: A cotangent for each root.
        targets: The nodes whose gradients are wanted, or None for all leaves.
        inner: If given, receives the gradients of the intermediate Variables that are alive.

    Returns:
        The gradient of each target that was reached. None stands for zero.
    """
    needed = None if targets is None else _descendants(functions, targets)
    pending: Gradients = {}
    for root, seed in zip(roots, seeds, strict=True):
        if root.requires_grad and (needed is None or root in needed):
            check_differentiable(root)
            pending[root] = add_use(pending.get(root), seed)
    found: Gradients = {}
    owned: OwnedTotals = {}
    is_watched = config.debug or modes.function_hooks
    absorber = modes.absorber if modes.discards_graph else None
    for function in reversed(functions):
        arriving: list[Variable | None] = []
        for reference in function.outputs:
            node = reference()
            if node not in pending or node.creator_node is not function:
                arriving.append(None)
                continue
            gradient = pending.pop(node)
            if is_half(node.dtype):
                gradient = rounded(node, gradient)
            arriving.append(gradient)
            if targets is not None and node in targets:
                found[node] = gradient
            if inner is not None and node._variable() is not None:
                inner[node] = gradient
        inputs, index = function.inputs, 0
        wanted = []
        for x in inputs:  # in this loop a comprehension, `zip` or `enumerate` is a measurable cost
            if x.requires_grad and (needed is None or x in needed):
                wanted.append(index)
                if not is_differentiable(x.dtype):
                    check_differentiable(x)
            index += 1  # noqa: SIM113
        if not wanted:
            continue
        if inputs[0] in pending and isinstance(function, PartialRead) and not function._local_hooks:
            total, gy = pending[inputs[0]], arriving[0]
            if total is not None and gy is not None and is_unobserved():
                pending[inputs[0]] = add_partial_use(total, function, gy, owned)
                continue
        step = watched_step if is_watched or function._local_hooks else plain_step
        if function._set_by_forward is None:
            gradients = iter(step(function, tuple(wanted), arriving))
        else:
            gradients = iter(users_step(step, function, tuple(wanted), arriving))
        for index in wanted:
            x, gradient = inputs[index], next(gradients)
            try:
                if x in pending:
                    gradient = add_use(pending[x], gradient)
            except NaNError:
                fault = "cancels an infinite one, to NaN"
                raise GradientNaNError(fault_message(function, fault)) from None
            if absorber is not None and gradient is not None:
                gradient = absorber.detached(gradient)
            pending[x] = gradient
    for node, gradient in pending.items():
        found[node] = rounded(node, gradient) if is_half(node.dtype) else gradient
    return found


def ancestors(roots: Iterable[VariableNode]) -> list[FunctionNode]:
    """List the functions that `roots` were computed by, in topological order."""
    functions: dict[int, FunctionNode] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        function = node.creator_node
        if function is not None and node.requires_grad and id(function) not in functions:
            functions[id(function)] = function
            pending += function.inputs
    return in_order(functions.values())


def set_kink_corrector(correct: Callable[[list[FunctionNode]], None]) -> None:
    """Register the function that restores higher derivatives at kinks (`transforms/kinks`)."""
    global _correct_kinks
    _correct_kinks = correct


def ancestors_for_higher_orders(roots: Sequence[VariableNode]) -> list[FunctionNode]:
    """List the `ancestors`, after correcting their graph at any kinks."""
    functions = ancestors(roots)
    if not any(map(has_kink, functions)):
        return functions
    _correct_kinks(functions)
    return ancestors(roots)


def _descendants(functions: list[FunctionNode], targets: set[VariableNode]) -> set[Any]:
    """Collect `targets` and every node that `functions` compute from them."""
    reached: set[Any] = set(targets)
    for function in functions:
        if isinstance(function, Boundary) and function.may_hide(targets):
            reached.update(function.inputs)
        if not reached.isdisjoint(function.inputs):
            for reference in function.outputs:
                reached.add(reference())
    return reached


def _finish(node: VariableNode, gradient: Variable | None, roots: list[VariableNode]) -> Variable:
    """Copy a gradient into memory of its own, since hooks and users write to gradients in place."""
    if gradient is None:
        gradient = structural_zeros.zeros(
            node.shape, node.dtype, get_array_module(node._variable())
        )
    result = wrap(gradient._array.copy(), True)
    if config.enable_backprop:
        Derivative()._connect([gradient.node, *roots], [result])
    structural_zeros.note_computed(result._array)
    return result


def _seed(y: Variable, gradient: Variable | None, loss_scale: float | None) -> _Seed:
    if gradient is None:
        return _Seed(y.node, _ones(y, loss_scale), False)
    return _Seed(y.node, gradient, True)


def _ones(y: Variable, loss_scale: float | None) -> Variable:
    array = y._array
    xp = get_array_module(array)
    try:
        ones = xp.ones(array.shape, array.dtype) if array.shape else xp.asarray(1, array.dtype)
        return wrap(ones if loss_scale is None else force_array(ones * loss_scale, y.dtype))
    except RuntimeError as error:
        gpu.raise_if_out_of_memory(error)
        raise


def _own_seed(y: Variable, loss_scale: float | None) -> _Seed:
    if y._grad is None and y._array.size != 1:
        raise ValueError(
            f"backward needs a gradient to start from for an output of shape {y.shape}: "
            "set its `grad`, or reduce it to one element first"
        )
    return _seed(y, y._grad, loss_scale)


def _check_variables(name: str, variables: object) -> None:
    if not isinstance(variables, tuple | list):
        raise TypeError(f"{name} must be a list or tuple, not {type(variables).__name__}")
    for index, variable in enumerate(variables):
        if not isinstance(variable, Variable):
            kind = variable.__class__.__name__
            raise TypeError(f"{name}[{index}] must be a Variable, not {kind}")


def _one_each(
    name: str, gradients: Sequence[Variable | None] | None, variables: Sequence[Variable]
) -> list[Variable | None]:
    if gradients is None:
        return [None] * len(variables)
    if not isinstance(gradients, tuple | list):
        raise TypeError(f"{name} must be a list or tuple, not {type(gradients).__name__}")
    if len(gradients) != len(variables):
        raise ValueError(f"{name} has {len(gradients)} items, but {len(variables)} are needed")
    checked = [None if g is None else as_variable(g) for g in gradients]
    for index, (variable, gradient) in enumerate(zip(variables, checked, strict=True)):
        if gradient is not None:
            check_gradient(variable.node, gradient, f"{name}[{index}]")
    return checked
