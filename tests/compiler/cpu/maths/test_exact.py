"""The operations that must give NumPy's very bits."""

import numpy as np
import pytest
from llvmlite import ir

from catenary._src.compiler.cpu import maths, target
from catenary._src.compiler.ir.ops import ELEMENTWISE, KINDS, Op
from tests.compiler.cpu.maths.harness import (
    BOOL,
    FLOATS,
    INTEGERS,
    assert_identical,
    combinations,
    native,
    on_every_target,
    random_values,
    signature,
)
from tests.compiler.cpu.maths.oracles import INEXACT

HALF = np.dtype("float16")
DTYPES = [BOOL, *INTEGERS, *FLOATS]
EXACT = [op for op in Op if op in ELEMENTWISE and op not in INEXACT and op is not Op.CAST]


def ordinary_values(rng, dtype):
    """Small whole numbers and, for floats only, tenths and a wide range of sizes."""
    parts = [rng.integers(-70, 70, 2000)]
    if dtype.kind == "f":  # casting a negative float to an unsigned type is undefined
        parts += [rng.integers(-70, 70, 2000) / 10, np.exp(rng.normal(0, 9, 2000)).clip(0, 6e4)]
    return np.concatenate(parts).astype(dtype)


def sweep(dtypes):
    rng = np.random.default_rng(0)
    return [
        np.concatenate([special, random_values(rng, dtype, 2000), ordinary_values(rng, dtype)])
        for special, dtype in zip(combinations(dtypes), dtypes, strict=True)
    ]


@on_every_target
@pytest.mark.parametrize("op", EXACT, ids=str)
def test_gives_numpys_bits(machine, op):
    dtypes = [dtype for dtype in DTYPES if dtype.kind in KINDS[op]]
    for dtype in [*dtypes, HALF] if op is Op.WHERE else dtypes:
        operands = sweep(signature(op, dtype)[0])
        operands[0] = np.resize(operands[0], len(operands[-1]))
        with np.errstate(all="ignore"):
            expected = operands[0] if op is Op.BARRIER else getattr(np, op.value)(*operands)
        # Which zero NumPy picks from two depends on the processor.
        signed_zeros = op not in (Op.MAXIMUM, Op.MINIMUM)
        assert_identical(native(machine, op, dtype)(*operands), expected, operands, signed_zeros)


@on_every_target
@pytest.mark.parametrize("source", [*DTYPES, HALF], ids=str)
def test_casts_match_astype(machine, source):
    (values,) = sweep([source])
    for result in *DTYPES, HALF:
        x = values
        if source.kind == "f" and result.kind in "iu":  # NumPy defines only what fits
            info = np.iinfo(result)
            x = x[[info.min - 1 < value < info.max + 1 for value in x.tolist()]]
        with np.errstate(all="ignore"):
            expected = x.astype(result)
        assert_identical(native(machine, Op.CAST, source, result)(x), expected, [x])


@on_every_target
@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_floats_that_fit_no_integer_become_the_lowest(machine, source):
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30], source)
    for result in map(np.dtype, ["int32", "int64"]):
        assert (native(machine, Op.CAST, source, result)(x) == np.iinfo(result).min).all()
    assert native(machine, Op.CAST, source, np.dtype("uint8"))([-1, 300]).tolist() == [255, 44]


@on_every_target
@pytest.mark.parametrize("wide", FLOATS, ids=str)
def test_float16_is_rounded_once_around_every_tie(machine, wide):
    halves = np.arange(2**16, dtype=np.uint16).view(HALF)
    with np.errstate(all="ignore"):
        assert_identical(
            native(machine, Op.CAST, HALF, wide)(halves), halves.astype(wide), [halves]
        )
    below, above = halves[:0x7C00], halves[1:0x7C01]
    ties = (below.astype(wide) + np.minimum(above.astype(wide), 2**16)) / 2
    even = np.where(np.arange(len(ties)) % 2, above, below)
    narrow = native(machine, Op.CAST, wide, HALF)
    for x, expected in (
        (ties, even),
        (np.nextafter(ties, 0), below),
        (np.nextafter(ties, 1e9), above),
    ):
        assert_identical(narrow(x), expected, [x])
        assert_identical(narrow(-x), -expected, [x])


@on_every_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_remainders_are_exact_beside_whole_quotients(machine, dtype):
    rng = np.random.default_rng(0)
    b = rng.uniform(-2, 2, 20000).astype(dtype)
    a = (b * np.rint(np.exp2(rng.uniform(0, np.finfo(dtype).nmant + 3, len(b))))).astype(dtype)
    for op in Op.FMOD, Op.REMAINDER, Op.FLOOR_DIVIDE:
        assert_identical(native(machine, op, dtype)(a, b), getattr(np, op.value)(a, b), [a, b])


@pytest.mark.parametrize(("op", "dtype"), [(Op.EXP, "int32"), (Op.ADD, "float16"), (Op.TAKE, "f4")])
def test_an_operation_without_native_code_is_named(op, dtype):
    with pytest.raises(TypeError, match=f"no elementwise {op.value} on"):
        maths.emit(ir.IRBuilder(), target.host(), op, [], dtype, dtype)
