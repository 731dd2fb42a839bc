"""`scan`, `while_loop` and `cond`: their arguments, their errors and their eager forms."""

from collections.abc import Callable
from typing import Any

from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base.checks import checked_count
from catenary._src.base.config import config
from catenary._src.base.dtypes import is_boolean, is_integral
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.compiler.api import is_tracing_step, varies
from catenary._src.functions.math.selection import Where
from catenary._src.transforms.loops import traced
from catenary._src.transforms.loops.scan import Results, Scan, Variables
from catenary._src.transforms.loops.traced import Step
from catenary._src.transforms.trees import Tree


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    *,
    checkpoint: bool = False,
) -> tuple[Any, Any]:
    """Loop over the rows of `xs`, carrying a state along, and stack what each iteration gives.

    The result and its derivatives are those of a Python loop over `carry, y = body(carry, x)`.
    Under `ct.compile` the body is traced once, so compiling takes no longer for a longer loop.

    Args:
        body: Function from `(carry, x)` to `(carry, y)`, which are trees of Variables. It may close
            over links. Each leaf of the carry must keep its shape and dtype.
        init: The first carry, as a tree.
        xs: A tree whose leaves have a row for each iteration, or None.
        length: The number of iterations, by default that of the rows of `xs`. A 0-d integer array
            is read at run time, and may be less than that. The remaining rows of the result are
            then zeros.
        reverse: Go from the last row to the first. Row `t` of the result still belongs to row `t`
            of `xs`.
        checkpoint: Keep only about the square root of `length` carries for the backward pass, which
            then computes the iterations between them again.

    Returns:
        `(carry, ys)`: the last carry, and the tree of `y` with each leaf stacked along a new first
        axis.

    Example:
        >>> ct.func.scan(lambda total, x: (total + x, total * x), 0.0, numpy.array([1.0, 2.0, 3.0]))
        (variable(6.), variable([0., 2., 9.]))
    """
    require_functions("scan", body=body)
    state, inputs = Tree(init, "scan: carry"), Tree(xs, "scan: xs")
    length = _length(inputs, length)
    first: Any = None

    def step(carries: Variables, rows: Variables) -> tuple[list[Variable], list[Variable]]:
        nonlocal first
        result = body(state.unflatten(carries), inputs.unflatten(rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: the body must return a pair (carry, y). Use None for no y.")
        carry, y = Tree(result[0], "scan: carry"), Tree(result[1], "scan: y")
        require_alike(state, carry, "in init", "after the body")
        require_alike(first := first or y, y, "in the first iteration", "in a later one")
        return carry.leaves, y.leaves

    with keeping_graphs():
        loop = Scan(step, body, reverse, checkpoint and config.enable_backprop)
        carries, ys = loop.run(state.leaves, inputs.leaves, length)
    return state.unflatten(carries), first.unflatten(ys)


def scan_leaves(
    step: Step, body: Any, carries: Variables, sequences: Variables, length: int, reverse: bool
) -> Results:
    """Scan `step`, which calls the user's `body`, over lists of leaves."""
    return Scan(step, body, reverse, checkpoint=False).run(carries, sequences, length)


def while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: int = 1000
) -> Any:
    """Apply `body` to a state for as long as `condition` holds.

    The result and its derivatives are those of `while condition(state): state = body(state)`. The
    number of iterations may depend on the data, also under `ct.compile` and `ct.func.vmap`.

    Args:
        condition: Function from the state to one boolean.
        body: Function from the state, a tree of Variables, to the next state. It may close over
            links. Each leaf must keep its shape and dtype.
        init: The first state, as a tree.
        max_steps: The most iterations, 1,000 by default. A compiled step that differentiates the
            loop sets aside memory for this many states.

    Returns:
        The first state for which `condition` is false.

    Raises:
        RuntimeError: `condition` still holds after `max_steps` iterations.

    Example:
        >>> ct.func.while_loop(lambda x: x.array < 100, lambda x: x * x, 2.0)
        variable(256.)
    """
    require_functions("while_loop", condition=condition, body=body)
    max_steps = checked_count("while_loop: max_steps", max_steps, least=0)
    state = Tree(init, "while_loop: state")

    def test(leaves: Variables) -> Variable:
        flag = condition(state.unflatten(leaves))
        return _scalar("while_loop: the condition", flag, "boolean", is_boolean)

    def step(carries: Variables, _: Variables) -> tuple[list[Variable], list[Variable]]:
        following = Tree(body(state.unflatten(carries[1:])), "while_loop: state")
        require_alike(state, following, "in init", "after the body")
        return [test(following.leaves), *following.leaves], []

    with keeping_graphs():
        carries = [test(state.leaves), *state.leaves]
        for remaining in range(max_steps, 0, -1):
            if is_tracing_step() or varies(raw_array(carries[0])):
                carries = traced.while_loop(step, (condition, body), carries, remaining)
                break
            if not raw_array(carries[0]):
                break
            carries, _ = step(carries, ())
    if not tracing.expect(~raw_array(carries[0])):
        raise RuntimeError(
            f"while_loop: the condition still holds after {max_steps} steps. Raise max_steps."
        )
    return state.unflatten(carries[1:])


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """Call one of two functions, by a condition that may depend on the data.

    Unlike `F.where`, this computes only the branch that is taken, so the other one adds nothing to
    the result or to its derivatives, even if it would give NaN.

    Args:
        predicate: One boolean.
        if_true: Function of `operands`, which returns a tree. It may close over links.
        if_false: The same for a false `predicate`. Under `ct.compile` or `ct.func.vmap`, its result
            must have the structure, shapes and dtypes of `if_true`'s.
        operands: Trees, which the functions receive as trees of Variables.

    Returns:
        The result of the chosen function, as a tree of Variables.

    Example:
        >>> root = lambda x: ct.func.cond(x.array > 0, F.sqrt, lambda x: -x, x)
        >>> ct.func.vmap(ct.func.grad(root))(numpy.array([4.0, -1.0]))
        variable([ 0.25, -1.  ])
    """
    require_functions("cond", if_true=if_true, if_false=if_false)
    flag = _scalar("cond: the predicate", predicate, "boolean", is_boolean)
    inputs = Tree(operands, "cond: operands")
    results: list[Tree] = []

    def call(function: Callable[..., Any]) -> list[Variable]:
        results.append(Tree(function(*inputs.unflatten(inputs.leaves)), "cond: result"))
        return results[-1].leaves

    with keeping_graphs():
        if not varies(raw_array(flag)):
            ys = call(if_true if raw_array(flag) else if_false)
        else:
            a = traced.branch(lambda *_: ([], call(if_true)), if_true, flag)
            b = traced.branch(lambda *_: ([], call(if_false)), if_false, wrap(~raw_array(flag)))
            require_alike(results[0], results[1], "from if_true", "from if_false")
            ys = [Where()(flag, *pair) for pair in zip(a, b, strict=True)]
    return results[0].unflatten(ys)


def keeping_graphs() -> using_modes:
    """The context for a body, in which a compiled function gives results that have graphs."""
    return using_modes(needs_graph=modes.needs_graph or config.enable_backprop)


def require_functions(name: str, **functions: Any) -> None:
    for role, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name}: {role} must be a function, not {type(function).__name__}")


