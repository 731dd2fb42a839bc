"""Hooks that clip gradients to fixed limits, by norm or by value."""

import math
import types
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import force_array
from catenary._src.clipping.arithmetic import Arithmetic
from catenary._src.clipping.by_other_norms import p_norm_clipping, rms_clipping
from catenary._src.clipping.by_value import inward_bounds
from catenary._src.clipping.checks import checked_bound, checked_order, checked_threshold
from catenary._src.optim.hooks.base import PerParameterHook
from catenary._src.optim.hooks.norm_clipping import (
    NamedParameters,
    NonfiniteAction,
    NormClipping,
    Rescalings,
    Setting,
    checked_paths,
    is_under,
    layer_of,
    record_clipping,
)
from catenary._src.optim.markers import built_in


@built_in
class GradientClipping(NormClipping):
    """Clips gradients by their global norm, scaling all of them by `min(1, threshold / norm)`.

    The global norm is the norm of all gradients concatenated. After clipping it never exceeds the
    threshold, and gradients already within the threshold are unchanged. A tied parameter counts
    once, and a frozen parameter does not count. On an update rule, the hook clips that one
    parameter by its own norm. See Pascanu, Mikolov and Bengio (2013).

    Args:
        threshold: The largest allowed norm: a positive number, or infinity to measure the norm
            without clipping. Changing it never recompiles a step.
        nonfinite: What to do if a gradient holds infinity or NaN: "raise" a `FloatingPointError`
            that names the parameter, or "skip" the step. Either way, the parameters and the
            optimizer's state are unchanged.
        ord: The order of the norm, from 1 to infinity.

    Attributes:
        norm: The global norm of the last step before clipping, as a `numpy.float64`, or None before
            the first step.
        skipped: The number of steps skipped because a gradient was not finite.

    Example:
        >>> model = L.Linear(2, 1, nobias=True)
        >>> optimizer = ct.optimizers.SGD().setup(model)
        >>> optimizer.add_hook(hook := GradientClipping(1.0))
        >>> model.W.grad = numpy.array([[300, 400]], numpy.float32)
        >>> optimizer.update()
        >>> hook.norm, model.W.grad.round(6)
        (np.float64(500.0), array([[0.6, 0.8]], dtype=float32))
    """

    name = "GradientClipping"
    threshold = Setting()
    ord = Setting(checked_order)
    _ord = 2.0  # the default for pickles saved without `_ord`

    def __init__(
        self, threshold: float, nonfinite: NonfiniteAction = "raise", *, ord: float = 2
    ) -> None:
        super().__init__(nonfinite)
        self.threshold, self.ord = threshold, ord
        self.norm: Any = None

    @property
    def _element_bound(self) -> float | None:
        """A bound on each clipped element. None for a subclass, which may clip differently."""
        return self.threshold if type(self) is GradientClipping else None

    def _plan(self, arithmetic: Arithmetic, named: NamedParameters) -> Rescalings:
        parameters = [p for _, p in named]
        gradients = [p.grad for p in parameters]
        rescaling = p_norm_clipping(arithmetic, gradients, self.threshold, self.ord)
        self.norm = force_array(rescaling.norm.value(arithmetic))[()]
        return [(rescaling, parameters)]


@built_in
class GradientGroupClipping(NormClipping):
    """Clips the gradients of each parameter, layer or named group by the group's own norm.

    Each group is scaled by `min(1, threshold / norm)`.

    Args:
        threshold: One threshold for every group, or a dict from groups to thresholds. A key is a
            path such as "/encoder", or a tuple of paths. A parameter belongs to the longest path
            that contains it, and is not clipped if none does. "/" contains all parameters.
        nonfinite: "raise" or "skip", for a step whose gradients hold infinity or NaN. See
            `GradientClipping`.
        per: The groups when `threshold` is a number: each "parameter", or each "layer", which is
            the parameters of one link.
        ord: The order of the norm, from 1 to infinity.

    Attributes:
        skipped: The number of steps skipped because a gradient was not finite.

    Example:
        >>> model = ct.Chain(body=L.Linear(1, 1), head=L.Linear(1, 1))
        >>> optimizer = ct.optimizers.SGD().setup(model)
        >>> optimizer.add_hook(GradientGroupClipping({"/head": 0.5, "/": 2.0}))
        >>> optimizer.update(lambda: F.sum(10 * model.body.b + 10 * model.head.b))
        >>> model.body.b.grad.round(5), model.head.b.grad.round(5)
        (array([2.], dtype=float32), array([0.5], dtype=float32))
    """

    name = "GradientGroupClipping"
    ord = Setting(checked_order)

    def __init__(
        self,
        threshold: float | Mapping[str | tuple[str, ...], float],
        nonfinite: NonfiniteAction = "raise",
        *,
        per: Literal["parameter", "layer"] = "parameter",
        ord: float = 2,
    ) -> None:
        super().__init__(nonfinite)
        if per not in ("parameter", "layer"):
            raise ValueError(f'GradientGroupClipping: per is "parameter" or "layer", not {per!r}')
        self.threshold, self._per, self.ord = threshold, per, ord

    @property
    def threshold(self) -> Any:
        """The threshold, or a read-only dict of the groups' thresholds.

        Assigning new thresholds for the same groups never recompiles a step.
        """
        if self._keys is None:
            return self._limits
        return types.MappingProxyType(dict(zip(self._keys, self._limits.tolist(), strict=True)))

    @threshold.setter
    def threshold(self, threshold: Any) -> None:
        name = "GradientGroupClipping: threshold"
        groups: dict[str, int] = {}
        if not isinstance(threshold, Mapping):
            self._limits, self._keys, self._groups = (
                checked_threshold(threshold, name),
                None,
                groups,
            )
            return
        if not threshold:
            raise ValueError(f"{name} names no group")
        for number, key in enumerate(threshold):
            for path in checked_paths(key, name):
                if groups.setdefault(path, number) != number:
                    raise ValueError(f"{name} puts {path!r} in two groups")
        limits = [checked_threshold(value, f"{name}[{key!r}]") for key, value in threshold.items()]
        # Store an array: a compiled step rereads arrays on each call, but not a dict's numbers.
        self._limits, self._keys, self._groups = numpy.array(limits), tuple(threshold), groups

    def _paths(self) -> Iterable[str]:
        return self._groups

    def _group_of(self, path: str) -> Any:
        if self._keys is None:
            return layer_of(path) if self._per == "layer" else path
        leading = [prefix for prefix in self._groups if is_under(path, prefix)]
        return self._groups[max(leading, key=len)] if leading else None

    def _plan(self, arithmetic: Arithmetic, named: NamedParameters) -> Rescalings:
        members: dict[Any, list[Variable]] = {}
        for path, parameter in named:
            members.setdefault(self._group_of(path), []).append(parameter)
        plan: Rescalings = []
        for group, parameters in members.items():
            limit = self._limits
            if self._keys is not None:
                limit = math.inf if group is None else limit[group]
            gradients = [p.grad for p in parameters]
            plan.append((p_norm_clipping(arithmetic, gradients, limit, self.ord), parameters))
        return plan


