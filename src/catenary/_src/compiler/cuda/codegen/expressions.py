"""Generate CUDA C expressions for elementwise operations, casts and literals.

The text is built only from operations, dtypes and numbers, so no user string can reach the source.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from catenary._src.compiler.ir.graph import DType
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.schedule.kernels import Instruction

#: Templates for each operation. `T` is the operands' type, `U` an unsigned type in which integer
#: overflow wraps, and `f` the float32 suffix of the maths library's functions.
_ANY = {
    Op.WHERE: "{0} ? {1} : {2}",
    Op.BARRIER: "{0}",
    Op.MAXIMUM: "larger({0}, {1})",
    Op.MINIMUM: "smaller({0}, {1})",
    Op.EQUAL: "{0} == {1}",
    Op.NOT_EQUAL: "{0} != {1}",
    Op.LESS: "{0} < {1}",
    Op.LESS_EQUAL: "{0} <= {1}",
    Op.SIGN: "sign_of({0})",
    Op.BITWISE_AND: "({T})({0} & {1})",
    Op.BITWISE_OR: "({T})({0} | {1})",
    Op.BITWISE_XOR: "({T})({0} ^ {1})",
}
_INTEGER = {
    Op.ADD: "({T})(({U}){0} + ({U}){1})",
    Op.SUBTRACT: "({T})(({U}){0} - ({U}){1})",
    Op.MULTIPLY: "({T})(({U}){0} * ({U}){1})",
    Op.NEGATIVE: "({T})(0 - ({U}){0})",
    Op.ABSOLUTE: "{0} > 0 ? {0} : ({T})(0 - ({U}){0})",
    Op.FLOOR_DIVIDE: "floored_quotient({0}, {1})",
    Op.REMAINDER: "floored_rest({0}, {1})",
    Op.FMOD: "truncated_rest({0}, {1})",
    Op.INVERT: "({T})~{0}",
    Op.LEFT_SHIFT: "shifted_left({0}, {1})",
    Op.RIGHT_SHIFT: "shifted_right({0}, {1})",
}
_FLOAT = {
    Op.ADD: "{0} + {1}",
    Op.SUBTRACT: "{0} - {1}",
    Op.MULTIPLY: "{0} * {1}",
    Op.DIVIDE: "{0} / {1}",
    Op.NEGATIVE: "-{0}",
    Op.ABSOLUTE: "fabs{f}({0})",
    Op.POWER: "{1} == 2 ? {0} * {0} : {1} == -1 ? 1 / {0} : pow{f}({0}, {1})",
    Op.SIGNBIT: "copysign{f}(({T})1, {0}) < 0",
    Op.REMAINDER: "copysign{f}(floored_float_rest(fmod{f}({0}, {1}), {1}), {1})",
    Op.FLOOR_DIVIDE: "copysign{f}(floored_float_quotient({0}, {1}, fmod{f}({0}, {1})), {0} / {1})",
}
_BY_KIND = {
    "b": _ANY | {Op.INVERT: "!{0}"},
    "i": _ANY | _INTEGER,
    "u": _ANY | _INTEGER,
    "f": _ANY | _FLOAT,
}


def c_type(dtype: DType) -> str:
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"


def expression(op: Op, operands: Sequence[str], dtype: DType) -> str:
    """Return the C expression that applies `op`, which is not a cast, to variables of `dtype`."""
    suffix = "f" if dtype.itemsize == 4 else ""
    if op not in _BY_KIND[dtype.kind]:  # a maths library function, named almost as in NumPy
        return f"{op.value.replace('arc', 'a')}{suffix}({', '.join(operands)})"
    wrapping = "u64" if dtype.itemsize == 8 else "u32"
    return _BY_KIND[dtype.kind][op].format(*operands, T=c_type(dtype), U=wrapping, f=suffix)


def cast(x: str, source: DType, target: DType) -> str:
    if source == target:
        return x
    if source == numpy.float16:
        return cast(f"half_value({x}.bits)", numpy.dtype("float32"), target)
    if target == numpy.float16:  # an integer that float32 would round is too large anyway
        return f"f16{{half_bits({x if source.kind == 'f' else f'(f32){x}'})}}"
    if target.kind == "b":
        return f"{x} != 0"
    if source.kind == "f" and target.kind != "f":
        wide = "u64" if target == numpy.uint64 else "i64"
        x = f"whole_{'i32' if numpy.can_cast(target, numpy.int32) else wide}({x})"
    return f"({c_type(target)}){x}"


def literal(value: Any, dtype: DType) -> str:
    """Return a C expression for exactly `value` in `dtype`."""
    number = numpy.asarray(value, dtype)
    bits = hex(int(number.view(f"u{dtype.itemsize}")))
    if dtype == numpy.float16:
        return f"f16{{{bits}}}"
    if dtype.kind != "f":
        return f"({c_type(dtype)}){bits}ull"
    if math.isfinite(number):
        return f"({c_type(dtype)}){float(number).hex()}"
    if dtype.itemsize == 4:
        return f"__int_as_float((i32){bits}u)"
    return f"__longlong_as_double((i64){bits}ull)"


def identity(op: Op, dtype: DType) -> str:
    """The value that a reduction starts from."""
    if op in (Op.ADD, Op.MULTIPLY):
        return literal(op is Op.MULTIPLY, dtype)
    if dtype.kind in "iu":
        limits = numpy.iinfo(dtype)
        return literal(limits.min if op is Op.MAXIMUM else limits.max, dtype)
    low, high = (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
    return literal(low if op is Op.MAXIMUM else high, dtype)


def statements(body: Sequence[Instruction], read: Callable[[int], str]) -> list[str]:
    """Declare `v0`, `v1` and so on for a loop's body. `read(k)` gives the C for read `k`."""
    lines = []
    for i, (op, dtype, operands, detail) in enumerate(body):
        names = [f"v{operand}" for operand in operands]
        if op is Op.INPUT:
            value = read(detail)
        elif op is Op.CONSTANT:
            value = literal(numpy.frombuffer(detail, dtype)[0], dtype)
        elif op is Op.CAST:
            value = cast(names[0], body[operands[0]].dtype, dtype)
        else:
            value = expression(op, names, body[operands[-1]].dtype)
        lines.append(f"const {c_type(dtype)} v{i} = {value};")
    return lines
