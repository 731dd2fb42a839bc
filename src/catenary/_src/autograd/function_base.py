"""What `FunctionNode` and the old-style `Function` share."""

from typing import Any

from catenary._src.autograd.hooks import FunctionHook, HookOwner, active_hooks
from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.base.tracing_hooks import tracing


class FunctionBase(HookOwner):
    """A name, hooks, and a forward pass on arrays."""

    _hook_type = FunctionHook

    @property
    def label(self) -> str:
        """The name that messages use."""
        return type(self).__name__

    @property
    def local_function_hooks(self) -> dict[str, FunctionHook]:
        """The hooks that `add_hook` added, by name."""
        return self._own_hooks()

    def check_type_forward(self, in_types: Any) -> None:
        """Check the inputs before `forward`, by passing conditions to `type_check.expect`.

        Args:
            in_types: A tuple with the `shape`, `dtype`, `ndim` and `size` of each input.
        """

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        """Compute the outputs. By default this calls `forward_cpu` or `forward_gpu`.

        Args:
            inputs: The input arrays, which must not be written to.

        Returns:
            A tuple of arrays, even for one output.
        """
        return (self.forward_gpu if gpu.holds_any(inputs) else self.forward_cpu)(inputs)

    def forward_cpu(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        """`forward` for NumPy arrays, with the same argument and result."""
        raise NotImplementedError(f"{self.label} defines neither forward nor forward_cpu")

    def forward_gpu(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        """`forward` for GPU arrays, with the same argument and result."""
        raise NotImplementedError(f"{self.label} defines neither forward nor forward_gpu")

    def _notify(self, callback: str, *args: object) -> None:
        for hook in active_hooks(self):
            tracing.abandon_for(hook)
            getattr(hook, callback)(self, *args)
