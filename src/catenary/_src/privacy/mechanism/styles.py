"""The clipping styles of `PrivateOptimizer`, and how each one groups and scales gradients."""

import functools
import math
from dataclasses import dataclass

from catenary._src.privacy.settings import real

NAMES = ("flat", "per_layer", "automatic", "quantile")
#: The constant that automatic clipping adds to each norm (Bu et al. 2023).
STABILITY = 0.01


@dataclass(frozen=True)
class QuantileClipping:
    """Moves `max_norm` towards a quantile of the examples' norms (Andrew et al. 2021).

    After each update, `max_norm *= exp(-rate * (fraction - quantile))`, for a noisy fraction of
    examples that were not clipped. The gradient gets a little more noise to pay for that count, so
    epsilon is what it would be with a fixed `max_norm`.

    Attributes:
        quantile: The fraction of examples to leave unclipped, between 0 and 1. Defaults to 0.5.
        rate: The learning rate of `log(max_norm)`. Defaults to 0.2.
        count_noise: The standard deviation of the count's noise, which must exceed
            `noise_multiplier / 2`. Defaults to the larger of `batch_size / 20` and
            `noise_multiplier`.
    """

    quantile: float = 0.5
    rate: float = 0.2
    count_noise: float | None = None

    def __post_init__(self) -> None:
        real(self.quantile, "quantile", below=1)
        real(self.rate, "rate")
        if self.count_noise is not None:
            real(self.count_noise, "count_noise")

    def _noises(self, multiplier: float, batch_size: int) -> tuple[float, float]:
        """The gradient's multiplier and the count's deviation that together cost `multiplier`."""
        if multiplier == 0:
            return 0.0, 0.0
        count = self.count_noise or max(batch_size / 20, multiplier)
        if 2 * count <= multiplier:
            raise ValueError(
                f"count_noise is {count:g}, but must be more than half of noise_multiplier, "
                f"{multiplier:g}: the count alone would cost more than the whole step may"
            )
        return multiplier / math.sqrt(1 - (multiplier / (2 * count)) ** 2), count

    def _moved(self, max_norm: float, surplus: float, batch_size: int) -> float:
        """The next `max_norm`. `surplus` adds 1/2 for an unclipped example, and -1/2 otherwise."""
        step = -self.rate * (0.5 + surplus / batch_size - self.quantile)
        return math.exp(min(max(math.log(max_norm) + step, -60), 60))  # well within float32


Style = str | QuantileClipping


def checked_style(clipping: object) -> Style:
    if isinstance(clipping, QuantileClipping):
        return clipping
    if not isinstance(clipping, str) or clipping not in NAMES:
        raise ValueError(f"clipping must be one of {NAMES} or a QuantileClipping, not {clipping!r}")
    return QuantileClipping() if clipping == "quantile" else clipping


@functools.lru_cache(maxsize=64)
def groups_and_stability(
    style: Style, paths: tuple[str, ...]
) -> tuple[tuple[int, ...], float | None]:
    """The settings of `ClippedSums` for the weights at these paths. A layer is a weight's link."""
    numbers: dict[str, int] = {}
    owners = (path.rpartition("/")[0] if style == "per_layer" else "" for path in paths)
    groups = tuple(numbers.setdefault(owner, len(numbers)) for owner in owners)
    return groups, STABILITY if style == "automatic" else None
