"""Generate CUDA C for the row-by-row kernels: `Take`, `Scatter` and `PrefixScan`."""

from catenary._src.compiler.cuda.codegen import parts
from catenary._src.compiler.cuda.codegen.expressions import c_type, expression, literal
from catenary._src.compiler.cuda.codegen.parts import THREADS, Part, pieces
from catenary._src.compiler.ir.build import INDEX
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import Access, Buffer, PrefixScan, Scatter, Take

#: The number of sorted runs that each pass of a scatter's merge sort combines.
MERGED = 32


def _clamped(number: str, rows: int) -> str:
    return f"larger<i64>(0, smaller<i64>({number}, {rows - 1}))"


def _each_element(rows: int, width: int) -> tuple[list[str], int]:
    """The lines that give a thread its `row` and `column`, and the number of blocks."""
    lines = [
        f"if (position >= {rows * width}) return;",
        f"const I row = (U)position / {width}, column = (U)position % {width};",
    ]
    return lines, pieces(rows * width, THREADS)


def lower_take(take: Take) -> list[Part]:
    rows, width = take.reads[0].view.shape
    lines, blocks = _each_element(take.reads[1].view.size, width)
    lines.append(f"p2[position] = p0[{_clamped('p1[row]', rows)} * {width} + column];")
    return [parts.part(take.accesses, lines, blocks)]


def lower_scatter(scatter: Scatter) -> list[Part]:
    """Sort the rows by destination, and let one thread apply each destination's rows in order.

    The order is then NumPy's and the result is deterministic, which atomics would not give. A row's
    sort key is its destination times the number of rows, plus its own index.
    """
    (numbers, values), (table,) = scatter.reads, scatter.writes
    total, (rows, width) = numbers.view.size, table.view.shape

    def new_keys() -> Access:
        return Access(Buffer(total, INDEX), View.dense((total,)))

    keys, run = new_keys(), 1
    lines, blocks = _each_element(total, 1)
    lines.append(f"p1[row] = {_clamped('p0[row]', rows)} * {total} + row;")
    steps = [parts.part([numbers, keys], lines, blocks)]
    while run < total:
        steps.append(_merge(keys, keys := new_keys(), run))
        run *= MERGED

    dtype = table.buffer.dtype
    lines, blocks = _each_element(total, width)
    lines += [
        f"const i64 destination = p0[row] / {total}, first = destination * {total};",
        "if (row > 0 && p0[row - 1] >= first) return;",
        f"{c_type(dtype)} total = p2[destination * {width} + column];",
        f"for (I i = row; i < {total} && p0[i] - first < {total}; ++i) {{",
        f"const {c_type(dtype)} value = p1[(p0[i] - first) * {width} + column];",
        f"total = {expression(Op.ADD, ['total', 'value'], dtype) if scatter.add else 'value'};",
        "}",
        f"p2[destination * {width} + column] = total;",
    ]
    return [*steps, parts.part([keys, values, table], lines, blocks)]


def _merge(keys: Access, merged: Access, run: int) -> Part:
    """Build one merge pass, which ranks each key by counting the smaller keys in its group."""
    total = keys.view.size
    group = min(run * MERGED, total)
    lines, blocks = _each_element(total, 1)
    lines += [
        f"const I start = row / {group} * {group}, end = smaller<I>(start + {group}, {total});",
        "const i64 key = p0[row];",
        "I place = start;",
        f"for (I first = start; first < end; first += {run}) {{",
        f"I low = first, high = smaller<I>(first + {run}, end);",
        "while (low < high) {",
        "const I middle = low + (high - low) / 2;",
        "if (p0[middle] < key) low = middle + 1; else high = middle;",
        "}",
        "place += low - first;",
        "}",
        "p1[place] = key;",
    ]
    return parts.part([keys, merged], lines, blocks)


def lower_scan(scan: PrefixScan) -> list[Part]:
    """Scan with one thread per line, or with one block per line if lines are few and long.

    In a block, each thread scans one segment. Cumulative products always run sequentially, since a
    segment's product may overflow even when no prefix product does.
    """
    operands, dtype = scan.accesses, scan.writes[0].buffer.dtype
    outer, length, width = scan.writes[0].view.shape
    kind = c_type(dtype)

    def through(start: str, end: str, store: str = "") -> list[str]:
        joined = expression(scan.combine, ["total", "value"], dtype)
        return [
            f"for (I i = {start}; i < {end}; ++i) {{",
            f"const {kind} value = p0[line + i * {width}];",
            f"total = i == {start} ? value : {joined};",
            *[store] * bool(store),
            "}",
        ]

    total, store = f"{kind} total = {literal(0, dtype)};", f"p1[line + i * {width}] ="
    is_long = length >= 4 * THREADS and outer * width <= parts.ENOUGH_BLOCKS * 16
    if not is_long or scan.combine is Op.MULTIPLY:
        lines, blocks = _each_element(outer, width)
        lines += [f"const I line = row * {length * width} + column;", total]
        return [
            parts.part(operands, [*lines, *through("0", str(length), f"{store} total;")], blocks)
        ]

    run, joined = pieces(length, THREADS), expression(scan.combine, ["before", "total"], dtype)
    lines = [
        f"const I line = (I)(block / {width}) * {length * width} + (I)(block % {width});",
        f"const I start = thread * {run}, end = smaller<I>(start + {run}, {length});",
        f"{kind}* const totals = ({kind}*)shared_memory;",
        total,
        *through("start", "end"),
        "totals[thread] = total;",
        "__syncthreads();",
        f"{kind} before = totals[0];",
        "for (I i = 1; i < thread; ++i) {",
        "total = totals[i];",
        f"before = {joined};",
        "}",
        *through("start", "end", f"{store} thread == 0 ? total : {joined};"),
    ]
    return [parts.part(operands, lines, outer * width, THREADS * dtype.itemsize)]
