"""Emit long straight-line code as several functions.

LLVM's compile time grows faster than the length of a function, and an unrolled loop or a deep
network makes tens of thousands of calls.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from catenary._src.compiler.cpu.codegen.emitter import I64, Emitter, Index, Value, i64

T = TypeVar("T")

#: About the most calls or tests that one function makes.
LONGEST_PIECE = 64


def in_pieces(
    code: Emitter,
    items: Sequence[T],
    emit: Callable[..., None],
    values: Sequence[Index] = (),
    weight: Callable[[T], int] = lambda item: 1,
) -> None:
    """Emit `emit(code, items, *values)`, as one function for each piece if the items are many.

    Args:
        code: A function whose first argument is the address table. If it returns an i64, `emit`
            may end it by `stop_if_zero`.
        items: What to emit code for, in order.
        emit: Emits the code for some of the items.
        values: The other values of `code` that `emit` uses.
        weight: The number of calls that an item makes.
    """
    pieces = list(_pieces(items, weight))
    if len(pieces) < 2:
        emit(code, items, *values)
        return
    result = code.function.ftype.return_type
    arguments = [code.arguments[0], *(x for x in values if not isinstance(x, int))]
    for piece in pieces:
        inner = Emitter(code.module, code.target, "piece", [x.type for x in arguments], result)
        parameters = iter(inner.arguments[1:])
        emit(inner, piece, *(x if isinstance(x, int) else next(parameters) for x in values))
        if result == I64:
            inner.builder.ret(i64(1))
            stop_if_zero(code, code.call(inner.function, *arguments))
        else:
            code.call(inner.finish(), *arguments)


def _pieces(items: Sequence[T], weight: Callable[[T], int]) -> Iterator[Sequence[T]]:
    start = total = 0
    for end, item in enumerate(items, 1):
        total += weight(item)
        if total >= LONGEST_PIECE or end == len(items):
            yield items[start:end]
            start, total = end, 0


def stop_if_zero(code: Emitter, value: Value) -> None:
    """Return 0, which means that the step failed, if `value` is 0."""
    with code.builder.if_then(code.builder.icmp_unsigned("==", value, value.type(0))):
        code.builder.ret(i64(0))
