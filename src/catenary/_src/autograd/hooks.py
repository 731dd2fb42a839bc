"""`FunctionHook`, and the base classes that function hooks and link hooks share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self

from catenary._src.base.arrays import Array
from catenary._src.base.modes import modes

if TYPE_CHECKING:
    from catenary._src.autograd.function_node import FunctionNode


class Hook:
    """Callbacks for one function or link after its `add_hook`, or for all inside a `with` block.

    A `with` block affects only the thread that entered it.

    Attributes:
        name: The key of the hook, which must differ from those of the other active hooks.
    """

    name: str
    #: The mode that holds the hooks of this kind that are inside a `with` block.
    _mode: ClassVar[str]

    def __enter__(self) -> Self:
        active = getattr(modes, self._mode)
        if any(hook.name == self.name for hook in active):
            raise KeyError(f"a hook named {self.name!r} is already active: change its `name`")
        self.added(None)
        setattr(modes, self._mode, (*active, self))
        return self

    def __exit__(self, *exception: object) -> None:
        others = tuple(hook for hook in getattr(modes, self._mode) if hook is not self)
        setattr(modes, self._mode, others)
        self.deleted(None)

    def added(self, owner: Any, /) -> None:
        """Called by `add_hook` with the owner, and with None as a `with` block begins."""

    def deleted(self, owner: Any, /) -> None:
        """Called by `delete_hook` with the owner, and with None as a `with` block ends."""


class HookOwner:
    """A function or a link, with its local hooks."""

    _hook_type: ClassVar[type[Hook]]
    _local_hooks: dict[str, Any] | None = None

    def _own_hooks(self) -> dict[str, Any]:
        if self._local_hooks is None:
            self._local_hooks = {}
        return self._local_hooks

    def add_hook(self, hook: Hook, name: str | None = None) -> Self:
        """Add a hook that sees only this object.

        Args:
            hook: A `FunctionHook` for a function, or a `LinkHook` for a link.
            name: The key for `delete_hook`. The default is `hook.name`.

        Returns:
            This object.

        Raises:
            KeyError: A hook of that name is there already.
        """
        if not isinstance(hook, self._hook_type):
            raise TypeError(f"the hook must be a {self._hook_type.__name__}, not {hook!r}")
        name = hook.name if name is None else name
        if name in (self._local_hooks or ()):
            raise KeyError(f"there is already a hook named {name!r}: pass another name")
        hook.added(self)
        self._own_hooks()[name] = hook
        return self

    def delete_hook(self, name: str) -> None:
        """Remove the hook that was added under `name`."""
        if name not in (self._local_hooks or ()):
            raise KeyError(f"there is no hook named {name!r}")
        self._own_hooks().pop(name).deleted(self)


def active_hooks(owner: HookOwner) -> list[Any]:
    """List the hooks that see `owner`: those of the open `with` blocks, and then its own."""
    return [*getattr(modes, owner._hook_type._mode), *(owner._local_hooks or {}).values()]


def unshare_hooks(copy: HookOwner) -> None:
    """Give a shallow copy a table of hooks of its own."""
    if copy._local_hooks is not None:
        copy._local_hooks = dict(copy._local_hooks)


class FunctionHook(Hook):
    """Callbacks before and after each function's forward and backward.

    Inside a `with` block the hook sees every function, and after a function's `add_hook` it sees
    that one. Many built-in functions are made of several nodes, and the hook sees each node. A
    compiled step runs eagerly while a hook is active.

    >>> class Labels(FunctionHook):
    ...     def forward_preprocess(self, function, in_data):
    ...         print(function.label, in_data)
    >>> with Labels():
    ...     y = F.exp(numpy.zeros(2))
    exp (array([0., 0.]),)
    """

    name = "FunctionHook"
    _mode = "function_hooks"

    def forward_preprocess(self, function: FunctionNode, in_data: tuple[Array, ...]) -> None:
        """Called before `forward`, with the node `function` and its input arrays `in_data`."""

    def forward_postprocess(self, function: FunctionNode, in_data: tuple[Array, ...]) -> None:
        """Called after `forward`, with the arguments of `forward_preprocess`."""

    def backward_preprocess(
        self, function: FunctionNode, in_data: tuple[Array, ...], out_grad: tuple[Array, ...]
    ) -> None:
        """Called before `backward`.

        Args:
            function: The node that is being differentiated.
            in_data: The input arrays, with None for those that the node did not retain.
            out_grad: The gradient of each output as an array, or None where there is none.
        """

    def backward_postprocess(
        self, function: FunctionNode, in_data: tuple[Array, ...], out_grad: tuple[Array, ...]
    ) -> None:
        """Called after `backward`, with the arguments of `backward_preprocess`."""
