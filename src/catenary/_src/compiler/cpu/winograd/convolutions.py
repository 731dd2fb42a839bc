"""The Winograd `Convolution` kernel, with its memory layouts and its cost model.

Terms used throughout this package:

- A *window* is the input patch of one output position, and a *tap* is a position in a window.
- A *block* is the Winograd tile: two neighbouring windows along each spatial axis, or one along an
  axis where windows do not overlap.
- A *point* is one position in the Winograd domain. An array "at the points" has been transformed.
- The *sought* array is the one being computed, and the other two are *given*.
- *Pixels* are the image or the result, as opposed to the weight.
"""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from catenary._src.base.arrays import Shape
from catenary._src.compiler.cpu.gemm.products import panel_width
from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.cpu.winograd.filtering import Filter, Matrix
from catenary._src.compiler.ir.graph import DType
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import Access, Kernel

#: Use Winograd only if its estimated cost is below this fraction of the direct product's.
WORTHWHILE = 0.95
#: The cost, in multiply-adds, of transforming one vector at one point, for pixels and for weights.
PIXEL_COST = 7
WEIGHT_COST = 48
#: Repairing a weight's gradient costs about one multiply-add for each tap in this many blocks.
REPAIR_BLOCKS = 4
MAX_POINTS = 100
#: The memory budget for one batch of transformed blocks, and the minimum blocks in a batch.
BATCH_BYTES = 192 * 1024
LEAST_BLOCKS = 36
#: The minimum doubles for a weight's gradient, and for transformed weights above this size, which
#: do not stay in a near cache.
FAR_BYTES = 512 * 1024


class ArrayRole(enum.IntEnum):
    """The three arrays of a convolution, or their gradients."""

    RESULT, WEIGHT, IMAGE = range(3)


_PIXELS = ArrayRole.IMAGE, ArrayRole.RESULT


class WorkspaceRegion(enum.Enum):
    """The regions of a convolution's workspace, other than the transformed `ArrayRole` arrays."""

    #: Two dummy rows for the missing windows of edge blocks: zeros to read, and a row to write to.
    SPARE = enum.auto()
    #: When computing pixels: packed weights for the direct sum, and its result for one example.
    PANEL, EXAMPLE = enum.auto(), enum.auto()
    #: When computing the weight: one input channel's taps before and after `filter_repair`, and the
    #: direct sums for one vector of its filters.
    TAPS, REPAIRED, FILTERS = enum.auto(), enum.auto(), enum.auto()
    #: The bit masks of `filter_repair`: for one line of windows, and for each tap and channel.
    LINE, HAS_TERMS = enum.auto(), enum.auto()


