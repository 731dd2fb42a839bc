"""Adding a sparse array to a dense one, in time that does not grow with the dense one's size."""

from typing import Any

from catenary._src.base.arrays import Array, is_array
from catenary._src.base.primitives.sums import add_at
from catenary._src.base.tracing_hooks import tracing


@tracing.primitive
def add_scattered(total: Array, index: tuple[Any, ...], values: Array) -> None:
    """Add to `total`, in place, the array of zeros that has `values` added at `index`.

    Unlike in `add_at`, the values for one element are summed before they join `total`. So the
    rounding errors of many calls do not pile up in one long sum.
    """
    if not any(map(is_array, index)):
        total[index] += values
        return
    before = total[index].copy()  # a 0-d index array gives a view
    total[index] = 0
    add_at(total, index, values)
    total[index] += before
