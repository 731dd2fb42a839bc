"""Emit LLVM IR for the row-by-row kernels: `Take`, `Scatter` and `PrefixScan`."""

from collections.abc import Callable
from typing import Any

from catenary._src.compiler.cpu.codegen.emitter import BIT, I64, POINTER, Emitter, Index, Value, i64
from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.cpu.tiling.nest import LoopAxis, Nest
from catenary._src.compiler.ir.build import INDEX
from catenary._src.compiler.ir.graph import DType
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.schedule.kernels import Instruction, Kernel, PrefixScan, Scatter, Take


def emit_indexing(
    module: Any, target: Target, kernel: Kernel, loop: Callable[[Nest], Value]
) -> Value:
    """Emit the function `void(i64 rows, i1 starts, addresses...)` for `kernel`."""
    code = Emitter(module, target, "rows", [I64, BIT] + [POINTER] * (len(kernel.reads) + 1))
    rows, starts, *pointers = code.arguments
    written = kernel.writes[0]
    dtype, width = written.buffer.dtype, written.view.shape[-1]
    read = kernel.reads[1].buffer.dtype if isinstance(kernel, Scatter) else dtype

    def row(pointer: Value, index: Index) -> Value:
        return code.advance(pointer, dtype, index, width)

    def move(source: Value, destination: Value, combine: Op | None = None) -> None:
        code.call(loop(_row_copy(read, dtype, width, combine)), 1, starts, source, destination)

    def row_number(numbers: Value, i: Index, limit: int) -> Value:
        number = code.builder.load(code.advance(numbers, INDEX, i), typ=I64)
        number = code.builder.select(code.less(number, 0), i64(0), number)
        return code.builder.select(code.less(number, limit), number, i64(limit - 1))

    def take(i: Index, _: object) -> None:
        table, numbers, result = pointers
        move(row(table, row_number(numbers, i, kernel.reads[0].view.shape[0])), row(result, i))

    def scatter(i: Index, combine: Op | None) -> None:
        numbers, values, table = pointers
        source = code.advance(values, read, i, width)
        move(source, row(table, row_number(numbers, i, written.view.shape[0])), combine)

    def scan(i: Index, combine: Op) -> None:
        length = written.view.shape[1]
        source, result = (row(pointer, code.times(i, length)) for pointer in pointers)

        def extend(j: Index, _: object) -> None:
            move(row(result, code.minus(j, 1)), row(result, j))
            move(row(source, j), row(result, j), combine)

        move(source, result)
        code.repeat(1, length, 1, extend)

    match kernel:
        case Take():
            code.repeat(0, rows, 1, take)
        case Scatter(add=add):
            count = kernel.reads[0].view.size
            code.repeat(0, count, 1, lambda i, _: scatter(i, Op.ADD if add else None))
        case PrefixScan(combine=combine):
            code.repeat(0, rows, 1, lambda i, _: scan(i, combine))
    return code.finish()


def _row_copy(read: DType, written: DType, width: int, combine: Op | None) -> Nest:
    body = [Instruction(Op.INPUT, read, detail=0)]
    if read != written:
        body.append(Instruction(Op.CAST, written, (0,)))
    axes, results = (LoopAxis((width,), (1, 1)),), (len(body) - 1,)
    return Nest(axes, (read, written), (False, False), tuple(body), results, combine, False)
