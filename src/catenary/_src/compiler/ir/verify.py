"""The IR verifier. Native code relies on these invariants for memory safety."""

from collections.abc import Iterator

from catenary._src.compiler.ir.build import BOOL, INDEX, is_supported
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.loop import Loop
from catenary._src.compiler.ir.ops import KINDS, MULTIPLE_RESULTS, PREDICATES, REDUCTIONS, Op, arity
from catenary._src.compiler.ir.view import View


class InvalidGraph(AssertionError):
    """A graph failed verification, which is a bug in the compiler and not in the user's step."""


def verify(graph: Graph) -> None:
    """Raise `InvalidGraph` if `graph` breaks an invariant of the IR."""
    for node in graph.nodes():
        for holds, rule in _rules(node):
            if not holds:
                raise InvalidGraph(f"{node} of {list(node.inputs)}: {rule}")
    if any((check.shape, check.dtype) != ((), BOOL) for check in graph.checks):
        raise InvalidGraph("a check is a boolean scalar")
    if len(dict(graph.stores)) != len(graph.stores):
        raise InvalidGraph("an input is stored to at most once")
    for target, value in graph.stores:
        if target.op is not Op.INPUT or (target.shape, target.dtype) != (value.shape, value.dtype):
            raise InvalidGraph(f"{value} cannot be stored in {target}")


def _rules(node: Node) -> Iterator[tuple[bool, str]]:
    """Lazily yield `(holds, description)` for each invariant, which may assume earlier ones."""
    xs, shape = node.inputs, node.shape
    yield is_supported(node.dtype), "the dtype is a native boolean, integer or float"
    yield node.size > 0 or node.op in (Op.CONSTANT, Op.INPUT), "only sources are empty"
    if node.op in KINDS:
        yield from _elementwise_rules(node)
        return
    if node.op not in (*MULTIPLE_RESULTS, Op.RESULT):
        data = xs[::2] if node.op in (Op.TAKE, Op.SCATTER) else xs
        yield all(x.dtype == node.dtype for x in data), "the dtype is kept"
    match node.op:
        case Op.CONSTANT:
            yield len(node.detail) == node.size * node.dtype.itemsize, "the bytes fill the shape"
        case Op.IOTA:
            yield len(shape) == 1 and node.dtype == INDEX, "it is a vector of int64"
        case Op.VIEW:
            yield _fits(node.detail, shape, xs[0]), "the view lies within its source"
        case Op.UPDATE:
            layout, add = node.detail
            yield shape == xs[0].shape, "the shape is kept"
            yield _fits(layout, xs[1].shape, node), "the view lies within its source"
            yield add or not layout.may_overlap, "no element is stored twice"
        case Op.CONCATENATE:
            axis = node.detail
            yield sum(x.shape[axis] for x in xs) == shape[axis], "the pieces fill the axis"
            others = {x.shape[:axis] + x.shape[axis + 1 :] for x in (node, *xs)}
            yield len(others) == 1, "the other axes agree"
        case Op.TAKE | Op.SCATTER:
            table, rows = xs[:2]
            picked = node if node.op is Op.TAKE else xs[2]
            yield len(table.shape) == 2 and table.size > 0, "the table is a matrix"
            yield len(rows.shape) == 1 and rows.dtype == INDEX, "rows are a vector of int64"
            yield picked.shape == (rows.size, table.shape[1]), "there is one row for each number"
            yield node.op is Op.TAKE or shape == table.shape, "the shape is kept"
        case Op.REDUCE:
            op, axes = node.detail
            yield op in REDUCTIONS and node.dtype.kind in KINDS[op], "the operation can reduce"
            kept = tuple(1 if axis in axes else n for axis, n in enumerate(xs[0].shape))
            yield shape == kept, "the reduced axes have length 1"
        case Op.SCAN:
            yield node.detail in REDUCTIONS and node.dtype.kind in KINDS[node.detail], "it can scan"
            yield len(shape) == 3 and shape == xs[0].shape, "there are three axes"
        case Op.MATMUL:
            yield len(xs) >= 2 and len(xs) % 2 == 0, "the inputs are pairs"
            for a, b in zip(xs[::2], xs[1::2], strict=True):
                expected = (*shape[:-2], a.shape[-1], shape[-1])
                yield a.shape[:-1] == shape[:-1] and b.shape == expected, "the shapes multiply"
        case Op.LOOP:
            yield from _loop_rules(node)
        case Op.RESULT:
            yield xs[0].op in MULTIPLE_RESULTS, "it belongs to a call or a loop"
            yield xs[0].detail.results[node.detail] == (shape, node.dtype), "the call returns it"


def _loop_rules(node: Node) -> Iterator[tuple[bool, str]]:
    loop: Loop = node.detail
    yield len(node.inputs) > loop.carries + loop.sequences, "it has its carries and sequences"
    trips, carries, sequences, constants = loop.split(node.inputs)
    yield (trips.shape, trips.dtype) == ((), INDEX), "the trip count is an int64 scalar"
    yield all(x.shape[:1] == (loop.length,) for x in sequences), "sequences have its length"
    yield not (loop.body.stores or loop.body.checks), "its body has no stores or checks"
    verify(loop.body)
    kinds = [(x.shape, x.dtype) for x in carries]
    yield [*loop.results[: loop.carries]] == kinds, "a carry keeps its shape and dtype"
    if loop.condition is not None:
        yield kinds[loop.condition : loop.condition + 1] == [((), BOOL)], "a condition is boolean"
    kinds += [(x.shape[1:], x.dtype) for x in sequences] + [(x.shape, x.dtype) for x in constants]
    for x in loop.body.nodes():
        if x.op is Op.INPUT:
            yield kinds[x.detail : x.detail + 1] == [(x.shape, x.dtype)], "it feeds its body"


def _elementwise_rules(node: Node) -> Iterator[tuple[bool, str]]:
    xs = node.inputs
    yield len(xs) == arity(node.op), "the number of operands is right"
    yield all(x.shape == node.shape for x in xs), "the operands have the shape of the result"
    if node.op is Op.WHERE:
        yield xs[0].dtype == BOOL, "the condition is boolean"
        xs = xs[1:]
    dtype = xs[0].dtype
    yield all(x.dtype == dtype for x in xs), "the operands share a dtype"
    yield dtype.kind in KINDS[node.op], "the operation takes that dtype"
    if node.op is not Op.CAST:
        yield (
            node.dtype == (BOOL if node.op in PREDICATES else dtype),
            "the result's dtype is right",
        )


def _fits(layout: View, shape: tuple[int, ...], source: Node) -> bool:
    low, high = layout.bounds()
    return layout.shape == shape and low >= 0 and high < source.size
