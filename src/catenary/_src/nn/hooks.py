"""`LinkHook`, the base class of callbacks that run before and after a link's `forward`."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from catenary._src.autograd.hooks import Hook, active_hooks
from catenary._src.base.tracing_hooks import tracing

if TYPE_CHECKING:
    from catenary._src.nn.link import Link


@dataclass
class LinkCall:
    """One call of a link, as passed to a `LinkHook`. `out` is None until `forward` returns."""

    link: Link
    forward_name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any = None
    #: Callbacks that run when the call ends, even if it raises.
    _cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack, repr=False)


class LinkHook(Hook):
    """The base class of callbacks that run before and after a link's `forward`.

    Use a hook as a context manager to apply it to every link called in the block, or pass it to
    `Link.add_hook` to apply it to one link. Hooks do not run for a link that overrides `__call__`.
    A compiled step runs eagerly while a user-defined hook or a timer applies to any link that it
    calls.

    Example:
        >>> class Shapes(LinkHook):
        ...     def forward_postprocess(self, args):
        ...         print(args.args[0].shape, args.out.shape)
        >>> y = L.Linear(3, 2).add_hook(Shapes())(numpy.ones((5, 3), "f"))
        (5, 3) (5, 2)
    """

    name = "LinkHook"
    _mode = "link_hooks"
    #: Whether the hook only computes on arrays, so that a compiled step can include it.
    _compiles = False

    def forward_preprocess(self, args: LinkCall) -> None:
        """Run before the link's `forward`. Override this in a subclass.

        Args:
            args: The call, with the attributes `link`, `forward_name` (always "forward"), `args`
                and `kwargs`.
        """

    def forward_postprocess(self, args: LinkCall) -> None:
        """Run after the link's `forward` has returned. Override this in a subclass.

        Args:
            args: The call, as in `forward_preprocess`, with the result in `args.out`.
        """


def call_with_hooks(link: Link, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `link.forward(*args, **kwargs)` between the callbacks of the link's active hooks."""
    hooks, call = active_hooks(link), LinkCall(link, "forward", args, kwargs)
    for hook in hooks:
        if not hook._compiles:
            tracing.abandon_for(hook)
    with call._cleanup:
        for hook in hooks:
            hook.forward_preprocess(call)
        call.out = out = link.forward(*args, **kwargs)
        for hook in hooks:
            hook.forward_postprocess(call)
    return out
