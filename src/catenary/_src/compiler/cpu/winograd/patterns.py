"""Find the products that are convolutions, and replace them where Winograd is faster."""

import collections
import functools
import math
from collections.abc import Iterator

import numpy

from catenary._src.base.arrays import Shape
from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.cpu.tiling.rows import is_aligned
from catenary._src.compiler.cpu.winograd.convolutions import ArrayRole, Convolution, ConvolutionSpec
from catenary._src.compiler.cpu.winograd.filtering import Filter, paired, single
from catenary._src.compiler.cpu.winograd.zero_tests import ZeroTests
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import (
    Access,
    Buffer,
    FusedLoop,
    Kernel,
    Product,
    in_dependency_order,
)


def find_convolutions(kernels: list[Kernel], target: Target) -> list[Kernel]:
    """Replace im2col products by `Convolution` kernels where cheaper, keeping dependency order."""
    finder = _Finder(kernels, target)
    new: dict[Kernel, list[Kernel]] = {kernel: [kernel] for kernel in kernels}
    convolutions = []
    for product in kernels if target.winograd else ():
        if not isinstance(product, Product) or len(product.writes[0].view.shape) > 2:
            continue
        if options := [x for x in finder.readings(product) if x[0].form.is_worthwhile]:
            convolution, replaced = min(options, key=lambda x: x[0].form.cost)
            new.update({kernel: [] for kernel in replaced} | {replaced[-1]: [convolution]})
            convolutions.append(convolution)
    tests = ZeroTests(convolutions)
    kept: list[Kernel] = []
    for old in in_dependency_order([*tests.kernels, *kernels]):
        for kernel in new.get(old, [old]):
            if isinstance(kernel, Convolution):
                kept += finder.weights_at_points(kernel)
                kernel.reads += tests.reads(kernel, earlier=set(kept))
            kept.append(kernel)
    read = {access.buffer for kernel in kept for access in kernel.reads}
    unread = {loop for buffer, loop in finder.unfoldings.items() if buffer not in read}
    for kernel in kept:
        kernel.after = [x for old in kernel.after if old not in unread for x in new[old]]
    return [kernel for kernel in kept if kernel not in unread]


#: A candidate `Convolution` and the kernels that it replaces. It takes the position of the last.
Reading = tuple[Convolution, list[Kernel]]


