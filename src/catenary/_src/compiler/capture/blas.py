"""Limiting NumPy's BLAS to one thread while a step is retraced between native calls.

After a matrix product, BLAS worker threads spin for about a tenth of a second, on the cores that
the next native calls need.
"""

import contextlib
import functools
from typing import Any

#: The longest native call for which BLAS is limited. Next to a longer call the spinning is
#: negligible, and the trace needs every core.
SHORT_CALL_SECONDS = 0.02


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def one_thread_if_short(seconds_per_call: float) -> contextlib.AbstractContextManager[object]:
    """Return a context that limits BLAS to one thread, if the step's native calls are short."""
    if seconds_per_call > SHORT_CALL_SECONDS:
        return contextlib.nullcontext()
    return _libraries().limit(limits=1)
