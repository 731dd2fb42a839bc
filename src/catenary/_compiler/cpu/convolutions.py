"""Finding the products that are convolutions, where minimal filtering does them in less time."""

import collections
import enum
import functools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy

from catenary._backend.arrays import Shape
from catenary._compiler.cpu.filtering import Filter, paired, single
from catenary._compiler.cpu.products import panel_width
from catenary._compiler.cpu.target import Target
from catenary._compiler.ir.graph import DType, Node
from catenary._compiler.ir.ops import Op
from catenary._compiler.ir.view import View
from catenary._compiler.passes.kernels import Access, Buffer, Kernel, Loop, Product

#: The estimate must fall below this share of the plain product's.
WORTHWHILE = 0.95
#: The costs, in multiply-adds, of taking one vector to or from a point: of pixels, and of weights.
PIXEL_COST = 7
WEIGHT_COST = 48
MAX_POINTS = 100
#: What the points of one batch of blocks should fit in, and the fewest blocks in it.
BATCH_BYTES = 192 * 1024
LEAST_BLOCKS = 36
#: Twice as many pay for weights that are added to, or are larger than this and so further away.
FAR_BYTES = 512 * 1024


class Part(enum.IntEnum):
    """The three arrays of a convolution, or their gradients."""

    RESULT, WEIGHT, IMAGE = range(3)