class _Finder:
    def __init__(self, kernels: list[Kernel], target: Target) -> None:
        self.target = target
        self.readers: dict[Buffer, list[Kernel]] = collections.defaultdict(list)
        self.writers: dict[Buffer, list[Kernel]] = collections.defaultdict(list)
        self.unfoldings: dict[Buffer, FusedLoop] = {}
        self.at_points: dict[tuple[object, ...], Buffer] = {}
        for kernel in kernels:
            for access in kernel.reads:
                self.readers[access.buffer].append(kernel)
            for access in kernel.writes:
                self.writers[access.buffer].append(kernel)

    def readings(self, product: Product) -> Iterator[Reading]:
        """Yield each way to interpret `product` as a convolution or as one of its gradients."""
        (a, b), (c,) = product.reads, product.writes
        is_alone = self.writers[c.buffer] == [product]
        match self.writers[a.buffer]:
            case [FusedLoop(is_copy=True) as loop] if a.buffer.is_temporary and _is_all(
                loop.writes[0]
            ):
                self.unfoldings[a.buffer] = loop
                if _is_all(a) and is_alone:
                    yield from self.reading(ArrayRole.RESULT, c, b, loop.reads[0], [product])
                if _is_all(_transposed(a)):
                    yield from self.reading(ArrayRole.WEIGHT, b, c, loop.reads[0], [product])
        match self.readers[c.buffer]:
            case [FusedLoop(combine=Op.ADD, reduces=False, body=(_,), reads=[patches]) as loop] if (
                is_alone and c.buffer.is_temporary and _is_all(patches)
            ):
                image = loop.writes[0]
                first, *others = self.writers[image.buffer]
                if others == [loop] and _fills_with_zeros(first):
                    replaced = [first, product, loop]
                    yield from self.reading(ArrayRole.IMAGE, a, _transposed(b), image, replaced)

    def reading(
        self,
        sought: ArrayRole,
        result: Access,
        weight: Access,
        image: Access,
        replaced: list[Kernel],
    ) -> Iterator[Reading]:
        """Yield candidates for `result = image @ weight`, where `image` is a view of windows."""
        windows, (depth, outputs) = image.view, weight.view.shape
        if windows.strides[-1:] != (1,) or result.view.strides[1] != 1:
            return
        for rank in range(1, len(windows.shape) // 2):
            first = len(windows.shape) - 2 * rank - 1  # the first axis that counts windows
            leading = [axis for axis in range(first) if windows.shape[axis] > 1]
            if len(leading) != 1 or math.prod(windows.shape[-1 - rank :]) != depth:
                continue
            axes = [*leading, *range(first, len(windows.shape))]
            shape = (*(windows.shape[axis] for axis in axes), outputs)
            rows, columns = shape[: 1 + rank], shape[1 + rank : -1]
            down, across = weight.view.strides
            strides = (
                (*_split(rows, result.view.strides[0]), *[0] * len(columns), 1),
                (*[0] * len(rows), *_split(columns, down), across),
                (*(windows.strides[axis] for axis in axes), 0),
            )
            parts = [
                Access(x.buffer, View.of(shape, steps, x.view.offset))
                for x, steps in zip((result, weight, image), strides, strict=True)
            ]
            if sought is ArrayRole.IMAGE and (windows.offset or not is_aligned(parts[sought], 0)):
                continue  # each call starts by clearing its examples' share of the buffer
            if sought is ArrayRole.IMAGE and _under_one_tap(parts[sought].view, rank).may_overlap:
                continue  # the direct sum adds a tap of several windows at once
            views = tuple(x.view._replace(offset=0) for x in parts)
            filters = _filters(views[ArrayRole.IMAGE], rank)
            form = ConvolutionSpec(sought, result.buffer.dtype, views, filters, self.target)
            kernel = Convolution(
                form=form,
                reads=[parts[part] for part in ArrayRole if part is not sought],
                writes=[parts[sought]],
                workspace=Buffer(form.workspace_size, form.dtype),
                after=[x for old in replaced for x in old.after if x not in replaced],
                node=next(x.node for x in replaced if isinstance(x, Product)),
                may_cancel=any(x.may_cancel for x in replaced),
            )
            yield kernel, replaced

    def weights_at_points(self, convolution: Convolution) -> list[Kernel]:
        """Append the transformed weight to the reads, and return any new kernel that makes it."""
        form = convolution.form
        if form.sought is ArrayRole.WEIGHT:
            return []
        buffer, view = convolution.given(ArrayRole.WEIGHT)
        layout, taps = form.panels, math.prod(form.taps)
        matrix = functools.reduce(numpy.kron, map(numpy.array, form.matrices(ArrayRole.WEIGHT)))
        factors = Node(
            Op.CONSTANT, (), matrix.shape, form.dtype, matrix.astype(form.dtype).tobytes()
        )
        channel, output = view.strides[-2:]
        down, across = (channel, output) if form.sought is ArrayRole.RESULT else (output, channel)
        points, panels, depth, width = layout.shape
        source = View.of(
            (depth, panels, taps, width),
            (down, width * across, form.width(ArrayRole.IMAGE) * channel, across),
            view.offset,
        )
        key = buffer, source, factors
        made: list[Kernel] = []
        if key not in self.at_points:
            self.at_points[key] = Buffer(points * layout.strides[0], form.dtype)
            left = View.dense(factors.shape).broadcast((depth, panels, points, taps))
            table = Buffer(factors.size, form.dtype, factors)
            reads = [Access(table, left), Access(buffer, source)]
            target = Access(self.at_points[key], View.of(*layout).permute((2, 1, 0, 3)))
            made.append(Product(reads=reads, writes=[target], node=convolution.node))
        whole = self.at_points[key]
        convolution.reads.append(Access(whole, View.of((form.shape[0], whole.size), (0, 1))))
        return made


def _under_one_tap(image: View, rank: int) -> View:
    """Restrict an image view to one tap, leaving the axes (example, *window, channel)."""
    axes = [*range(1 + rank), -2]
    return View.of([image.shape[i] for i in axes], [image.strides[i] for i in axes])


def _filters(image: View, rank: int) -> tuple[Filter, ...]:
    filters = []
    for axis in range(1, 1 + rank):
        taps, between, within = image.shape[axis + rank], *image.strides[axis:-2:rank]
        overlap = within and between % within == 0 and 0 < between // within < taps
        filters.append(paired(taps, between // within) if overlap else single(taps))
    return tuple(filters)


def _split(shape: Shape, stride: int) -> list[int]:
    return [stride * step for step in View.dense(shape).strides]


def _transposed(matrix: Access) -> Access:
    return Access(matrix.buffer, matrix.view.permute((1, 0)))


def _is_all(access: Access) -> bool:
    return access.view.is_dense and access.view.size == access.buffer.size


def _fills_with_zeros(kernel: Kernel) -> bool:
    match kernel:
        case FusedLoop(body=(step,), writes=[whole], combine=None) if step.op is Op.CONSTANT:
            return _is_all(whole) and not any(step.detail)
    return False
