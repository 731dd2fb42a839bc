"""Marking tests for pytest."""

import unittest
from typing import Any

from catenary._src.base.gpu import is_available
from catenary._src.base.optional import require


def gpu(f: Any) -> Any:
    """Decorate a test with pytest's mark `gpu`, and skip the test if no GPU is available."""
    return require("pytest", "test").mark.gpu(unittest.skipUnless(is_available(), "no GPU")(f))


def slow(*args: Any, **kwargs: Any) -> Any:
    """Decorate a test with pytest's mark `slow`. The arguments go to `pytest.mark.slow`."""
    return require("pytest", "test").mark.slow(*args, **kwargs)
