"""An op or a kind of kernel that has no case fails loudly, and is not taken for another."""

import dataclasses
import enum

import pytest

from catenary._src.compiler.cpu.tiling.stages import plan_stages
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.passes.exact import rounds_as_numpy
from catenary._src.compiler.schedule.fuse import fuse
from catenary._src.compiler.schedule.kernels import Kernel
from tests.compiler.ir.nodes import given

FOURIER = enum.Enum("Op", ["FOURIER"]).FOURIER


def graph_with_a_new_op(arity):
    x = given(0, (4,))
    return Graph((build.apply(Op.NEGATIVE, Node(FOURIER, [x] * arity, x.shape, x.dtype)),))


@pytest.mark.parametrize("arity", [0, 1, 2])
def test_fusion_names_an_op_that_it_does_not_know(arity):
    with pytest.raises(NotImplementedError, match="FOURIER"):
        fuse(graph_with_a_new_op(arity))


def test_an_unknown_op_does_not_count_as_exact():
    assert rounds_as_numpy(Graph((build.apply(Op.NEGATIVE, given(0, (4,))),)))
    assert not rounds_as_numpy(graph_with_a_new_op(1))


def test_tiling_names_a_kernel_that_it_does_not_know():
    @dataclasses.dataclass(eq=False, kw_only=True)
    class Sort(Kernel):
        pass

    with pytest.raises(NotImplementedError, match="Sort"):
        plan_stages([Sort(reads=[], writes=[])])
