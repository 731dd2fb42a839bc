"""Random graphs with loops and branches, whose values are small whole numbers throughout."""

import numpy as np

from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.build import INDEX, apply
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.loop import loop, parameter, substitute
from catenary._src.compiler.ir.ops import Op
from tests.compiler.ir.random_graphs import Dropped, _Maker


def random_loop(seed):
    """A graph with one or two loops, and its inputs."""
    maker = _LoopMaker(seed, depth=0)
    maker.pool.append(maker.input(maker.shape(), maker.dtype))
    for _ in range(maker.rng.choice([1, 1, 2])):
        maker.pool.append(maker.repeated(maker.pick()))
    outputs = [x for x in maker.pool[1:-1] if maker.rng.random() < 0.6] + maker.pool[-1:]
    return Graph(tuple(outputs), tuple(maker.stores().items()), (*maker.tests,)), maker.inputs


class _LoopMaker(_Maker):
    """Makes only moves that are exact for any small operands, since a body sees many."""

    def __init__(self, seed, depth):
        super().__init__(seed)
        self.depth, self.tests = depth, []
        self.dtype = np.dtype(self.rng.choice(["f4", "f4", "f4", "f8", "i4"]))
        self.rows = self.rng.choice([1, 2, 7, 16, 33, 64, 100])
        self.wildness = self.rng.choice([0, 0, 0.1])

    def small(self, x):
        return apply(Op.SUBTRACT, apply(Op.REMAINDER, x, 7), 3)

    def combination(self, x):
        return self.rng.choice([Op.ADD, Op.MAXIMUM])

    def elementwise(self, x):
        op = self.rng.choice([Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.MAXIMUM])
        return apply(op, x, self.like(x.shape, x.dtype))

    def fitted(self, y, carry):
        """A value of the shape and dtype of `carry` that depends on `y`."""
        y = build.cast(y, carry.dtype)
        if y.shape == carry.shape:
            return y
        if len(y.shape) == len(carry.shape) == 2 and y.shape[0] == carry.shape[0]:
            return self.small(build.matmul(y, self.like((y.shape[1], carry.shape[1]), y.dtype)))
        return self.small(apply(Op.ADD, carry, build.reshape(build.reduce(Op.MAXIMUM, y), ())))

    def repeated(self, x):
        rng, inner = self.rng, _LoopMaker(self.rng.randrange(2**32), self.depth + 1)
        inner.dtype, inner.rows, inner.widths = x.dtype, self.rows, self.widths
        length = rng.choice([0, 1, 1, 2, 3, 4, 5, 6])
        initial = [x] + [self.like(x.shape, x.dtype) for _ in range(rng.choice([0, 0, 1, 2]))]
        inner.pool += [inner.input(c.shape, c.dtype) for c in initial]
        carries, following, condition = list(inner.pool), [], None
        if rng.random() < 0.3:  # a while loop, which counts down
            counter, going = inner.input((), INDEX), inner.input((), build.BOOL)
            left = apply(Op.SUBTRACT, counter, 1)
            initial += [apply(Op.ADD, self.input((), INDEX), 2), build.constant(rng.random() < 0.9)]
            following, condition = [left, apply(Op.LESS, 0, left)], going.detail
        inner.grow()
        ends = [c if rng.random() < 0.1 else inner.fitted(inner.pick(), c) for c in carries]
        rows = rng.choices(inner.pool, k=rng.choice([0, 1, 1, 2]))
        if rng.random() < 0.3:
            inner.tests.append(build.everywhere(apply(Op.LESS, inner.pick(), rng.choice([3, 99]))))
        others = inner.sources[len(initial) :]
        by_row = [p for p in others if rng.random() < 0.3]
        fixed = [p for p in others if p not in by_row]
        numbers = {p: i for i, p in enumerate([*inner.sources[: len(initial)], *by_row, *fixed])}
        body = substitute(
            Graph((*ends, *following, *rows), checks=(*inner.tests,)),
            lambda p: parameter(numbers[p], p.shape, p.dtype),
        )
        results, checks = loop(
            body,
            initial,
            [self.sequence(length, p) for p in by_row],
            [self.like(p.shape, p.dtype) for p in fixed],
            length,
            trips=apply(Op.ADD, self.input((), INDEX), 2) if rng.random() < 0.3 else None,
            reverse=rng.random() < 0.4,
            condition=condition,
        )
        self.tests += checks
        self.pool += [y for y in results[1:] if y.size and y.dtype == x.dtype]
        return results[0]

    def sequence(self, length, row):
        shape = (length, *row.shape)
        return self.like(shape, row.dtype) if length else build.full(shape, 0, row.dtype)

    def grow(self):
        rng = self.rng
        moves = [self.elementwise] * 3 + [self.product] * 2
        rare = [self.reduction, self.gradient, self.concatenation, self.view, self.take]
        rare += [self.callback, self.scan, self.update] + [self.repeated] * 2 * (self.depth < 2)
        moves += rng.sample(rare, rng.choice([0, 0, 2, len(rare)]))
        for _ in range(rng.choice([1, 3, 8])):
            try:
                y = self.small(rng.choice(moves)(self.pick()))
            except Dropped:
                continue
            self.pool.append(build.cast(y, self.dtype))
