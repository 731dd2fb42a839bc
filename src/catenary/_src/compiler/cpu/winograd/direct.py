"""Emit a `Convolution` as a direct sum: the fallback where Winograd's result would be wrong.

The sums are matrix products that read the windows in place.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from catenary._src.compiler.cpu.codegen.emitter import BIT, I64, POINTER, Emitter, Index, Value
from catenary._src.compiler.cpu.gemm import gemm
from catenary._src.compiler.cpu.gemm.products import BATCH, COLUMN, DEPTH, ROW
from catenary._src.compiler.cpu.tiling import nest
from catenary._src.compiler.cpu.winograd.convolutions import (
    ArrayRole,
    ConvolutionSpec,
    WorkspaceRegion,
)
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import Instruction


class Subroutines(NamedTuple):
    """An LLVM module, with cached emitters that return one function for each loop or product."""

    module: Any
    loop: Callable[[nest.Nest], Value]
    product: Callable[[gemm.Geometry], Value]


def emit_direct_pixels(subroutines: Subroutines, form: ConvolutionSpec) -> Value:
    """Emit `void(i64 examples, given pixels, weight, sought pixels, workspace)`.

    The function computes one panel of channels at a time, and packs the weights for each panel.
    """
    code = Emitter(subroutines.module, form.target, "direct", [I64, *[POINTER] * 4])
    examples, given, weight, sought, workspace = code.arguments
    dtype, rank, area = form.dtype, len(form.filters), form.work_areas()[WorkspaceRegion.PANEL]
    parts = form.other, ArrayRole.WEIGHT, form.sought
    is_image = form.sought is ArrayRole.IMAGE
    if is_image:  # windows overlap, so the taps add to the image one after another
        roles = BATCH + ROW * rank + BATCH * rank + COLUMN + DEPTH
        code.clear(sought, dtype, code.times(examples, form.views[ArrayRole.IMAGE].strides[0]))
    else:
        roles = BATCH + ROW * rank + DEPTH * (rank + 1) + COLUMN
    column = roles.index(COLUMN)
    panel = code.advance(workspace, dtype, area.offset)

    def one_panel(first: Index, width: int, _: object) -> None:
        a, b, c = (form.views[part].narrow(column, 0, width) for part in parts)
        *taps, down, across = View.dense((*form.taps, form.width(form.other), width)).strides
        last = (across, down) if is_image else (down, across)
        packed = View.of(b.shape, (*[0] * (1 + rank), *taps, *last))
        source = code.advance(weight, dtype, first, form.views[ArrayRole.WEIGHT].strides[column])
        copy = elementwise(form, [form.own_weight(x) for x in (b, packed)])
        code.call(subroutines.loop(copy), 1, BIT(1), source, panel)
        product = subroutines.product(_geometry(form, (a, packed, c), roles, (1,)))

        def one_example(i: Index, _: object) -> None:
            left = code.advance(given, dtype, i, a.strides[0])
            target = code.advance(code.advance(sought, dtype, first), dtype, i, c.strides[0])
            code.call(product, 1, BIT(not is_image), left, panel, target)

        code.repeat(0, examples, 1, one_example)

    code.in_runs(form.width(form.sought), area.shape[-1], one_panel)
    return code.finish()


def direct_weights(
    subroutines: Subroutines,
    form: ConvolutionSpec,
    row_counts: tuple[int, ...],
    views: Mapping[ArrayRole, View],
) -> Value:
    """Emit `void(i64 examples, i1 starts, image, result, weight)`, a direct weight gradient."""
    rank = len(form.filters)
    roles = DEPTH * (1 + rank) + ROW * (rank + 1) + COLUMN
    operands = [views[part] for part in (ArrayRole.IMAGE, ArrayRole.RESULT, ArrayRole.WEIGHT)]
    return subroutines.product(_geometry(form, operands, roles, row_counts))


def elementwise(form: ConvolutionSpec, views: Sequence[View], adds: bool = False) -> nest.Nest:
    """Return a nest that copies `views[0]` to `views[1]`; with `adds`, it adds unless `starts`."""
    strides = zip(*(view.strides for view in views), strict=True)
    axes = [nest.LoopAxis((n,), x) for n, x in zip(views[0].shape, strides, strict=True) if n > 1]
    body = (Instruction(Op.INPUT, form.dtype, detail=0),)
    combine = Op.ADD if adds else None
    return nest.Nest(tuple(axes), (form.dtype,) * 2, (False,) * 2, body, (0,), combine, adds)


def _geometry(
    form: ConvolutionSpec, views: Sequence[View], roles: str, row_counts: tuple[int, ...]
) -> gemm.Geometry:
    strides = zip(*(view.strides for view in views), strict=True)
    axes = tuple(map(gemm.ProductAxis, views[0].shape, strides))
    return gemm.Geometry(form.dtype, axes, roles, None, True, 0, row_counts)
