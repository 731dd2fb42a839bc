"""Choosing a per-example loss's absorption level without looking at private examples.

The level sets how structural zeros absorb NaN in a backward pass. If one example raised it, the new
level would apply to all later examples. That usually changes nothing, but where a backward pass
replaces a NaN with a number, one example would change the gradients of the others.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.dtypes import is_floating
from catenary._src.base.tracing_hooks.absorption import Absorption, Level
from catenary._src.compiler.per_example.job import ExampleResult, Job


class FixedAbsorption(Absorption):
    """An `Absorption` whose level can be frozen, so that private data cannot raise it.

    Attributes:
        is_fixed: Whether the level is frozen. An example that needs a higher level then gets it
            only for itself.
    """

    is_fixed = False
    _level = Level.NONE
    _has_learnt = False

    @property
    def level(self) -> Level:
        return self._level

    @level.setter
    def level(self, level: Level) -> None:
        if not self.is_fixed:
            self._level = level

    def learn_once(self, job: Job, try_call: Callable[[Any], ExampleResult]) -> None:
        """Set the level from synthetic examples: all zeros, then each float column as NaN.

        A real example that needs a higher level still gets the right result, through the eager
        loop.
        """
        if self._has_learnt or not self.is_fixed:
            return
        columns = enumerate(job.batch.columns)
        for missing in None, *(number for number, x in columns if is_floating(x.dtype)):
            known, is_useful, self.is_fixed = self._level, False, False
            try:
                # The loss may reject a synthetic example.
                with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                    result = try_call((job.function, *job.batch.blank(missing)[:2]))
                    is_useful = numpy.isfinite(gpu.to_host(result.scalars[0]))
            finally:
                self._level, self.is_fixed = self._level if is_useful else known, True
        self._has_learnt = True
