"""The copy that keeps the compiler from merging a recomputation with the first computation."""

from catenary._src.base.arrays import Array
from catenary._src.base.tracing_hooks import tracing


@tracing.primitive
def barrier(x: Array, after: Array) -> Array:
    """Copy `x`. Native code starts the work on the copy only once it has computed `after`."""
    return x.copy("K")