@built_in
class GradientRMSClipping(NormClipping):
    """Clips each parameter's gradient by its root mean square (RMS).

    A gradient `g` is scaled by `min(1, threshold / sqrt(mean(g**2)))`, so one threshold suits
    parameters of any size. This is the block RMS rule of Adafactor (Shazeer and Stern 2018),
    applied to the gradient.

    Args:
        threshold: The largest allowed RMS, a positive number. Changing it never recompiles a step.
        nonfinite: "raise" or "skip", for a step whose gradients hold infinity or NaN. See
            `GradientClipping`.

    Attributes:
        skipped: The number of steps skipped because a gradient was not finite.

    Example:
        >>> layer = L.Linear(4, 1, nobias=True)
        >>> optimizer = ct.optimizers.SGD().setup(layer)
        >>> optimizer.add_hook(GradientRMSClipping(0.5))
        >>> optimizer.update(lambda: F.sum(10 * layer.W))
        >>> layer.W.grad.round(5)
        array([[0.5, 0.5, 0.5, 0.5]], dtype=float32)
    """

    name = "GradientRMSClipping"
    threshold = Setting()

    def __init__(self, threshold: float, nonfinite: NonfiniteAction = "raise") -> None:
        super().__init__(nonfinite)
        self.threshold = threshold

    def _plan(self, arithmetic: Arithmetic, named: NamedParameters) -> Rescalings:
        return [(rms_clipping(arithmetic, p.grad, self.threshold), [p]) for _, p in named]


@built_in
class GradientHardClipping(PerParameterHook):
    """Clips gradients by value: each element is limited to `[lower_bound, upper_bound]`.

    The bounds are rounded inwards to the gradient's dtype, so no element exceeds them. Infinity is
    clipped like any other value, and NaN stays NaN. Both arguments are also attributes, and
    changing a bound that is a number never recompiles a step.

    Args:
        lower_bound: A number, an array that broadcasts to each gradient, or None for no bound.
        upper_bound: The upper bound, in the same form.

    Example:
        >>> layer = L.Linear(3, 1, nobias=True)
        >>> optimizer = ct.optimizers.SGD().setup(layer)
        >>> optimizer.add_hook(GradientHardClipping(-1, 1))
        >>> layer.W.grad = numpy.array([[-5, 0.5, 5]], "f")
        >>> optimizer.update()
        >>> layer.W.grad
        array([[-1. ,  0.5,  1. ]], dtype=float32)
    """

    name = "GradientHardClipping"

    def __init__(self, lower_bound: float | None, upper_bound: float | None) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound
        self._bounds_in(Arithmetic().wide)

    def _bounds_in(self, dtype: Any) -> tuple[Any, Any]:
        # Check the bounds on use: while a user assigns them in turn, lower may exceed upper.
        lower = -math.inf if self.lower_bound is None else self.lower_bound
        upper = math.inf if self.upper_bound is None else self.upper_bound
        lower = checked_bound(lower, "GradientHardClipping: lower_bound")
        upper = checked_bound(upper, "GradientHardClipping: upper_bound")
        return inward_bounds(lower, upper, dtype, "GradientHardClipping")

    def __call__(self, rule: Any, param: Variable) -> None:
        if (gradient := param.grad) is not None:
            lower, upper = param.device.send(self._bounds_in(param.dtype))
            record_clipping(lambda: ((gradient < lower) | (gradient > upper)).any())
            param.grad = force_array(param.xp.clip(gradient, lower, upper))
