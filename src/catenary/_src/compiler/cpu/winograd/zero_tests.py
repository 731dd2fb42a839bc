"""Build the kernels that test, on every call, whether a `Convolution`'s weights contain a zero."""

import collections
import math

from catenary._src.compiler.cpu.winograd.convolutions import ArrayRole, Convolution
from catenary._src.compiler.ir.build import BOOL
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import Access, Buffer, FusedLoop, Instruction, Kernel


class ZeroTests:
    """One zero test for each distinct weight that the convolutions read.

    Attributes:
        kernels: The test kernels, with their dependencies set.
    """

    def __init__(self, convolutions: list[Convolution]) -> None:
        by_weight: dict[Access, FusedLoop] = {}
        self._own: dict[Convolution, FusedLoop] = {}
        self._by_pixels: dict[Access, list[FusedLoop]] = collections.defaultdict(list)
        for convolution in convolutions:
            if convolution.form.sought is not ArrayRole.WEIGHT:
                weight = _weight_matrix(convolution)
                test = by_weight.setdefault(weight, _any_zero(weight, convolution))
                self._own[convolution] = test
                self._by_pixels[convolution.given(convolution.form.other)].append(test)
        self.kernels = list(by_weight.values())

    def reads(self, convolution: Convolution, earlier: set[Kernel]) -> list[Access]:
        """Return the test results that `convolution` must read, among the `earlier` kernels.

        A weight's gradient does not read the weight itself. It uses the tests of the convolutions
        that read the same pixels: the forward pass and the image's gradient.
        """
        if convolution in self._own:
            tests = [self._own[convolution]]
        else:
            tests = [test for x in convolution.reads for test in self._by_pixels[x]]
        each_example = View.of(convolution.form.shape[:1], (0,))
        answers = (test.writes[0].buffer for test in dict.fromkeys(tests) if test in earlier)
        return [Access(answer, each_example) for answer in answers]


def _weight_matrix(convolution: Convolution) -> Access:
    """Return the convolution's weight as a matrix, with its unit-stride axis last."""
    buffer, view = convolution.given(ArrayRole.WEIGHT)
    *depth, outputs = convolution.form.own_weight(view).shape
    matrix = View.of((math.prod(depth), outputs), view.strides[-2:], view.offset)
    return Access(buffer, matrix if matrix.strides[1] == 1 else matrix.permute((1, 0)))


def _any_zero(weight: Access, convolution: Convolution) -> FusedLoop:
    dtype, shape = weight.buffer.dtype, weight.view.shape
    return FusedLoop(
        reads=[weight],
        writes=[Access(Buffer(1, BOOL), View.of(shape, (0, 0)))],
        after=[x for x in convolution.after if weight.buffer in (y.buffer for y in x.writes)],
        node=convolution.node,
        shape=shape,
        body=(
            Instruction(Op.INPUT, dtype, detail=0),
            Instruction(Op.CONSTANT, dtype, detail=bytes(dtype.itemsize)),
            Instruction(Op.EQUAL, BOOL, (0, 1)),
        ),
        results=(2,),
        combine=Op.MAXIMUM,
        reduces=True,
    )
