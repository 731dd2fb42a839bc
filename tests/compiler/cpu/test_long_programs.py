"""Nothing that LLVM or the planner works on as a whole grows with the length of a program."""

import math
import re

import numpy as np
import pytest

from catenary._src.compiler import cache
from catenary._src.compiler.cpu import target
from catenary._src.compiler.cpu.codegen import module, outlining
from catenary._src.compiler.cpu.plan import make_plan
from catenary._src.compiler.cpu.program import Program
from catenary._src.compiler.cpu.runtime.compilation import Compilation
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.build import apply
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.interpreter import interpret
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.passes.pipeline import optimize
from catenary._src.compiler.schedule import fuse
from tests.compiler.ir.nodes import given

X, W = given(0, (700, 16), "f8"), given(1, (16, 16), "f8")


def recurrence(length):
    """One stage with many kernels, and a sum of many products."""
    states = [X]
    for _ in range(length):
        states.append(apply(Op.TANH, build.matmul(states[-1], W)))
    return Graph((build.total(build.matmul(build.transpose(h), h) for h in states),))


def stages(length):
    """Many stages, and a check for each."""
    y, checks = W, []
    for _ in range(length):
        y = apply(Op.SUBTRACT, apply(Op.SIN, y), build.transpose(y))
        checks.append(build.everywhere(apply(Op.LESS, y, 1e6)))
    return Graph((y,), ((W, y),), tuple(checks))


def one_formula(length):
    """Elementwise work alone, whose second half uses each value of the first."""
    states = [W]
    for _ in range(length):
        states.append(apply(Op.ADD, apply(Op.MULTIPLY, states[-1], 0.5), W))
    return Graph((build.fold(Op.SUBTRACT, reversed(states)),))


PROGRAMS = pytest.mark.parametrize("program", [recurrence, stages, one_formula])


@pytest.fixture(autouse=True, params=[1, math.inf], ids=["tabled", "direct"])
def low_limits(request, monkeypatch):
    monkeypatch.setattr(cache, "look_up", lambda key: None)
    monkeypatch.setattr(cache, "keep", lambda key, code: None)
    monkeypatch.setattr(module, "TABLED_STAGES", request.param)
    monkeypatch.setattr(outlining, "LONGEST_PIECE", 8)
    monkeypatch.setattr(fuse, "LARGEST_LOOP", 8)


def inputs():
    rng = np.random.default_rng(0)
    return [rng.standard_normal(X.shape), rng.standard_normal(W.shape) / 4]


@PROGRAMS
def test_a_program_in_pieces_gives_the_interpreters_results(program):
    graph, ours, theirs = program(19), inputs(), inputs()
    found = Program(Compilation(graph, target.host(), is_optimized=False)).run(ours)
    for a, b in zip([*found, *ours], [*interpret(graph, theirs), *theirs], strict=True):
        np.testing.assert_allclose(a, b, 1e-7, 1e-12)


@pytest.mark.parametrize("failing", [0, 9, 18])
def test_a_check_in_any_piece_stops_the_step(failing):
    flags = given(0, (19,), "?")
    checks = tuple(build.reshape(build.narrow(flags, 0, i, 1), ()) for i in range(19))
    graph = Graph((), stages(19).stores, checks)
    arrays = [np.arange(19) != failing, inputs()[1]]
    assert Program(Compilation(graph, target.host())).run(arrays) is None
    assert (arrays[1] == inputs()[1]).all()


@pytest.mark.slow
@PROGRAMS
def test_no_function_grows_with_the_program(program):
    def longest(length):
        text = module.module_text(
            make_plan(optimize(program(length)), target.host()), target.host()
        )
        functions = re.findall(r"^define.*?^}", text, re.MULTILINE | re.DOTALL)
        return max(
            body.count("\n") for body in functions if '@"piece' not in body.partition("{")[2]
        )

    assert longest(200) < 1.2 * longest(100)


def test_the_lookups_of_many_time_steps_share_their_code():
    rows = [given(i + 1, (5,), "i8") for i in range(9)]
    graph = Graph(tuple(Node(Op.TAKE, (X, x), (5, 16), X.dtype) for x in rows))
    text = module.module_text(make_plan(graph, target.host()), target.host())
    assert len(re.findall(r'^define .*@"rows', text, re.MULTILINE)) == 1


@pytest.mark.parametrize("low_limits", [1], indirect=True)
def test_more_layers_of_one_form_add_no_code():
    def lines(length):
        plan = make_plan(optimize(Graph(stages(length).outputs)), target.host())
        assert len(plan.stages) >= length
        return module.module_text(plan, target.host()).count("\n")

    assert lines(60) == lines(6)
