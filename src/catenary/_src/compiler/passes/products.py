"""Passes that trim, merge and transpose matrix products."""

import collections

from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.passes.additions import Additions
from catenary._src.compiler.passes.cancellation import cancelling_sums, skeletons

Pair = tuple[Node, Node]


def trim_products(graph: Graph) -> Graph:
    """Narrow each product to the columns that are used.

    For example, the gradient of `concat([x, h]) @ w` has columns for `x`, which often needs no
    gradient.
    """
    users: dict[Node, list[Node]] = collections.defaultdict(list)
    for node in graph.nodes():
        for x in node.inputs:
            if x.op is Op.MATMUL:
                users[x].append(node)
    for root in graph.roots():
        users.pop(root, None)

    spans: dict[Node, tuple[int, int]] = {}
    for product, views in users.items():
        if all(view.op is Op.VIEW for view in views):
            axis = len(product.shape) - 1
            lows, highs = zip(*(v.detail.reach(product.shape, axis) for v in views), strict=True)
            span = min(lows), max(highs) + 1 - min(lows)
            fits = all(view.detail.within(product.shape, axis, *span) for view in views)
            if fits and span[1] < product.shape[axis]:
                spans.update(dict.fromkeys(views, span))

    def trim(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node not in spans:
            return node.with_inputs(inputs)
        (product,), (start, length) = inputs, spans[node]
        axis, operands = len(product.shape) - 1, list(product.inputs)
        operands[1::2] = [build.narrow(b, axis, start, length) for b in operands[1::2]]
        trimmed = Node(Op.MATMUL, operands, (*product.shape[:-1], length), product.dtype)
        return build.view(trimmed, node.detail.within(product.shape, axis, start, length))

    return graph.rebuild(trim)


def join_products(graph: Graph) -> Graph:
    """Turn `a @ b + c @ d + ...` into one MATMUL, whose terms all accumulate in one buffer.

    Terms that share a factor are merged: `a @ b + c @ b` becomes `(a + c) @ b`. Nested derivatives
    produce many such terms. Products that may cancel each other are left as written.
    """
    sums, cancelling, skeleton = Additions(graph), cancelling_sums(graph), skeletons(graph)
    new: dict[Node, Node] = {}

    def may_cancel(products: list[Node]) -> set[Node]:
        """The cancelling products, and those with equal skeletons but no common factor."""
        alike = collections.defaultdict(list)
        for x in products:
            alike[skeleton[x]].append(x)
        twins = (x for xs in alike.values() if not _share_a_factor(xs) for x in xs)
        return cancelling.intersection(products).union(twins)

    def join(node: Node, inputs: tuple[Node, ...]) -> Node:
        new[node] = node.with_inputs(inputs)
        if terms := sums.terms.get(node):
            counts = collections.Counter(terms)
            products = [x for x in terms if x.op is Op.MATMUL and counts[x] == sums.uses[x]]
            apart = may_cancel(products)
            if len(products := [x for x in products if x not in apart]) > 1:
                joined = set(products)
                others = sums.total(node.inputs, lambda x: None if x in joined else new[x])
                new[node] = _total([*filter(None, [others]), _joined([new[x] for x in products])])
        return new[node]

    return graph.rebuild(join)


def put_windows_first(graph: Graph) -> Graph:
    """Turn `a @ windows` into `(windows.T @ a.T).T`, as in the gradient of a convolution's weight.

    A left operand may have any strides, so on the left the windows need no copy.
    """

    def swap(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op is not Op.MATMUL or not any(map(is_windows, inputs[1::2])):
            return node.with_inputs(inputs)
        *batch, m, n = node.shape
        operands = [build.transpose(inputs[i ^ 1]) for i in range(len(inputs))]
        return build.transpose(Node(Op.MATMUL, operands, (*batch, n, m), node.dtype))

    return graph.rebuild(swap)


def is_windows(x: Node) -> bool:
    """Whether `x` is a view of an overlapping view, as a convolution's windows are."""
    if x.op is not Op.VIEW or x.inputs[0].op is not Op.VIEW:
        return False
    return bool(x.inputs[0].detail.may_overlap)


def _share_a_factor(products: list[Node]) -> bool:
    return any(
        len(set(factors)) == 1 for factors in zip(*(x.inputs for x in products), strict=True)
    )


def _joined(products: list[Node]) -> Node:
    pairs = [pair for x in products for pair in zip(x.inputs[::2], x.inputs[1::2], strict=True)]
    by_right = _factored(pairs)
    by_left = _factored([(b, a) for a, b in by_right])
    return products[0].with_inputs(x for b, a in by_left for x in (a, b))


def _factored(pairs: list[Pair]) -> list[Pair]:
    """Merge the `(term, factor)` pairs that share a factor, by summing their terms."""
    groups = collections.defaultdict(list)
    for term, factor in pairs:
        groups[factor].append(term)
    return [(_total(terms), factor) for factor, terms in groups.items()]


def _total(terms: list[Node]) -> Node:
    """Sum `terms`. If all are transposes, sum first and transpose after, to keep the layout."""
    flipped = list(map(build.transpose, terms))
    if all(x.op is Op.VIEW and y.op is not Op.VIEW for x, y in zip(terms, flipped, strict=True)):
        return build.transpose(build.total(flipped))
    return build.total(terms)
