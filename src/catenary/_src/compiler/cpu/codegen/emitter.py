"""A thin layer over llvmlite: counted loops, addresses, and masked vector memory access."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy
from llvmlite import ir

from catenary._src.compiler.cpu import maths
from catenary._src.compiler.cpu.maths.vector import integers
from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.ir.graph import DType
from catenary._src.compiler.ir.ops import PREDICATES, Op

Value: TypeAlias = Any
#: A Python int if the value is known at compile time, and otherwise an LLVM i64 value.
Index: TypeAlias = Any

BIT, BYTE, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER = ir.PointerType()
VOID = ir.VoidType()
LINE_BYTES = 64


def i64(index: Index) -> Value:
    return ir.Constant(I64, index) if isinstance(index, int) else index


def stored_type(dtype: DType) -> Any:
    return BYTE if dtype.kind == "b" else maths.scalar_type(dtype)


class _FirstLanes(ir.Constant):  # type: ignore[misc]
    """A constant mask with only its first `count` lanes set."""

    def __init__(self, count: int, lanes: int) -> None:
        super().__init__(ir.VectorType(BIT, lanes), [i < count for i in range(lanes)])
        self.count = count


class Emitter:
    """Create an LLVM function and emit its body."""

    def __init__(
        self, module: Any, target: Target, name: str, parameters: Sequence[Any], result: Any = VOID
    ) -> None:
        self.module, self.target = module, target
        signature = ir.FunctionType(result, parameters)
        self.function = ir.Function(module, signature, module.get_unique_name(name))
        self.function.linkage = "internal"
        self.function.attributes.add("nounwind")
        self.function.attributes.add("noinline")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = list(self.function.args)

    def finish(self) -> Value:
        self.builder.ret_void()
        return self.function

    def call(self, function: Value, *arguments: Index) -> Value:
        return self.builder.call(function, [i64(x) for x in arguments])

    def intrinsic(self, name: str, result: Any, *arguments: Value) -> Value:
        function = self.module.globals.get(name)
        if function is None:
            signature = ir.FunctionType(result, [x.type for x in arguments])
            function = ir.Function(self.module, signature, name)
        return self.builder.call(function, arguments)

    def variable(self, kind: Any) -> Value:
        """Allocate a stack slot for one value of type `kind`, and return its address."""
        address = self.builder.alloca(kind)
        address.type = POINTER  # llvmlite 0.45 would type a slot for a pointer as `ptr*`
        return address

    # Indices and loops

    def times(self, index: Index, factor: int) -> Index:
        if isinstance(index, int) or factor in (0, 1):
            return factor and (index * factor if isinstance(index, int) else index)
        return self.builder.mul(index, i64(factor), flags=["nsw"])

    def minus(self, a: Index, b: Index) -> Index:
        both_known = isinstance(a, int) and isinstance(b, int)
        return a - b if both_known else self.builder.sub(i64(a), i64(b), flags=["nsw"])

    def round_down(self, index: Index, power_of_two: int) -> Index:
        if isinstance(index, int):
            return index & -power_of_two
        return self.builder.and_(index, i64(-power_of_two))

    def less(self, a: Index, b: Index) -> Value:
        return self.builder.icmp_signed("<", i64(a), i64(b))

    def smaller(self, a: Index, b: Index) -> Value:
        return self.builder.select(self.less(a, b), i64(a), i64(b))

    def advance(self, pointer: Value, dtype: DType, index: Index, stride: int = 1) -> Value:
        """Offset `pointer` by `index * stride` elements.

        The buffer of an IOTA has no memory. Its "pointer" is an i64, the value of the element.
        """
        offset = self.times(index, stride)
        if isinstance(offset, int) and offset == 0:
            return pointer
        if pointer.type == I64:
            return self.builder.add(pointer, i64(offset))
        return self.builder.gep(pointer, [i64(offset)], source_etype=stored_type(dtype))

    def repeat(
        self,
        start: Index,
        stop: Index,
        step: int,
        body: Callable[[Index, list[Value]], Sequence[Value] | None],
        carried: Sequence[Value] = (),
        at_least_once: bool = True,
        unroll: bool = False,
    ) -> list[Value]:
        """Emit `for i in range(start, stop, step): carried = body(i, carried)`.

        Pass `at_least_once=False` if the range may be empty at run time. `unroll` applies only to
        constant bounds.
        """
        if isinstance(start, int) and isinstance(stop, int):
            if unroll or stop - start <= step:
                for index in range(start, stop, step):
                    carried = body(index, list(carried)) or ()
                return list(carried)
            at_least_once = True
        builder = self.builder
        before, top, after = (
            builder.block,
            builder.append_basic_block(),
            builder.append_basic_block(),
        )
        if at_least_once:
            builder.branch(top)
        else:
            builder.cbranch(self.less(start, stop), top, after)
        builder.position_at_end(top)
        initial = [i64(start), *carried]
        phis = [builder.phi(x.type) for x in initial]
        results = list(body(phis[0], phis[1:]) or ())
        following = builder.add(phis[0], i64(step), flags=["nsw"])
        bottom = builder.block
        builder.cbranch(self.less(following, stop), top, after)
        for phi, first, again in zip(phis, initial, [following, *results], strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(again, bottom)
        builder.position_at_end(after)
        if at_least_once:
            return results
        merged = [builder.phi(x.type) for x in carried]
        for phi, skipped, done in zip(merged, carried, results, strict=True):
            phi.add_incoming(skipped, before)
            phi.add_incoming(done, bottom)
        return merged

    def in_runs(
        self,
        length: int,
        size: int,
        body: Callable[[Index, int, list[Value]], Sequence[Value] | None],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        """Emit `carried = body(start, count, carried)` for chunks of `size`, then the remainder."""
        whole = length - length % size
        carried = self.repeat(0, whole, size, lambda i, values: body(i, size, values), carried)
        return list(body(whole, length - whole, carried) or ()) if whole < length else carried

    def only_if(self, condition: Value, then: Callable[[], Value]) -> Value:
        """Emit a short-circuit `condition and then()` on i1 values."""
        before = self.builder.block
        with self.builder.if_then(condition):
            value, last = then(), self.builder.block
        result = self.builder.phi(BIT)
        result.add_incoming(BIT(0), before)
        result.add_incoming(value, last)
        return result

    def clear(self, pointer: Value, dtype: DType, count: Index) -> None:
        size = i64(self.times(count, dtype.itemsize))
        self.intrinsic("llvm.memset.p0.i64", VOID, pointer, BYTE(0), size, BIT(0))

    # Vectors

    def any_lane(self, mask: Value) -> Value:
        bits = ir.IntType(mask.type.count)
        return self.builder.icmp_unsigned("!=", self.builder.bitcast(mask, bits), bits(0))

    def apply(self, op: Op, dtype: DType, *operands: Value, result: DType | None = None) -> Value:
        if result is None:
            result = numpy.dtype(bool) if op in PREDICATES else dtype
        if op is Op.CAST and result == dtype:
            return operands[0]
        return maths.emit(self.builder, self.target, op, operands, dtype, result)

    def constant(self, value: Any, dtype: DType, lanes: int) -> Value:
        """Return `value` in every lane. The IR spells its bit pattern, so nothing rounds it."""
        bits = int(numpy.asarray(value, dtype).view(f"i{dtype.itemsize}"))
        width = 1 if dtype.kind == "b" else 8 * dtype.itemsize
        vector = integers(width, *[bits] * lanes)
        return self.builder.bitcast(vector, ir.VectorType(maths.scalar_type(dtype), lanes))

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(a, b, integers(32, *picks))

    def splat(self, scalar: Value, lanes: int) -> Value:
        empty = ir.Constant(ir.VectorType(scalar.type, 1), None)
        single = self.builder.insert_element(empty, scalar, i64(0))
        return self.shuffle(single, single, [0] * lanes)

    def ramp(self, lanes: int, stride: int) -> Value:
        """Return the i64 vector `[0, stride, 2 * stride, ...]`."""
        return integers(64, *(i * stride for i in range(lanes)))

    def first_lanes(self, count: Index, lanes: int) -> Value | None:
        """Return a mask of the first `count` lanes, or None if all lanes are known to be set."""
        if isinstance(count, int):
            return None if count >= lanes else _FirstLanes(count, lanes)
        builder = self.builder
        few = builder.trunc(self.smaller(count, lanes), I32)
        return builder.icmp_signed("<", integers(32, *range(lanes)), self.splat(few, lanes))

    def load(
        self, pointer: Value, dtype: DType, lanes: int, stride: int = 1, mask: Value | None = None
    ) -> Value:
        """Load `lanes` elements that are `stride` apart. Lanes outside `mask` are not read."""
        builder, element = self.builder, stored_type(dtype)
        kind = ir.VectorType(element, lanes)
        if pointer.type == I64:  # an IOTA: see `advance`
            return builder.add(self.splat(pointer, lanes), self.ramp(lanes, stride))
        if stride == 0 or lanes == 1:
            value = self.splat(builder.load(pointer, align=dtype.itemsize, typ=element), lanes)
        elif stride == 1 and mask is None:
            value = builder.load(pointer, align=dtype.itemsize, typ=kind)
        elif self.target.spans(stride):
            span = self.load(pointer, dtype, lanes * stride, 1, self._spread(mask, lanes, stride))
            return self.shuffle(span, span, range(0, lanes * stride, stride))
        else:
            name, place = self._masked("load", "gather", pointer, dtype, lanes, stride, mask)
            value = self.intrinsic(name, kind, *place, ir.Constant(kind, None))
        if dtype.kind == "b":
            return builder.icmp_unsigned("!=", value, ir.Constant(kind, None))
        return value

    def store(
        self, value: Value, pointer: Value, dtype: DType, stride: int = 1, mask: Value | None = None
    ) -> None:
        lanes = value.type.count
        if lanes > 1 and self.target.spans(stride):
            span = self.shuffle(value, value, [i // stride for i in range(lanes * stride)])
            self.store(span, pointer, dtype, 1, self._spread(mask, lanes, stride))
            return
        if isinstance(mask, _FirstLanes) and stride == 1 and not self.target.cheap_masks:
            for start, length in _whole_vectors(mask.count):
                part = self.shuffle(value, value, range(start, start + length))
                self.store(part, self.advance(pointer, dtype, start), dtype)
            return
        if dtype.kind == "b":
            value = self.builder.zext(value, ir.VectorType(BYTE, lanes))
        if lanes == 1 or (stride == 1 and mask is None):
            self.builder.store(value, pointer, align=dtype.itemsize)
        else:
            name, place = self._masked("store", "scatter", pointer, dtype, lanes, stride, mask)
            self.intrinsic(name, VOID, value, *place)

    def prefetch(self, pointer: Value, start: int, count: int, level: int = 1) -> None:
        """Prefetch `count` bytes at offset `start` into cache `level`. Any address is safe."""
        for offset in range(start, start + count, LINE_BYTES):
            line = self.builder.gep(pointer, [i64(offset)], source_etype=BYTE)
            self.intrinsic("llvm.prefetch.p0", VOID, line, I32(0), I32(4 - level), I32(1))

    def _spread(self, mask: Value | None, lanes: int, stride: int) -> Value:
        """Widen `mask` to cover a contiguous span in which its lanes are `stride` apart."""
        on, off = (integers(1, *[bit] * lanes) for bit in (1, 0))
        picks = [lanes if i % stride else i // stride for i in range(lanes * stride)]
        return self.shuffle(on if mask is None else mask, off, picks)

    def _masked(
        self,
        dense: str,
        strided: str,
        pointer: Value,
        dtype: DType,
        lanes: int,
        stride: int,
        mask: Value | None,
    ) -> tuple[str, list[Value]]:
        """The name of a masked intrinsic, and its address, alignment and mask arguments."""
        element = stored_type(dtype)
        if mask is None:
            mask = integers(1, *[1] * lanes)
        name = f"llvm.masked.{dense}.v{lanes}{element.intrinsic_name}.p0"
        if stride != 1:
            name = f"llvm.masked.{strided}.v{lanes}{element.intrinsic_name}.v{lanes}p0"
            pointer = self.builder.gep(pointer, [self.ramp(lanes, stride)], source_etype=element)
            pointer.type = ir.VectorType(POINTER, lanes)  # llvmlite types every address as a scalar
        return name, [pointer, ir.Constant(I32, dtype.itemsize), mask]


def _whole_vectors(count: int) -> Iterator[tuple[int, int]]:
    """Split `count` lanes into powers of two, and yield each (start, length), longest first."""
    start = 0
    while start < count:
        length = 1 << ((count - start).bit_length() - 1)
        yield start, length
        start += length
