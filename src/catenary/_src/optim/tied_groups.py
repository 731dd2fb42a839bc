"""Selecting the parameters that an update changes: tied ones once, and frozen ones not at all."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from catenary._src.autograd.internals import raw_array
from catenary._src.nn.aliasing.overlap import refuse_overlap
from catenary._src.nn.aliasing.ties import TiedGroup, tied_groups
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter, is_frozen

if TYPE_CHECKING:
    from catenary._src.optim.optimizer import Optimizer


def is_trained(group: TiedGroup) -> bool:
    """Whether a group is updated. One frozen member freezes the whole group."""
    if len(group) == 1:
        return not is_frozen(group[0][1])
    return not any(is_frozen(parameter) for _, parameter in group)


def trained_groups(link: Link) -> list[TiedGroup]:
    """Return the `tied_groups` that are not frozen. Raise if weights overlap in memory."""
    groups = tied_groups(link)
    refuse_overlap([group[0] for group in groups])
    return list(filter(is_trained, groups))


def updated_parameters(
    optimizer: Optimizer, is_preferred: Callable[[str], bool] = lambda path: False
) -> list[tuple[str, Parameter]]:
    """Return the path and parameter of each initialised weight that is not frozen.

    A tied weight appears once, under its first path that satisfies `is_preferred`, or else under
    its first path.
    """

    def named(group: TiedGroup) -> tuple[str, Parameter]:
        return next((path for path, _ in group if is_preferred(path)), group[0][0]), group[0][1]

    return [
        group[0] if len(group) == 1 else named(group)
        for group in tied_groups(optimizer._require_target())
        if raw_array(group[0][1]) is not None and is_trained(group)
    ]