def _length(xs: Tree, length: Any) -> Any:
    """Check a scan's `length` against `xs`. Return an int, or a 0-d array to read at run time."""
    lengths = {}
    for index, x in enumerate(xs.leaves):
        if not x.ndim:
            raise ValueError(f"{xs.name(index)} has no axis to loop over")
        lengths[xs.name(index).removeprefix("scan: ")] = len(x)
    if isinstance(length, int) and (lengths or length < 0 or isinstance(length, bool)):
        lengths["length"], length = checked_count("scan: length", length, least=0), None
    if len(set(lengths.values())) > 1:
        raise ValueError(f"scan: the lengths differ: {lengths}")
    rows = min(lengths.values(), default=None)
    if length is None and rows is None:
        raise ValueError("scan: pass xs or length")
    if length is None or isinstance(length, int):
        return rows if length is None else length
    count = raw_array(_scalar("scan: length", length, "integer", is_integral)).astype("int64")
    if not tracing.expect(count >= 0 if rows is None else (count >= 0) & (count <= rows)):
        limit = "0 or more" if rows is None else f"between 0 and the {rows} rows of xs"
        raise ValueError(f"scan: length must be {limit}, not {count}")
    return count


def _scalar(name: str, value: Any, kind: str, accepts: Callable[[Any], bool]) -> Variable:
    tree = Tree(value, name)
    if not tree.structure.is_leaf() or tree.leaves[0].size != 1:
        shapes = tree.unflatten([x.shape for x in tree.leaves])
        raise TypeError(f"{name} must be one {kind}, but has the shape {shapes}")
    if not accepts(tree.leaves[0].dtype):
        raise TypeError(f"{name} must be one {kind}, but has the dtype {tree.leaves[0].dtype}")
    return wrap(raw_array(tree.leaves[0]).reshape(()))


def require_alike(old: Tree, new: Tree, before: str, after: str) -> None:
    """Raise unless two trees have the same structure, and their leaves the same shape and dtype."""
    if new.structure != old.structure:
        raise TypeError(
            f"{old.root_name} has the structure {old.structure} {before}, "
            f"but {new.structure} {after}"
        )
    for index, (x, y) in enumerate(zip(old.leaves, new.leaves, strict=True)):
        if x.shape != y.shape or x.dtype != y.dtype:
            raise TypeError(
                f"{old.name(index)} is {x.dtype}{list(x.shape)} {before}, but "
                f"{y.dtype}{list(y.shape)} {after}. Its shape and dtype must not differ."
            )
