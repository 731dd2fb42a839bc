"""The wrapped optimizer's step on the noisy sums, as one native call."""

import warnings
from typing import Any

from catenary._src.autograd.internals import loss_scale_of, set_gradient, set_loss_scale
from catenary._src.base.arrays import Array, force_array
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.provenance import pickled_as
from catenary._src.base.user_frames import user_line
from catenary._src.compiler.api import (
    TRACING_FAILURES,
    CompiledStep,
    CompileWarning,
    describe_failure,
)
from catenary._src.privacy.example import Weight


@pickled_as("Release")
class WrappedStep:
    """Turns the noisy sums into gradients, and runs the wrapped optimizer's update.

    The update is compiled, and runs eagerly if a hook or an update rule prevents that.
    """

    def __init__(self, optimizer: Any) -> None:
        self._step = _NoisyUpdate(optimizer)
        self._compiled = CompiledStep(self._step)
        self._compiles = True

    @property
    def compilations(self) -> int:
        return self._compiled.compilations

    @property
    def is_compiled(self) -> bool:
        """Whether the next call goes through the compiler, which undoes a call that raises."""
        return self._compiles and not (modes.function_hooks or modes.link_hooks)

    def __call__(self, weights: tuple[Weight, ...], *arguments: Any) -> None:
        """Update `weights`. `arguments` are the noisy sums and the batch size."""
        self._step.weights, optimizer = weights, self._step.optimizer
        count = optimizer.t
        earlier = [(p, p.grad_var, loss_scale_of(p)) for p in optimizer.target.params()]
        try:
            for parameter, *_ in earlier:
                parameter.cleargrad()  # hooks must never see a noiseless gradient
            (self._run_compiled if self.is_compiled else self._step)(*arguments)
        except BaseException:
            for parameter, gradient, loss_scale in earlier if optimizer.t == count else ():
                set_gradient(parameter, gradient, loss_scale)
            raise

    def _run_compiled(self, *arguments: Any) -> None:
        try:
            with using_modes(is_repeatable=True):
                self._compiled(*arguments)
            return
        except TRACING_FAILURES as error:
            reason = describe_failure(error)
        with using_modes(needs_graph=True):  # eagerly, and undone if it raises
            self._compiled(*arguments)  # an error that tracing did not cause is raised again here
        self._compiles = False
        message = f"the wrapped optimizer's step runs eagerly: {reason}"
        warnings.warn_explicit(message, CompileWarning, *user_line())


@pickled_as("_Step")
class _NoisyUpdate:
    """Sets each weight's gradient to its noisy mean, and updates. `WrappedStep` compiles it."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.weights: tuple[Weight, ...] = ()

    def __call__(self, sums: list[Array], batch_size: float) -> None:
        for (parameter, *_), total in zip(self.weights, sums, strict=True):
            parameter.grad = force_array(total / batch_size, parameter.dtype)
            set_loss_scale(parameter, None)
        self.optimizer.update()
