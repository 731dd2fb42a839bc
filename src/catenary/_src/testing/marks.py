"""Marking tests for pytest."""

import unittest
from typing import Any

from catenary._src.base.gpu import is_available
from catenary._src.base.optional import require


def gpu(f: Any) -> Any:
    """Return the test `f` with pytest's mark `gpu`, to be skipped if no GPU is available."""
    return require("pytest", "test").mark.gpu(unittest.skipUnless(is_available(), "no GPU")(f))


def slow(*args: Any, **kwargs: Any) -> Any:
    """Return a test with pytest's mark `slow`, as `pytest.mark.slow(*args, **kwargs)` does."""
    return require("pytest", "test").mark.slow(*args, **kwargs)
