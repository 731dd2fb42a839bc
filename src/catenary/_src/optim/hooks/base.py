"""The base class of the hooks that treat each parameter by itself."""

from catenary._src.base.tracing_hooks.tracing import StateOwner


class PerParameterHook(StateOwner):
    """A hook that is called as `hook(rule, param)` before each parameter's update."""

    timing = "pre"
    call_for_each_param = True
    _dynamic_scalars = True
