"""Random nests of loops, branches and `vmap`, compiled, against plain Python."""

import random

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from tests.compiler.capture.twins import assert_same
from tests.transforms.test_control_flow import (
    OURS,
    PYTHON,
    first_order,
    forward_of_reverse,
    natively,
    points,
    reverse_of_taylor,
    taylor,
)

STEPS = [
    lambda w, a, b: F.tanh(w @ a + b),
    lambda w, a, b: F.sin(a) * b,
    lambda w, a, b: F.gradient_clip(a + b, 0.5),
    lambda w, a, b: a,
    lambda w, a, b: b[::-1] - a.array / 2,
    lambda w, a, b: ct.as_variable(np.ones(3)),
    lambda w, a, b: F.relu(a) + w[1] * F.mean(b),
]


def expression(rng, depth):
    """Make a function of a namespace, a matrix and a list of vectors, which gives a vector."""
    i, j, reverse, checkpoint = (rng.randrange(100) for _ in range(4))
    if not depth:
        step = rng.choice(STEPS)
        return lambda m, w, vs: step(w, vs[-1 - i % 2], vs[j % len(vs)])
    f, g = expression(rng, depth - 1), expression(rng, rng.randrange(depth))

    def chain(m, w, vs):
        return g(m, w, [*vs, f(m, w, vs)])

    def scanned(m, w, vs):
        def body(carry, row):
            y = f(m, w, [*vs, carry[1], row, carry[0]])
            return (F.sin(y), carry[j % 2]), g(m, w, [*vs, y])

        init, rows = (vs[i % len(vs)], vs[-1]), F.stack([*w, vs[0], vs[-1]])
        last, ys = m.scan(body, init, rows, reverse=reverse % 2 == 0, checkpoint=checkpoint < 25)
        return [last[0], last[1] + ys[1], F.mean(ys, axis=0)][i % 3]

    def repeated(m, w, vs):
        def body(state):
            v = F.sin(f(m, w, [*vs, state[1]]))
            return state[0] + 0.3 + v[0] ** 2, v

        start = vs[j % len(vs)][0] ** 2, vs[-1]
        time, v = m.while_loop(lambda state: state[0].array < 0.9, body, start, max_steps=4)
        return v * time

    def branched(m, w, vs):
        s = vs[j % len(vs)][i % 3] + 0.01
        return m.cond(
            s.array > 0,
            lambda v: f(m, w, [*vs, v]) * F.sqrt(s),
            lambda v: g(m, w, [*vs, v]) * F.sqrt(-s),
            vs[-1],
        )

    def mapped(m, w, vs):
        return F.mean(m.vmap(lambda v: f(m, w, [*vs, v]))(F.stack([vs[-1], -vs[0]])), axis=0)

    return rng.choice([chain, scanned, scanned, repeated, branched, mapped])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(20), 39, 59])
def test_a_random_program(seed):
    rng = random.Random(seed)
    program = expression(rng, 2 + seed % 2)
    derivative = [first_order, first_order, taylor, forward_of_reverse, reverse_of_taylor][seed % 5]

    def run(m, w, x):
        def loss(w, x):
            return F.sum(F.sin(program(m, ct.as_variable(w), list(ct.as_variable(x)))))

        return derivative(loss, w, x)

    compiled = natively(lambda w, x: run(OURS, w, x))
    for point in points():
        expected = run(PYTHON, *point)
        assert_same(run(OURS, *point), expected, rtol=1e-7, atol=1e-9)
        assert_same(compiled(*point), expected, rtol=1e-7, atol=1e-9)
