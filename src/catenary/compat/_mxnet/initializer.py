"""`mxnet.initializer`: the rules that fill a parameter's array with initial values."""

import math
from typing import Any

import numpy

from catenary import initializers
from catenary.compat._mxnet.ndarray import NDArray

__role__ = "impure"  # see `base.provenance.Role`

__all__ = """Constant Initializer MSRAPrelu Normal One Orthogonal Uniform Xavier Zero create
register""".split()

_BY_NAME: dict[str, type] = {}
#: The constants that a default initializer gives to arrays other than weights, by name suffix.
_BY_SUFFIX = {"bias": 0, "beta": 0, "gamma": 1, "min": 0, "max": 1}


class Initializer:
    """The base class of initializers. A subclass defines `_init_weight(name, arr)`."""

    def __call__(self, desc: str, arr: NDArray) -> None:
        for suffix, value in _BY_SUFFIX.items():
            if desc.endswith(suffix):
                arr[:] = value
                return
        self._init_weight(desc, arr)

    def _init_weight(self, name: str, arr: NDArray) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define _init_weight")


def register(klass: type) -> Any:
    """Register an initializer class, so that `create` can find it by name."""
    _BY_NAME[klass.__name__.lower()] = klass
    return klass


def create(initializer: Any, **kwargs: Any) -> Initializer:
    """Build the initializer with the given name, or return an initializer object unchanged."""
    if not isinstance(initializer, str):
        return initializer
    name = {"zeros": "zero", "ones": "one"}.get(initializer, initializer.lower())
    if name not in _BY_NAME:
        raise ValueError(f"there is no initializer {initializer!r}, only {', '.join(_BY_NAME)}")
    return _BY_NAME[name](**kwargs)


@register
class Constant(Initializer):
    """Fills an array with `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[:] = self.value


@register
class Zero(Constant):
    def __init__(self) -> None:
        super().__init__(0)


@register
class One(Constant):
    def __init__(self) -> None:
        super().__init__(1)


@register
class Uniform(Initializer):
    """Draws uniformly from `-scale` to `scale`."""

    def __init__(self, scale: float = 0.07) -> None:
        self.scale = scale

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[:] = numpy.random.uniform(-self.scale, self.scale, arr.shape)


@register
class Normal(Initializer):
    """Draws from a normal distribution with mean 0 and standard deviation `sigma`."""

    def __init__(self, sigma: float = 0.01) -> None:
        self.sigma = sigma

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[:] = numpy.random.normal(0, self.sigma, arr.shape)


@register
class Orthogonal(Initializer):
    """Draws a random orthogonal matrix, multiplied by `scale`."""

    def __init__(self, scale: float = 1.414) -> None:
        self.scale = scale

    def _init_weight(self, name: str, arr: NDArray) -> None:
        initializers.Orthogonal(self.scale)(arr._variable.array)


@register
class Xavier(Initializer):
    """Draws with scale `sqrt(magnitude / fan)`, for the fan-in, the fan-out or their mean."""

    def __init__(
        self, rnd_type: str = "uniform", factor_type: str = "avg", magnitude: float = 3
    ) -> None:
        if rnd_type not in ("uniform", "gaussian") or factor_type not in ("avg", "in", "out"):
            raise ValueError(f"Xavier has no rnd_type {rnd_type!r} or factor_type {factor_type!r}")
        self.rnd_type, self.factor_type, self.magnitude = rnd_type, factor_type, magnitude

    def _init_weight(self, name: str, arr: NDArray) -> None:
        if arr.ndim < 2:
            raise ValueError(f"Xavier needs two axes, but {name} has the shape {arr.shape}")
        fan_out, fan_in = (n * math.prod(arr.shape[2:]) for n in arr.shape[:2])
        fan = {"in": fan_in, "out": fan_out, "avg": (fan_in + fan_out) / 2}[self.factor_type]
        kind = Uniform if self.rnd_type == "uniform" else Normal
        kind(math.sqrt(self.magnitude / fan))._init_weight(name, arr)


@register
class MSRAPrelu(Xavier):
    """He initialization, for a PReLU with the given negative `slope`."""

    def __init__(self, factor_type: str = "avg", slope: float = 0.25) -> None:
        super().__init__("gaussian", factor_type, 2 / (1 + slope**2))
