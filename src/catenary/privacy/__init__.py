"""Per-example clipping, and training with differential privacy. See docs/privacy.md."""

from catenary.privacy._accounting import epsilon_for, noise_multiplier_for
from catenary.privacy._inspection import per_example_gradients, per_example_norms
from catenary.privacy._ledger import BudgetExhausted
from catenary.privacy._optimizer import PrivateOptimizer
from catenary.privacy._reports import NoisyLoss
from catenary.privacy._styles import QuantileClipping

__all__ = [
    "BudgetExhausted",
    "NoisyLoss",
    "PrivateOptimizer",
    "QuantileClipping",
    "epsilon_for",
    "noise_multiplier_for",
    "per_example_gradients",
    "per_example_norms",
]
