"""The former names of two modes, until their last users read `modes`."""

from typing import Any

from catenary._src.base.modes import modes


class _Aliases:
    scope = property(lambda _: modes.vmap_scope, lambda _, x: setattr(modes, "vmap_scope", x))
    is_alone = property(lambda _: modes.is_single_example)


thread: Any = _Aliases()
