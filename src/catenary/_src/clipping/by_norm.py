"""Rescaling arrays so that their norm, after rounding, never exceeds a target."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from catenary._src.base.arrays import Array, force_array
from catenary._src.base.dtypes import is_half
from catenary._src.base.tracing_hooks import native
from catenary._src.clipping.arithmetic import Arithmetic, Format
from catenary._src.clipping.by_value import round_down
from catenary._src.clipping.norms import Norm, quick_norm


def clipping(arithmetic: Arithmetic, arrays: Sequence[Array], threshold: Any) -> "Rescaling":
    """Return the `Rescaling` that clips the 2-norm of `arrays` to a validated `threshold`."""
    if not isinstance(threshold, float):
        target = arithmetic.widen(threshold)
    elif arithmetic.foreign and arithmetic.wide == arithmetic.xp.float32:
        target = arithmetic.number(float(round_down(threshold, numpy.dtype(numpy.float32))))
    else:
        target = arithmetic.number(threshold)
    return Rescaling(arithmetic, arrays, target, enlarge=False)


def normalizing(arithmetic: Arithmetic, arrays: Sequence[Array]) -> "Rescaling":
    """Return the `Rescaling` that scales the 2-norm of `arrays` to 1, unless the norm is 0."""
    return Rescaling(arithmetic, arrays, arithmetic.number(1.0), enlarge=True)


class Rescaling:
    """Decides whether to scale a group of arrays by `target / norm`, and applies the factor.

    The factor is reduced by a few ulp, so that the exact norm of the rounded result is at most
    `target`. If any element is not finite, the arrays are left unchanged.

    Args:
        arithmetic: The namespace to compute in.
        arrays: The arrays, whose norm is taken together.
        target: The norm to scale to, as an array of the widest dtype. It is 0-d, or has one value
            for each part, such as a row, of a single array.
        enlarge: Also scale up a norm that is below the target.
        norm: A precomputed norm to use instead of the 2-norm. Like `target`, it may have one value
            for each part.
        exceeds: A function that computes exactly where the norm is above its limit. It is called
            only if rounding errors leave the comparison undecided.

    Attributes:
        norm: The norm of the arrays before scaling.
        active: Whether the arrays, or each of their parts, are scaled, as a boolean array.
        finite: False if an element is known to be infinite or NaN.
    """

    def __init__(
        self,
        arithmetic: Arithmetic,
        arrays: Sequence[Array],
        target: Array,
        *,
        enlarge: bool = False,
        norm: Norm | None = None,
        exceeds: Callable[[], Any] | None = None,
    ) -> None:
        self.arithmetic, self.target, self.enlarge = arithmetic, target, enlarge
        self.norm = norm = quick_norm(arithmetic, arrays) if norm is None else norm
        self.finite = True
        self._factors: dict[Any, Array] = {}
        with numpy.errstate(all="ignore"):
            finite = norm.root < math.inf
            self._upper = upper = norm.root * norm.above
            limit = target * norm.scale  # overflows or underflows only if far from the root
            if enlarge:
                self.active, decided = finite & (upper > 0), finite
            else:
                self.active = finite & ~(upper <= limit)  # a NaN target gives NaN
                decided = finite & ((upper < limit) | (norm.root * norm.below > limit))
            if not arithmetic.foreign and self._find_factors(arrays, limit, decided):
                return
        if not arithmetic.expect(_all(finite)):
            self.finite = False
        elif not arithmetic.expect(_all(decided)):
            if exceeds is None:
                self._decide_exactly(arrays)
            else:
                self.active = arithmetic.xp.full_like(self.active, arithmetic.cast(exceeds(), bool))

    def _find_factors(self, arrays: Sequence[Array], limit: Array, decided: Array) -> bool:
        """Prepare the fast path, a product in each array's dtype. Return whether it applies.

        The fast path needs a factor that is a normal number, and subnormal results that are too
        small to matter, which rules out float16. All conditions form a single test, because each
        test synchronises a GPU.
        """
        arithmetic, xp = self.arithmetic, self.arithmetic.xp
        dtypes = dict.fromkeys([x.dtype for x in arrays])
        formats = {dtype: arithmetic.format(dtype) for dtype in dtypes if not is_half(dtype)}
        narrowest = min([*formats.values(), arithmetic.limits])
        least = narrowest.smallest_normal / narrowest.roundoff
        factor = limit / self._upper
        ordinary = (factor > least) & (factor < 1 / least) & (limit > least) & (self.target > least)
        if not arithmetic.expect(_all(decided & (ordinary | ~self.active))):
            return False
        for dtype, own in formats.items():
            lowered = _with_margin(arithmetic.cast(factor, dtype), own)
            self._factors[dtype] = xp.where(self.active, lowered, 1.0)
        return True

    def _decide_exactly(self, arrays: Sequence[Array]) -> None:
        """Compare the norm with the target exactly, when they are within rounding error."""
        # Another library may refuse to convert its arrays to NumPy. The rounded norm then decides.
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            exceeds = load_exact().norm_exceeds(arrays, float(self.target))
            self.active = self.arithmetic.xp.full_like(self.active, exceeds)

    def changes_nothing(self) -> bool:
        """Whether the arrays are known to stay unchanged.

        Only NumPy arrays are tested: a trace cannot know, and a GPU would have to synchronise.
        """
        return self.arithmetic.xp is numpy and bool(_all(~self.active))

    def apply(self, x: Array) -> Array:
        """Return the rescaled form of one of the arrays, as a new array."""
        arithmetic = self.arithmetic
        with numpy.errstate(all="ignore"):
            if not arithmetic.foreign and x.dtype in self._factors:
                return arithmetic.cast(x * self._factors[x.dtype], x.dtype)
            xp, wide, own = arithmetic.xp, arithmetic.limits, arithmetic.format(x.dtype)
            # The last term allows for processors that round to float16 by way of float32.
            narrowing = 0 if own == wide else 4 * wide.roundoff + own.roundoff * (1 + 2**-10)
            factor, shift = self._split_factor
            y = arithmetic.widen(x) * shift * (_with_margin(factor, wide) * (1 - narrowing)) * shift
            # A subnormal result is rounded by an absolute amount, which no relative margin covers.
            step = max(own.smallest_subnormal / 2, wide.smallest_subnormal)
            y = y - xp.clip(y, -step, step)
            return xp.where(self.active, arithmetic.cast(y, x.dtype), x)

    def apply_to_each(self, arrays: list[Array]) -> list[Array]:
        """Call `apply` on several arrays. Large arrays take a single native call."""
        if (factor := self._common_factor(arrays)) is None:
            return [self.apply(x) for x in arrays]
        with numpy.errstate(all="ignore"):
            return _products(arrays, factor)

    def apply_in_place(self, arrays: list[Array]) -> None:
        """Rescale several arrays in place."""
        if (factor := self._common_factor(arrays)) is None:
            for x in arrays:
                x[...] = self.apply(x)
            return
        with numpy.errstate(all="ignore"):
            _multiply(arrays, factor)

    def _common_factor(self, arrays: list[Array]) -> Array | None:
        dtypes = {x.dtype for x in arrays}
        return self._factors.get(dtypes.pop()) if len(dtypes) == 1 else None

    @functools.cached_property
    def _split_factor(self) -> tuple[Array, Array]:
        """`target / norm`, which may be out of range, as `factor * shift**2`.

        `shift` is a power of two.
        """
        xp, smallest = self.arithmetic.xp, self.arithmetic.limits.smallest_normal
        one = xp.ones_like(self._upper)
        target, upper = (
            xp.where(self.active, self.target, one),
            xp.where(self.active, self._upper, one),
        )
        half_scale = xp.sqrt(xp.where(self.active, one * self.norm.scale, one))
        rough, edge = target * half_scale * half_scale / upper, smallest**0.7
        step = 2.0 ** round(0.65 * math.log2(smallest))
        shift = xp.where(rough < edge, one * step, xp.where(rough > 1 / edge, one / step, one))
        return target / shift * half_scale * (half_scale / shift) / upper, shift


def load_exact() -> Any:
    """Import `exact.py`, which few programs need, and whose own imports are slow."""
    from catenary._src.clipping import exact

    return exact


@native.kernel
def _products(arrays: list[Array], factor: Array) -> list[Array]:
    return [force_array(x * factor) for x in arrays]


@native.kernel
def _multiply(arrays: list[Array], factor: Array) -> None:
    for x in arrays:
        x *= factor


def _all(condition: Array) -> Array:
    return condition.all() if condition.ndim else condition


def _with_margin(factor: Array, limits: Format) -> Array:
    """Reduce `factor` by a margin for three roundings: its own, this product's and its use's."""
    return factor * (1 - 3 * limits.roundoff)
