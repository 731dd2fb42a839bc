"""Emit vector LLVM IR for every elementwise operation. Start with `emit` and `vector.py`.

LLVM would lower its `exp` intrinsic and the like to scalar calls, so this package has its own
formulas. The docstring of each inexact formula starts with its error bound, in units in the last
place (ulp) of the true value, for float32 and float64, with or without FMA. The bounds are measured
on sweeps of the whole domain, not proved. The tests parse them from the docstrings. The import rule
of `compiler/cpu` applies.
"""

import operator
from collections.abc import Callable, Sequence

import numpy
from llvmlite import ir
from numpy.typing import DTypeLike

from catenary._src.compiler.cpu.maths import (
    arithmetic,
    error_function,
    exponential,
    floats,
    logarithm,
    powers,
    trigonometric,
)
from catenary._src.compiler.cpu.maths.casts import cast
from catenary._src.compiler.cpu.maths.vector import Vector, scalar_type
from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.ir.ops import KINDS, Op

__all__ = ["FORMULAS", "emit", "scalar_type"]

FORMULAS: dict[Op, Callable[..., Vector]] = {
    Op.BARRIER: lambda x, after: x,
    Op.MAXIMUM: arithmetic.maximum,
    Op.MINIMUM: arithmetic.minimum,
    Op.EQUAL: operator.eq,
    Op.NOT_EQUAL: operator.ne,
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.NEGATIVE: operator.neg,
    Op.ABSOLUTE: operator.abs,
    Op.SIGN: arithmetic.sign,
    Op.FLOOR_DIVIDE: arithmetic.floor_divide,
    Op.REMAINDER: arithmetic.remainder,
    Op.FMOD: arithmetic.fmod,
    Op.BITWISE_AND: operator.and_,
    Op.BITWISE_OR: operator.or_,
    Op.BITWISE_XOR: operator.xor,
    Op.INVERT: operator.invert,
    Op.LEFT_SHIFT: arithmetic.left_shift,
    Op.RIGHT_SHIFT: arithmetic.right_shift,
    Op.DIVIDE: operator.truediv,
    Op.POWER: powers.power,
    Op.SQRT: floats.sqrt,
    Op.CBRT: powers.cbrt,
    Op.HYPOT: powers.hypot,
    Op.FLOOR: floats.floor,
    Op.CEIL: floats.ceil,
    Op.TRUNC: floats.trunc,
    Op.RINT: floats.rint,
    Op.COPYSIGN: floats.copysign,
    Op.SIGNBIT: floats.signbit,
    Op.EXP: exponential.exp,
    Op.EXP2: exponential.exp2,
    Op.EXPM1: exponential.expm1,
    Op.LOG: logarithm.log,
    Op.LOG2: logarithm.log2,
    Op.LOG10: logarithm.log10,
    Op.LOG1P: logarithm.log1p,
    Op.SIN: trigonometric.sin,
    Op.COS: trigonometric.cos,
    Op.TAN: trigonometric.tan,
    Op.ARCSIN: trigonometric.arcsin,
    Op.ARCCOS: trigonometric.arccos,
    Op.ARCTAN: trigonometric.arctan,
    Op.ARCTAN2: trigonometric.arctan2,
    Op.SINH: exponential.sinh,
    Op.COSH: exponential.cosh,
    Op.TANH: exponential.tanh,
    Op.ARCSINH: logarithm.arcsinh,
    Op.ARCCOSH: logarithm.arccosh,
    Op.ARCTANH: logarithm.arctanh,
    Op.ERF: error_function.erf,
    Op.ERFC: error_function.erfc,
    Op.ERFCX: error_function.erfcx,
}


def emit(
    builder: ir.IRBuilder,
    target: Target,
    op: Op,
    operands: Sequence[ir.Value],
    operand_dtype: DTypeLike,
    result_dtype: DTypeLike,
) -> ir.Value:
    """Write `op` on vectors of `scalar_type(operand_dtype)`, whose lane count is a power of two.

    No value in any lane traps. The builder stays in its block, but the module may gain internal
    functions, whose names start with "maths.". For WHERE, `operand_dtype` is that of the branches.
    """
    dtype = numpy.dtype(operand_dtype)
    if op is Op.WHERE:
        return builder.select(*operands)
    vectors = [Vector(builder, target, value, dtype) for value in operands]
    if op is Op.CAST:
        return cast(vectors[0], numpy.dtype(result_dtype)).value
    if dtype.kind not in KINDS.get(op, "") or dtype == numpy.float16:
        raise TypeError(f"native code has no elementwise {op.value} on {dtype}")
    return FORMULAS[op](*vectors).value