class ConvolutionSpec(NamedTuple):
    """Everything that determines a convolution's code. Equal forms share one function.

    Attributes:
        sought: The array that is computed from the other two.
        views: A view of each array over the indices (example, *window, *tap, channel, output).
        filters: The transform matrices of each spatial axis.
    """

    sought: ArrayRole
    dtype: DType
    views: tuple[View, ...]
    filters: tuple[Filter, ...]
    target: Target

    @property
    def shape(self) -> Shape:
        return self.views[0].shape

    @property
    def counts(self) -> Shape:
        """The number of windows along each spatial axis."""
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

    def matrices(self, part: ArrayRole) -> list[Matrix]:
        """Return the transform matrix of `part` for each spatial axis."""
        return [(f.result, f.weight, f.image)[part] for f in self.filters]

    def grid(self, part: ArrayRole) -> Shape:
        """Return the shape of one transformed block of `part`."""
        return tuple(map(len, self.matrices(part)))

    def width(self, part: ArrayRole) -> int:
        """Return the length of the last axis of `part`: input channels or output channels."""
        return self.shape[-2 if part is ArrayRole.IMAGE else -1]

    def own_weight(self, view: View) -> View:
        """Drop the broadcast axes of a weight's view, leaving (*tap, channel, output)."""
        first = 1 + len(self.filters)
        return View.of(view.shape[first:], view.strides[first:], view.offset)

    def vectors(self, part: ArrayRole) -> int:
        return -(-self.width(part) // self.target.lanes(self.dtype))

    def pitch(self, part: ArrayRole) -> int:
        """Return the row stride of transformed `part`: whole vectors, avoiding cache conflicts."""
        vectors = self.vectors(part)
        is_crowding = vectors * self.target.vector_bytes % 512 == 0
        return (vectors + is_crowding) * self.target.lanes(self.dtype)

    def planes(self, part: ArrayRole, rows: int) -> View:
        """Return the layout (point, row, element) of transformed `part`."""
        plane = rows * self.pitch(part) + self.target.lanes(self.dtype)
        shape = math.prod(self.grid(part)), rows, self.width(part)
        return View.of(shape, (plane, self.pitch(part), 1))

    @property
    def other(self) -> ArrayRole:
        """The array that the weight multiplies, when pixels are being computed."""
        return ArrayRole.IMAGE if self.sought is ArrayRole.RESULT else ArrayRole.RESULT

    @property
    def panels(self) -> View:
        """The packed layout (point, panel, depth, column) of the transformed input weights."""
        n, depth = self.width(self.sought), self.width(self.other)
        width = panel_width(self.target, self.dtype, n)
        width, pitch = (n, self.pitch(self.sought)) if n % width else (width, width)
        plane = n // width * depth * pitch + self.target.lanes(self.dtype)
        return View((self.points, n // width, depth, width), (plane, depth * pitch, pitch, 1), 0)

    @property
    def least_blocks(self) -> int:
        """The number of blocks that amortises one pass over the weights."""
        weights = self.points * math.prod(self.shape[-2:]) * self.dtype.itemsize
        return LEAST_BLOCKS * (2 if self.sought is ArrayRole.WEIGHT or weights > FAR_BYTES else 1)

    @property
    def most_blocks(self) -> int:
        """The number of transformed blocks that the workspace holds."""
        block = sum(math.prod(self.grid(part)) * self.pitch(part) for part in _PIXELS)
        return max(BATCH_BYTES // (block * self.dtype.itemsize), self.least_blocks)

    @property
    def mask_bits(self) -> int:
        """The number of outputs in one bit mask, which is as wide as one element."""
        return 8 * self.dtype.itemsize

    def work_areas(self) -> dict[ArrayRole | WorkspaceRegion, View]:
        """Return the workspace's regions in memory order. Each array is stored transformed."""
        areas: dict[ArrayRole | WorkspaceRegion, View] = {
            x: self.planes(x, self.most_blocks) for x in _PIXELS
        }
        areas[WorkspaceRegion.SPARE] = View.dense((2, max(map(self.pitch, _PIXELS))))
        taps = math.prod(self.taps)
        if self.sought is ArrayRole.WEIGHT:
            masks = -(-self.width(ArrayRole.RESULT) // self.mask_bits)
            areas[ArrayRole.WEIGHT] = self.planes(ArrayRole.WEIGHT, self.width(ArrayRole.IMAGE))
            areas[WorkspaceRegion.TAPS] = areas[WorkspaceRegion.REPAIRED] = View.dense(
                (taps, self.pitch(ArrayRole.WEIGHT))
            )
            areas[WorkspaceRegion.FILTERS] = View.dense((taps, self.target.lanes(self.dtype)))
            areas[WorkspaceRegion.HAS_TERMS] = View.dense(
                (taps, masks, self.pitch(ArrayRole.IMAGE))
            )
            areas[WorkspaceRegion.LINE] = View.dense((self.counts[-1],))
        else:
            width = panel_width(self.target, self.dtype, self.width(self.sought))
            areas[WorkspaceRegion.PANEL] = View.dense((taps, self.width(self.other), width))
            areas[WorkspaceRegion.EXAMPLE] = View.dense((self.views[self.sought].strides[0],))
        end = 0
        for name, area in areas.items():
            areas[name], end = area._replace(offset=end), end + area.shape[0] * area.strides[0]
        return areas

    @property
    def workspace_size(self) -> int:
        return max(area.bounds()[1] + 1 for area in self.work_areas().values())

    @property
    def cost(self) -> int:
        """The estimated number of vector instructions with Winograd's algorithm."""
        depth, columns = self._product()
        moves = sum(math.prod(self.grid(part)) * self.vectors(part) for part in _PIXELS)
        blocks = self.shape[0] * math.prod(self.blocks)
        products = (blocks + WEIGHT_COST) * depth * columns
        repairs = blocks * math.prod(self.taps) // REPAIR_BLOCKS * (self.sought is ArrayRole.WEIGHT)
        return self.points * products + blocks * moves * PIXEL_COST + repairs * depth * columns

    @property
    def plain_cost(self) -> int:
        """The estimated number of vector instructions with a plain matrix product."""
        depth, columns = self._product()
        if self.sought is ArrayRole.IMAGE:  # col2im stores the patches, and then sums them
            return math.prod(self.shape[:-1]) * (depth + 4) // self.target.lanes(self.dtype)
        return math.prod(self.shape[:-2]) * depth * columns

    @property
    def is_worthwhile(self) -> bool:
        is_paired = any(f.windows > 1 for f in self.filters)
        return is_paired and self.points <= MAX_POINTS and self.cost < WORTHWHILE * self.plain_cost

    def _product(self) -> tuple[int, int]:
        if self.sought is ArrayRole.IMAGE:
            return self.width(ArrayRole.RESULT), self.vectors(ArrayRole.IMAGE)
        return self.width(ArrayRole.IMAGE), self.vectors(ArrayRole.RESULT)


@dataclass(eq=False, kw_only=True)
class Convolution(Kernel):
    """A kernel that computes one `ArrayRole` from the other two, which are its first two reads.

    The kernel accumulates into a weight's gradient, like a `Product`, and overwrites an image or a
    result. If the weight is an input, the third read is the transformed weight. The remaining reads
    are booleans that say whether the weights contain a zero. If any is true, the kernel falls back
    to the direct sum.
    """

    form: ConvolutionSpec

    def given(self, part: ArrayRole) -> Access:
        return self.reads[[x for x in ArrayRole if x is not self.form.sought].index(part)]
