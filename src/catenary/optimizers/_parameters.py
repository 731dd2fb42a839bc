"""Which parameters a step is about."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from catenary.links._link import Link
from catenary.links._overlap import refuse_overlap
from catenary.links._parameter import Parameter

if TYPE_CHECKING:
    from catenary.optimizers._optimizer import Optimizer

#: The path and parameter of each holder of one weight.
Group = list[tuple[str, Parameter]]


def tied_groups(link: Link) -> list[Group]:
    """The paths and parameters of `link`, with those that share an array put together.

    `copy('share')` makes such parameters. Each group is one weight: a step gathers its gradient in
    the first member and updates only that.
    """
    groups: dict[int, Group] = {}
    for path, parameter in link.namedparams():
        identity = id(parameter if (array := parameter._array) is None else array)
        groups.setdefault(identity, []).append((path, parameter))
    return list(groups.values())


def is_trained(group: Group) -> bool:
    """Whether a step moves a weight. One frozen holder is enough to freeze it."""
    if len(group) == 1:
        return not group[0][1]._is_frozen
    return not any(parameter._is_frozen for _, parameter in group)


def trained_groups(link: Link) -> list[Group]:
    """The `tied_groups` that are not frozen. Raises for weights that overlap in memory."""
    groups = tied_groups(link)
    refuse_overlap([group[0] for group in groups])
    return list(filter(is_trained, groups))


def updated_parameters(
    optimizer: Optimizer, is_preferred: Callable[[str], bool] = lambda path: False
) -> list[tuple[str, Parameter]]:
    """The path and parameter of each initialised weight that is not frozen, and tied ones once.

    A tied one goes by the first of its paths that is preferred, or else by the first.
    """

    def named(group: Group) -> tuple[str, Parameter]:
        return next((path for path, _ in group if is_preferred(path)), group[0][0]), group[0][1]

    return [
        group[0] if len(group) == 1 else named(group)
        for group in tied_groups(optimizer._require_target())
        if group[0][1]._array is not None and is_trained(group)
    ]
