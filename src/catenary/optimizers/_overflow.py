"""Refusing a finite gradient that would overflow a rule's state.

An infinite second moment never decays, and makes every later step of its weight zero.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy

from catenary._backend import tracing
from catenary.links._parameter import Parameter

if TYPE_CHECKING:
    from catenary.optimizers._rule import UpdateRule


def refuse_huge_gradients(
    due: Iterable[tuple[str, Parameter, UpdateRule]], bound: float | None = None
) -> None:
    """Raise if a rule cannot take in the gradient of its parameter.

    Infinity and NaN pass, since they show in the weights. The clipping hooks can skip such steps.

    Args:
        due: The path, the parameter and the rule of each weight in the step.
        bound: What the optimizer's hooks have clipped all elements to, which may spare a pass.
    """
    suspects = []
    for path, parameter, rule in due:
        gradient = parameter.grad
        limit = None if gradient is None else rule._largest_gradient(parameter)
        if limit is None:
            continue
        if type(limit) is float:
            if bound is not None and not rule._hooks["pre"] and bound <= limit:
                continue
            # The norm takes NumPy one quick pass and no memory.
            if (
                type(gradient) is numpy.ndarray
                and float(numpy.vdot(gradient, gradient)) ** 0.5 < limit
            ):
                continue
        suspects.append((path, parameter, limit))
    if not suspects:
        return
    exceeded = [(abs(p.grad) > limit).any() for _, p, limit in suspects]
    if tracing.expect(~functools.reduce(operator.or_, exceeded)):  # a GPU is waited for only once
        return
    for path, parameter, limit in suspects:
        sizes = abs(parameter.grad)
        huge = sizes[(sizes > limit) & parameter.xp.isfinite(sizes)]
        if huge.size:
            raise FloatingPointError(
                f"the gradient of {path} reaches {float(huge.max()):.3g}, which would "
                f"overflow the optimizer's {sizes.dtype} state. No parameter was updated. To train "
                "through such steps, add a hook such as GradientClipping."
            )
