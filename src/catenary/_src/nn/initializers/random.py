"""Random initializers. Each draws from its `rng`, or by default from NumPy's global generator."""

import math
from typing import TypeAlias

import numpy
from numpy.typing import DTypeLike

from catenary._src.base.arrays import Array, Shape
from catenary._src.base.checks import check_choice
from catenary._src.base.provenance import Role
from catenary._src.nn.initializers.base import Initializer, get_fans

Generator: TypeAlias = "numpy.random.Generator | numpy.random.RandomState | None"


class _Random(Initializer):
    def __init__(
        self, scale: float = 1.0, dtype: DTypeLike | None = None, *, rng: Generator = None
    ) -> None:
        super().__init__(dtype)
        self.scale = scale
        self.rng = rng

    @Role.IMPURE.mark
    def _normal(self, deviation: float, shape: Shape) -> Array:
        return (self.rng or numpy.random).normal(0.0, deviation, shape)

    @Role.IMPURE.mark
    def _uniform(self, bound: float, shape: Shape) -> Array:
        return (self.rng or numpy.random).uniform(-bound, bound, shape)

    def _scaled(self, gain: float, fan: int) -> float:
        return self.scale * math.sqrt(gain / max(fan, 1))  # an empty weight has a fan of 0


class Normal(_Random):
    """Draw from a normal distribution with mean 0.

    Args:
        scale: Standard deviation, 0.05 by default.
        dtype: Dtype of the parameter. The default is `config.dtype`.
        rng: A NumPy `Generator` or `RandomState`. The default is NumPy's global generator.
    """

    def __init__(
        self, scale: float = 0.05, dtype: DTypeLike | None = None, *, rng: Generator = None
    ) -> None:
        super().__init__(scale, dtype, rng=rng)

    def _values(self, shape: Shape) -> Array:
        return self._normal(self.scale, shape)


class LeCunNormal(_Random):
    """Draw from a normal distribution scaled by the fan-in (LeCun et al. 1998).

    The mean is 0, and the standard deviation is `scale * sqrt(1 / fan_in)`.

    Args:
        scale: Factor on the standard deviation, 1 by default.
        dtype: Dtype of the parameter. The default is `config.dtype`.
        rng: A NumPy `Generator` or `RandomState`. The default is NumPy's global generator.
    """

    def _values(self, shape: Shape) -> Array:
        return self._normal(self._scaled(1, get_fans(shape)[0]), shape)


class GlorotNormal(_Random):
    """Draw from a normal distribution scaled by both fans (Xavier initialisation).

    The mean is 0, and the standard deviation is `scale * sqrt(2 / (fan_in + fan_out))` (Glorot and
    Bengio 2010).

    Args:
        scale: Factor on the standard deviation, 1 by default.
        dtype: Dtype of the parameter. The default is `config.dtype`.
        rng: A NumPy `Generator` or `RandomState`. The default is NumPy's global generator.
    """

    def _values(self, shape: Shape) -> Array:
        return self._normal(self._scaled(2, sum(get_fans(shape))), shape)


class HeNormal(_Random):
    """Draw from a normal distribution scaled for ReLU networks (Kaiming initialisation).

    The mean is 0, and the standard deviation is `scale * sqrt(2 / fan)` (He et al. 2015).

    Args:
        scale: Factor on the standard deviation, 1 by default.
        dtype: Dtype of the parameter. The default is `config.dtype`.
        fan_option: The fan to use: "fan_in" (the default) or "fan_out".
        rng: A NumPy `Generator` or `RandomState`. The default is NumPy's global generator.

    Example:
        >>> initializer = ct.initializers.HeNormal(rng=numpy.random.RandomState(0))
        >>> layer = L.Linear(50, 40, initialW=initializer)
        >>> round(float(layer.W.array.std()), 1)  # sqrt(2 / 50)
        0.2
    """

    def __init__(
        self,
        scale: float = 1.0,
        dtype: DTypeLike | None = None,
        fan_option: str = "fan_in",
        *,
        rng: Generator = None,
    ) -> None:
        check_choice("fan_option", fan_option, "fan_in", "fan_out")
        super().__init__(scale, dtype, rng=rng)
        self.fan_option = fan_option

    def _values(self, shape: Shape) -> Array:
        fan_in, fan_out = get_fans(shape)
        fan = fan_in if self.fan_option == "fan_in" else fan_out
        return self._normal(self._scaled(2, fan), shape)


