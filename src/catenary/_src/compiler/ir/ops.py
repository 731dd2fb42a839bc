"""The IR's opcodes, their categories, and the dtypes that they accept."""

import enum

import numpy


class Op(enum.Enum):
    """An operation. The elementwise ones have the name and the meaning of a NumPy or SciPy ufunc.

    The operands of an elementwise operation have the shape of its result and share one dtype, the
    condition of WHERE aside. BARRIER has no ufunc: `build.barrier` explains it.
    """

    # Sources
    INPUT = "input"
    CONSTANT = "constant"
    IOTA = "iota"

    # Movement
    VIEW = "view"
    UPDATE = "update"
    CONCATENATE = "concatenate"
    TAKE = "take"
    SCATTER = "scatter"

    # Combining many elements
    REDUCE = "reduce"
    SCAN = "scan"
    MATMUL = "matmul"

    # A NumPy function that has no native form, a loop over a closed graph, and a result of either
    CALL = "call"
    LOOP = "loop"
    RESULT = "result"

    # Elementwise, on any dtype
    CAST = "cast"
    WHERE = "where"
    BARRIER = "barrier"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    EQUAL = "equal"
    NOT_EQUAL = "not_equal"
    LESS = "less"
    LESS_EQUAL = "less_equal"

    # Elementwise, on integers and floats
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    NEGATIVE = "negative"
    ABSOLUTE = "absolute"
    SIGN = "sign"
    FLOOR_DIVIDE = "floor_divide"
    REMAINDER = "remainder"
    FMOD = "fmod"

    # Elementwise, on integers; the first four also on booleans
    BITWISE_AND = "bitwise_and"
    BITWISE_OR = "bitwise_or"
    BITWISE_XOR = "bitwise_xor"
    INVERT = "invert"
    LEFT_SHIFT = "left_shift"
    RIGHT_SHIFT = "right_shift"

    # Elementwise, on floats
    DIVIDE = "divide"
    POWER = "power"
    SQRT = "sqrt"
    CBRT = "cbrt"
    HYPOT = "hypot"
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    RINT = "rint"
    COPYSIGN = "copysign"
    SIGNBIT = "signbit"
    EXP = "exp"
    EXP2 = "exp2"
    EXPM1 = "expm1"
    LOG = "log"
    LOG2 = "log2"
    LOG10 = "log10"
    LOG1P = "log1p"
    SIN = "sin"
    COS = "cos"
    TAN = "tan"
    ARCSIN = "arcsin"
    ARCCOS = "arccos"
    ARCTAN = "arctan"
    ARCTAN2 = "arctan2"
    SINH = "sinh"
    COSH = "cosh"
    TANH = "tanh"
    ARCSINH = "arcsinh"
    ARCCOSH = "arccosh"
    ARCTANH = "arctanh"
    ERF = "erf"
    ERFC = "erfc"
    ERFCX = "erfcx"

    __hash__ = object.__hash__  # Enum's own is written in Python, and nodes are hashed often

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__


def _span(first: Op, last: Op) -> frozenset[Op]:
    ops = list(Op)
    return frozenset(ops[ops.index(first) : ops.index(last) + 1])


ELEMENTWISE = _span(Op.CAST, Op.ERFCX)
PREDICATES = _span(Op.EQUAL, Op.LESS_EQUAL) | {Op.SIGNBIT}
TRANSCENDENTAL = _span(Op.EXP, Op.ERFCX) | {Op.POWER, Op.CBRT}
FROM_SCIPY = _span(Op.ERF, Op.ERFCX)
#: The ops whose value is a list of arrays, which RESULT nodes pick from.
MULTIPLE_RESULTS = frozenset({Op.CALL, Op.LOOP})
REDUCTIONS = frozenset({Op.ADD, Op.MULTIPLY, Op.MAXIMUM, Op.MINIMUM})

#: The kinds of dtype, as in `numpy.dtype.kind`, that each elementwise operation takes.
KINDS = {
    **dict.fromkeys(_span(Op.CAST, Op.LESS_EQUAL), "biuf"),
    **dict.fromkeys(_span(Op.ADD, Op.FMOD), "iuf"),
    **dict.fromkeys(_span(Op.BITWISE_AND, Op.INVERT), "biu"),
    **dict.fromkeys(_span(Op.LEFT_SHIFT, Op.RIGHT_SHIFT), "iu"),
    **dict.fromkeys(_span(Op.DIVIDE, Op.ERFCX), "f"),
}


def arity(op: Op) -> int:
    """The number of operands of an elementwise operation."""
    own = {Op.WHERE: 3, Op.BARRIER: 2}
    return own.get(op) or getattr(getattr(numpy, op.value, None), "nin", 1)
