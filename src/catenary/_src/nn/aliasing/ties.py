"""Grouping the parameters that hold the very same array, and so are one weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

from catenary._src.autograd.internals import raw_array
from catenary._src.nn.parameter import Parameter

if TYPE_CHECKING:
    from catenary._src.nn.link import Link

#: The paths and parameters that share one array.
TiedGroup = list[tuple[str, Parameter]]


def tied_groups(link: Link) -> list[TiedGroup]:
    """Group the paths and parameters of `link` by the array that they hold.

    `Link.copy('share')` creates parameters that share an array. Each group is one weight: an update
    sums the group's gradients into the first member, and updates only that member.
    """
    groups: dict[int, TiedGroup] = {}
    for path, parameter in link.namedparams():
        identity = id(parameter if (array := raw_array(parameter)) is None else array)
        groups.setdefault(identity, []).append((path, parameter))
    return list(groups.values())