class Uniform(_Random):
    """Draw uniformly between `-scale` and `scale`.

    Args:
        scale: The bound, 0.05 by default.
        dtype: Dtype of the parameter. The default is `config.dtype`.
        rng: A NumPy `Generator` or `RandomState`. The default is NumPy's global generator.
    """

    def __init__(
        self, scale: float = 0.05, dtype: DTypeLike | None = None, *, rng: Generator = None
    ) -> None:
        super().__init__(scale, dtype, rng=rng)

    def _values(self, shape: Shape) -> Array:
        return self._uniform(self.scale, shape)


class LeCunUniform(_Random):
    """Draw from a uniform distribution scaled by the fan-in (LeCun et al. 1998).

    The values lie between `-bound` and `bound`, where `bound = scale * sqrt(3 / fan_in)`.

    Args:
        scale: Factor on the bound, 1 by default.
        dtype: Dtype of the parameter. The default is `config.dtype`.
        rng: A NumPy `Generator` or `RandomState`. The default is NumPy's global generator.
    """

    def _values(self, shape: Shape) -> Array:
        return self._uniform(self._scaled(3, get_fans(shape)[0]), shape)


class GlorotUniform(_Random):
    """Draw from a uniform distribution scaled by both fans (Xavier initialisation).

    The values lie between `-bound` and `bound`, where
    `bound = scale * sqrt(6 / (fan_in + fan_out))` (Glorot and Bengio 2010).

    Args:
        scale: Factor on the bound, 1 by default.
        dtype: Dtype of the parameter. The default is `config.dtype`.
        rng: A NumPy `Generator` or `RandomState`. The default is NumPy's global generator.
    """

    def _values(self, shape: Shape) -> Array:
        return self._uniform(self._scaled(6, sum(get_fans(shape))), shape)


class HeUniform(_Random):
    """Draw from a uniform distribution scaled for ReLU networks (Kaiming initialisation).

    The values lie between `-bound` and `bound`, where `bound = scale * sqrt(6 / fan_in)` (He et al.
    2015).

    Args:
        scale: Factor on the bound, 1 by default.
        dtype: Dtype of the parameter. The default is `config.dtype`.
        rng: A NumPy `Generator` or `RandomState`. The default is NumPy's global generator.
    """

    def _values(self, shape: Shape) -> Array:
        return self._uniform(self._scaled(6, get_fans(shape)[0]), shape)


class Orthogonal(_Random):
    """Fill with a uniformly random orthonormal matrix, times `scale` (Saxe et al. 2014).

    The array is treated as a matrix, with all axes after the first flattened into the columns.

    Args:
        scale: Factor on the matrix, 1.1 by default.
        dtype: Dtype of the parameter. The default is `config.dtype`.
        mode: What must be orthonormal: the rows ("projection"), the columns ("embedding"), both
            ("basis"), or whichever the shape allows ("auto", the default). Filling an array whose
            shape does not allow the mode raises a `ValueError`.
        rng: A NumPy `Generator` or `RandomState`. The default is NumPy's global generator.
    """

    def __init__(
        self,
        scale: float = 1.1,
        dtype: DTypeLike | None = None,
        mode: str = "auto",
        *,
        rng: Generator = None,
    ) -> None:
        check_choice("mode", mode, "auto", "projection", "embedding", "basis")
        super().__init__(scale, dtype, rng=rng)
        self.mode = mode

    def _values(self, shape: Shape) -> Array:
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        if rows * columns == 0:
            raise ValueError(f"Orthogonal cannot fill the empty shape {shape}")
        wide = rows < columns
        if rows != columns and self.mode not in ("auto", "projection" if wide else "embedding"):
            raise ValueError(f"a {rows} by {columns} matrix cannot be an orthogonal {self.mode}")
        gaussian = self._normal(1.0, (rows, columns))
        q, r = numpy.linalg.qr(gaussian.T if wide else gaussian)
        q *= self.scale * numpy.copysign(1, r.diagonal())  # remove the sign bias of QR
        return (q.T if wide else q).reshape(shape)
