"""`NormClipping`, the base class of the hooks that clip by norm, and helpers that hooks share."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from catenary._src.autograd.internals import owns_gradient
from catenary._src.autograd.variable import Variable
from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.base.devices import check_devices
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.tracing_hooks.tracing import StateOwner
from catenary._src.clipping.arithmetic import Arithmetic
from catenary._src.clipping.by_norm import Rescaling
from catenary._src.clipping.checks import checked_threshold, nonfinite_error
from catenary._src.clipping.norms import norms_along, quick_norm
from catenary._src.io.protocol.base import AbstractSerializer
from catenary._src.optim.rollback import SkipStep
from catenary._src.optim.tied_groups import updated_parameters

NonfiniteAction: TypeAlias = Literal["raise", "skip"]
NamedParameters: TypeAlias = Sequence[tuple[str, Variable]]
#: A list of rescalings, each with the parameters whose gradients it scales.
Rescalings: TypeAlias = list[tuple[Rescaling, Sequence[Variable]]]


class Setting:
    """A descriptor for a hook's setting, which `check(value, name)` validates on assignment.

    The value is stored as `_<name>`. Code that runs in a step must read a non-numeric setting by
    that private name, because a compiled step guards only the attributes that code mentions.
    """

    def __init__(self, check: Callable[[Any, str], Any] = checked_threshold) -> None:
        self._check = check

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, hook: Any, owner: type | None = None) -> Any:
        return self if hook is None else getattr(hook, f"_{self._name}")

    def __set__(self, hook: Any, value: Any) -> None:
        setattr(hook, f"_{self._name}", self._check(value, f"{type(hook).__name__}: {self._name}"))


def checked_finite(value: Any, name: str) -> Any:
    """Validate and return a positive, finite number."""
    value = checked_threshold(value, name)
    if isinstance(value, float) and value == math.inf:
        raise ValueError(f"{name} must be finite")
    return value


def _checked_action(action: NonfiniteAction, name: str) -> NonfiniteAction:
    if action not in ("raise", "skip"):
        raise ValueError(f'{name} is "raise" or "skip", not {action!r}')
    return action


class NormClipping(StateOwner):
    """The base class of hooks that rescale gradients as the subclass's `_plan` specifies.

    The whole plan is computed first. So if any gradient is not finite, none is changed.
    """

    name: ClassVar[str]
    timing = "pre"
    call_for_each_param = False
    _dynamic_scalars = True
    #: Whether `_plan` updates the hook's state, and so must run only once per step.
    _plan_is_stateful = False

    nonfinite = Setting(_checked_action)
    _nonfinite: NonfiniteAction

    def __init__(self, nonfinite: NonfiniteAction) -> None:
        self.nonfinite = nonfinite
        self.skipped = 0

    def _plan(self, arithmetic: Arithmetic, named: NamedParameters) -> Rescalings:
        """Return the rescalings for these parameters. Each parameter must appear exactly once."""
        raise NotImplementedError

    def _speculative_plan(
        self, arithmetic: Arithmetic, named: NamedParameters
    ) -> Rescalings | None:
        """Run `_plan` assuming the common case, and verify that with one GPU synchronisation.

        Return None if an assumption failed, so that the caller plans again.
        """
        deferred: list[Array] = []
        arithmetic.deferred = deferred
        try:
            plan = self._plan(arithmetic, named)
        finally:
            arithmetic.deferred = None
        return plan if deferred and arithmetic.xp.stack(deferred).all() else None

    def _paths(self) -> Iterable[str]:
        """Return the paths that the settings name. Each must contain at least one parameter."""
        return ()

    def __call__(self, owner: Any, param: Variable | None = None) -> None:
        """Clip the gradients of an optimizer's parameters, or that of a rule's `param`."""
        named = (
            updated_parameters(owner, lambda name: any(is_under(name, x) for x in self._paths()))
            if param is None
            else [(param.name or "?", param)]
        )
        for path in self._paths():
            known = [name for name, _ in (owner.target.namedparams() if param is None else named)]
            if not any(is_under(name, path) for name in known):
                raise ValueError(
                    f"{type(self).__name__}: no parameter is at or under {path!r}. "
                    f"The paths are those of namedparams(), such as {', '.join(known[:3])}"
                )
        owned = {id(p) for _, p in named if owns_gradient(p)}  # before `grad` is read
        present = [(name, p) for name, p in named if p.grad is not None]
        gradients = [p.grad for _, p in present]
        check_devices(type(self).__name__, gradients)
        arithmetic = Arithmetic(*gradients[:1])
        may_speculate = gpu.holds_any(gradients) and not self._plan_is_stateful
        plan = self._speculative_plan(arithmetic, present) if may_speculate else None
        plan = plan or self._plan(arithmetic, present)
        if not all(rescaling.finite for rescaling, _ in plan):
            if self._nonfinite == "skip":
                self.skipped += 1
                raise SkipStep
            raise nonfinite_error(
                arithmetic,
                [(f"the gradient of {name}", p.grad) for name, p in present],
                " No parameter was updated. Gradients are NaN until the first cleargrads(); to pass"
                ' over such steps, use nonfinite="skip".',
            )
        for rescaling, parameters in plan:
            if not rescaling.changes_nothing():
                record_clipping(rescaling.active.any)
                self._rescale(parameters, rescaling, owned)

    def _rescale(
        self, parameters: Sequence[Variable], rescaling: Rescaling, owned: set[int]
    ) -> None:
        """Scale each parameter's gradient, in place if the parameter's `id` is in `owned`."""
        shared = [p for p in parameters if id(p) not in owned]
        rescaling.apply_in_place([p.grad for p in parameters if id(p) in owned])
        for p, new in zip(shared, rescaling.apply_to_each([p.grad for p in shared]), strict=True):
            p.grad = new

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the hook's counters and statistics, but not its settings.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        self.skipped = serializer("skipped", self.skipped)


def norm_of(x: Array) -> Array:
    """Return the 2-norm as a 0-d float64 array. It avoids overflow, but is not rounded exactly."""
    arithmetic = Arithmetic(x)
    if arithmetic.squares_exactly(x.dtype):
        return quick_norm(arithmetic, [x]).value(arithmetic)
    return norms_along(arithmetic, x.reshape(-1), (0,)).value(arithmetic).reshape(())


def is_under(path: str, prefix: str) -> bool:
    """Whether `path` is `prefix` or a descendant of `prefix`."""
    return f"{path}/".startswith(f"{prefix.rstrip('/')}/")


def checked_paths(paths: str | Iterable[str], name: str) -> tuple[str, ...]:
    """Validate one path or several, and give each the leading slash that `namedparams` uses."""
    listed = [paths] if isinstance(paths, str) or not isinstance(paths, Iterable) else list(paths)
    for path in listed:
        if not isinstance(path, str):
            raise TypeError(f"{name} takes paths such as '/encoder', not {path.__class__.__name__}")
    return tuple(f"/{path.strip('/')}" for path in listed)


def layer_of(path: str) -> str:
    """Return the path of the link that holds a parameter, or `path` for a top-level parameter."""
    return path.rpartition("/")[0] or path


def record_clipping(has_clipped: Callable[[], Array]) -> None:
    """Tell this step's monitors whether a gradient was clipped. Without monitors, do nothing."""
    if modes.clippings is not None:
        modes.clippings.append(has_clipped())


@contextlib.contextmanager
def collect_clippings() -> Iterator[list[Array]]:
    """Collect the 0-d boolean arrays of `record_clipping` in a list that nested contexts share."""
    noted = [] if modes.clippings is None else modes.clippings
    with using_modes(clippings=noted):
        yield noted