class Form(NamedTuple):
    """What decides a convolution's code. A *block* is a pair of windows along each axis of space.

    Attributes:
        sought: The array that is computed from the other two.
        views: Each Part over the indices (example, *window, *tap, channel, output).
    """

    sought: Part
    dtype: DType
    views: tuple[View, ...]
    filters: tuple[Filter, ...]
    target: Target

    @property
    def shape(self) -> Shape:
        return self.views[0].shape

    @property
    def counts(self) -> Shape:
        """The windows along each axis."""
        return self.shape[1 : 1 + len(self.filters)]

    @property
    def taps(self) -> Shape:
        return self.shape[1 + len(self.filters) : -2]

    @property
    def blocks(self) -> Shape:
        return tuple(-(-n // f.windows) for n, f in zip(self.counts, self.filters, strict=True))

    @property
    def points(self) -> int:
        return math.prod(f.points for f in self.filters)

    def width(self, part: Part) -> int:
        """The length of the last axis of an array."""
        return self.shape[-2 if part is Part.IMAGE else -1]

    def vectors(self, part: Part) -> int:
        return -(-self.width(part) // self.target.lanes(self.dtype))

    def pitch(self, part: Part) -> int:
        """The length of a row at a point: whole vectors, and never a step that crowds the cache."""
        vectors = self.vectors(part)
        is_crowding = vectors * self.target.vector_bytes % 512 == 0
        return (vectors + is_crowding) * self.target.lanes(self.dtype)

    def planes(self, part: Part, rows: int) -> View:
        """The layout (point, row, element) of one array at the points."""
        plane = rows * self.pitch(part) + self.target.lanes(self.dtype)
        return View.of((self.points, rows, self.width(part)), (plane, self.pitch(part), 1))

    @property
    def other(self) -> Part:
        """The array that the weights multiply, if they are given."""
        return Part.IMAGE if self.sought is Part.RESULT else Part.RESULT

    @property
    def panels(self) -> View:
        """The layout (point, panel, depth, column) of given weights at the points."""
        n, depth = self.width(self.sought), self.width(self.other)
        width = panel_width(self.target, self.dtype, n)
        width, pitch = (n, self.pitch(self.sought)) if n % width else (width, width)
        plane = n // width * depth * pitch + self.target.lanes(self.dtype)
        return View((self.points, n // width, depth, width), (plane, depth * pitch, pitch, 1), 0)

    @property
    def least_blocks(self) -> int:
        """How many blocks pay for going through the weights."""
        weights = self.points * math.prod(self.shape[-2:]) * self.dtype.itemsize
        return LEAST_BLOCKS * (2 if self.sought is Part.WEIGHT or weights > FAR_BYTES else 1)

    @property
    def most_blocks(self) -> int:
        """How many blocks are at the points at one time."""
        row = (self.pitch(Part.IMAGE) + self.pitch(Part.RESULT)) * self.dtype.itemsize
        return max(BATCH_BYTES // (self.points * row), self.least_blocks)

    def work_areas(self) -> list[View]:
        """Where its workspace has the image and the result at the points, two spare rows, and for
        weights that are sought, their values at the points and at the taps."""
        spare = max(self.pitch(Part.IMAGE), self.pitch(Part.RESULT))
        areas = [self.planes(part, self.most_blocks) for part in (Part.IMAGE, Part.RESULT)]
        areas.append(View.dense((2, spare)))
        if self.sought is Part.WEIGHT:
            areas.append(weights := self.planes(Part.WEIGHT, self.width(Part.IMAGE)))
            areas.append(weights.narrow(0, 0, math.prod(self.taps)))
        end = 0
        for i, area in enumerate(areas):
            areas[i], end = area._replace(offset=end), end + area.shape[0] * area.strides[0]
        return areas

    @property
    def cost(self) -> int:
        """Roughly the vector instructions."""
        depth, columns = self._product()
        moves = self.vectors(Part.IMAGE) + self.vectors(Part.RESULT)
        blocks = self.shape[0] * math.prod(self.blocks)
        products = (blocks + WEIGHT_COST) * depth * columns
        return self.points * (products + blocks * moves * PIXEL_COST)

    @property
    def plain_cost(self) -> int:
        depth, columns = self._product()
        if self.sought is Part.IMAGE:  # its patches are stored, and then added up
            return math.prod(self.shape[:-1]) * (depth + 4) // self.target.lanes(self.dtype)
        return math.prod(self.shape[:-2]) * depth * columns

    @property
    def is_worthwhile(self) -> bool:
        is_paired = any(f.windows > 1 for f in self.filters)
        return is_paired and self.points <= MAX_POINTS and self.cost < WORTHWHILE * self.plain_cost

    def _product(self) -> tuple[int, int]:
        if self.sought is Part.IMAGE:
            return self.width(Part.RESULT), self.vectors(Part.IMAGE)
        return self.width(Part.IMAGE), self.vectors(Part.RESULT)


@dataclass(eq=False, kw_only=True)
class Convolution(Kernel):
    """Computes one Part from the other two, which are its first reads.

    It adds to weights, as a term of a product does, and overwrites either other Part. Given weights
    are read a second time, at the points.
    """

    form: Form


def is_enabled() -> bool:
    return os.environ.get("CATENARY_WINOGRAD", "").strip() != "0"


def find_convolutions(kernels: list[Kernel], target: Target) -> list[Kernel]:
    """The same work in the same order, with a Convolution wherever it is the quicker way."""
    finder = _Finder(kernels, target)
    new: dict[Kernel, list[Kernel]] = {kernel: [kernel] for kernel in kernels}
    for product in kernels if is_enabled() else ():
        if not isinstance(product, Product) or len(product.writes[0].view.shape) > 2:
            continue
        if options := [x for x in finder.readings(product) if x[0].form.is_worthwhile]:
            convolution, replaced = min(options, key=lambda x: x[0].form.cost)
            new.update({kernel: [] for kernel in replaced})
            new[replaced[-1]] = [*finder.weights_at_points(convolution), convolution]
    kept = [kernel for group in new.values() for kernel in group]
    read = {access.buffer for kernel in kept for access in kernel.reads}
    unread = {loop for buffer, loop in finder.unfoldings.items() if buffer not in read}
    for kernel in kept:
        kernel.after = [x for old in kernel.after if old not in unread for x in new[old][-1:]]
    return [kernel for kernel in kept if kernel not in unread]


#: A Convolution, and the kernels that it stands for. It runs in the place of the last.
Reading = tuple[Convolution, list[Kernel]]


class _Finder:
    def __init__(self, kernels: list[Kernel], target: Target) -> None:
        self.target = target
        self.readers: dict[Buffer, list[Kernel]] = collections.defaultdict(list)
        self.writers: dict[Buffer, list[Kernel]] = collections.defaultdict(list)
        self.unfoldings: dict[Buffer, Loop] = {}
        self.at_points: dict[tuple[object, ...], Buffer] = {}
        for kernel in kernels:
            for access in kernel.reads:
                self.readers[access.buffer].append(kernel)
            for access in kernel.writes:
                self.writers[access.buffer].append(kernel)

    def readings(self, product: Product) -> Iterator[Reading]:
        (a, b), (c,) = product.reads, product.writes
        is_alone = self.writers[c.buffer] == [product]
        match self.writers[a.buffer]:
            case [Loop(is_copy=True) as loop] if a.buffer.is_temporary and _is_all(loop.writes[0]):
                self.unfoldings[a.buffer] = loop
                if _is_all(a) and is_alone:
                    yield from self.reading(Part.RESULT, c, b, loop.reads[0], [product])
                if _is_all(_transposed(a)):
                    yield from self.reading(Part.WEIGHT, b, c, loop.reads[0], [product])
        match self.readers[c.buffer]:
            case [Loop(combine=Op.ADD, reduces=False, body=(_,), reads=[patches]) as loop] if (
                is_alone and c.buffer.is_temporary and _is_all(patches)
            ):
                image = loop.writes[0]
                first, *others = self.writers[image.buffer]
                if others == [loop] and _fills_with_zeros(first):
                    replaced = [first, product, loop]
                    yield from self.reading(Part.IMAGE, a, _transposed(b), image, replaced)

    def reading(
        self, sought: Part, result: Access, weight: Access, image: Access, replaced: list[Kernel]
    ) -> Iterator[Reading]:
        """`image` is windows, and `result` is their product with `weight` as matrices."""
        windows, (depth, outputs) = image.view, weight.view.shape
        if windows.strides[-1:] != (1,) or result.view.strides[1] != 1:
            return
        for rank in range(1, len(windows.shape) // 2):
            first = len(windows.shape) - 2 * rank - 1  # of the axes of windows
            leading = [axis for axis in range(first) if windows.shape[axis] > 1]
            if len(leading) != 1 or math.prod(windows.shape[-1 - rank :]) != depth:
                continue
            axes = [*leading, *range(first, len(windows.shape))]
            shape = (*(windows.shape[axis] for axis in axes), outputs)
            rows, columns = shape[: 1 + rank], shape[1 + rank : -1]
            strides = (
                (*_split(rows, result.view.strides[0]), *[0] * len(columns), 1),
                (
                    *[0] * len(rows),
                    *_split(columns, weight.view.strides[0]),
                    weight.view.strides[1],
                ),
                (*(windows.strides[axis] for axis in axes), 0),
            )
            parts = [
                Access(x.buffer, View.of(shape, steps, x.view.offset))
                for x, steps in zip((result, weight, image), strides, strict=True)
            ]
            if sought is Part.IMAGE and not _is_in_examples(parts[sought]):
                continue
            views = tuple(x.view._replace(offset=0) for x in parts)
            filters = _filters(views[Part.IMAGE], rank)
            form = Form(sought, result.buffer.dtype, views, filters, self.target)
            end = form.work_areas()[-1]
            workspace = Buffer(end.offset + end.shape[0] * end.strides[0], form.dtype)
            written = parts.pop(sought)
            after = [x for kernel in replaced for x in kernel.after]
            kernel = Convolution(reads=parts, writes=[written], form=form, workspace=workspace)
            product = next(x for x in replaced if isinstance(x, Product))
            after = [x for x in after if x not in replaced]
            yield replace(kernel, after=after, node=product.node), replaced

    def weights_at_points(self, convolution: Convolution) -> list[Kernel]:
        """Give it its third read, and return what must run first to make that."""
        form = convolution.form
        if form.sought is Part.WEIGHT:
            return []
        buffer, view = convolution.reads[form.sought is Part.IMAGE]
        layout, taps = form.panels, math.prod(form.taps)
        matrix = functools.reduce(numpy.kron, [numpy.array(f.weight) for f in form.filters])
        factors = Node(
            Op.CONSTANT, (), matrix.shape, form.dtype, matrix.astype(form.dtype).tobytes()
        )
        channel, output = view.strides[-2:]
        down, across = (channel, output) if form.sought is Part.RESULT else (output, channel)
        points, panels, depth, width = layout.shape
        source = View.of(
            (depth, panels, taps, width),
            (down, width * across, form.width(Part.IMAGE) * channel, across),
            view.offset,
        )
        key, made = (buffer, source, factors), []
        if key not in self.at_points:
            self.at_points[key] = Buffer(points * layout.strides[0], form.dtype)
            left = View.dense(factors.shape).broadcast((depth, panels, points, taps))
            reads = [
                Access(Buffer(factors.size, form.dtype, factors), left),
                Access(buffer, source),
            ]
            target = Access(self.at_points[key], View.of(*layout).permute((2, 1, 0, 3)))
            made.append(Product(reads=reads, writes=[target], node=convolution.node))
        whole = self.at_points[key]
        convolution.reads.append(Access(whole, View.of((form.shape[0], whole.size), (0, 1))))
        return [*made]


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


def _is_in_examples(access: Access) -> bool:
    """Whether each example starts, and stays in, its own equal share of the buffer."""
    view = access.view
    is_shared_out = view.shape[0] * view.strides[0] == access.buffer.size and not view.offset
    return is_shared_out and view.narrow(0, 0, 1).bounds()[1] < view.strides[0]


def _fills_with_zeros(kernel: Kernel) -> bool:
    match kernel:
        case Loop(body=(step,), writes=[whole], combine=None) if step.op is Op.CONSTANT:
            return _is_all(whole) and not any(step.detail)
    return False
