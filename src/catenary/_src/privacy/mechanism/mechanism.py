"""The Gaussian mechanism of one step: all that is released about a batch, and its noise."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from catenary._src.base.arrays import Array
from catenary._src.compiler.api import ClippedSums, sensitivity
from catenary._src.privacy.mechanism.noise import add_noise
from catenary._src.privacy.mechanism.randomness import Source
from catenary._src.privacy.mechanism.styles import QuantileClipping, Style
from catenary._src.privacy.reports import NoisyLoss


class NoisyRelease(NamedTuple):
    """The noisy sum for each weight, the next `max_norm`, and the noisy mean loss or None."""

    gradients: list[Array]
    max_norm: float
    loss: float | None


@dataclass(frozen=True)
class Mechanism:
    """Splits one step's privacy cost among the gradient, the unclipped count and the loss.

    Each of the three is a Gaussian mechanism on the same batch, so their noise multipliers `m`
    compose by adding `m**-2`.
    """

    multiplier: float
    max_norm: float
    batch_size: int
    style: Style
    noisy_loss: NoisyLoss | None

    @property
    def loss_bounds(self) -> tuple[float, float] | None:
        loss = self.noisy_loss
        return None if loss is None else (float(loss.lower), float(loss.upper))

    def deviations(self) -> tuple[float, float, float]:
        """The noise's standard deviations for the gradients, the unclipped count and the loss."""
        multiplier, of_count, of_loss = self.multiplier, 0.0, 0.0
        if self.noisy_loss is not None:
            of_loss = self.noisy_loss._deviation(multiplier)
            multiplier /= math.sqrt(1 - self.noisy_loss.share)
        if isinstance(self.style, QuantileClipping):
            multiplier, of_count = self.style._noises(multiplier, self.batch_size)
        of_gradients = multiplier * self.max_norm
        if self.multiplier and not all(1e-300 < x < 1e300 for x in (of_gradients, of_loss or 1)):
            raise ValueError(
                f"noise_multiplier is {self.multiplier:g} and max_norm is {self.max_norm:g}, "
                "which puts the noise outside the range of float64"
            )
        return of_gradients, of_count, of_loss

    def release(self, sums: ClippedSums, source: Source) -> NoisyRelease:
        """Add noise to the sums of one batch, and return the values that may be published."""
        of_gradients, of_count, of_loss = self.deviations()

        def noisy(arrays: list[Array], deviation: float) -> list[Array]:
            deviation *= sensitivity(self.batch_size)  # cover the rounding error of the sums
            return add_noise(arrays, deviation, source) if self.multiplier else arrays

        def noisy_number(total: float, deviation: float) -> float:
            return float(noisy([numpy.array(total, numpy.float64)], deviation)[0])

        max_norm, loss = self.max_norm, None
        if isinstance(self.style, QuantileClipping):
            surplus = noisy_number(sums.unclipped - sums.count / 2, of_count)
            max_norm = self.style._moved(max_norm, surplus, self.batch_size)
        if self.noisy_loss is not None:
            loss = noisy_number(sums.bounded_loss, of_loss) / self.batch_size
        return NoisyRelease(noisy(sums.gradients, of_gradients), max_norm, loss)
