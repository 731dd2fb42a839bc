"""What users need to write an optimizer of their own, and the hooks under their first names."""

import sys as _sys
import typing as _typing

from catenary._src.base.provenance import publish as _publish
from catenary._src.exports import lazy as _lazy
from catenary._src.optim.hyperparameter import Hyperparameter, HyperparameterProxy
from catenary._src.optim.optimizer import GradientMethod, Optimizer
from catenary._src.optim.rule import UpdateRule

if _typing.TYPE_CHECKING:
    from catenary.optimizer_hooks import (
        GradientClipping,
        GradientHardClipping,
        GradientNoise,
        Lasso,
        WeightDecay,
    )

_lazy.load_on_first_use(_sys.modules[__name__], "catenary.optimizer_hooks")

__all__ = [
    "GradientClipping",
    "GradientHardClipping",
    "GradientMethod",
    "GradientNoise",
    "Hyperparameter",
    "HyperparameterProxy",
    "Lasso",
    "Optimizer",
    "UpdateRule",
    "WeightDecay",
]

_publish(globals())
