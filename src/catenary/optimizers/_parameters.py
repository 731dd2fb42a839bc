"""Which parameters a step is about."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from catenary.links._link import Link
from catenary.links._parameter import Parameter

if TYPE_CHECKING:
    from catenary.optimizers._optimizer import Optimizer


def tied_groups(link: Link) -> list[list[tuple[str, Parameter]]]:
    """The paths and parameters of `link`, with those that share an array put together.

    `copy('share')` makes such parameters. Each group is one weight: a step gathers its gradient in
    the first member and updates only that. A frozen member has no part in this.
    """
    groups: dict[tuple[int, bool], list[tuple[str, Parameter]]] = {}
    for path, parameter in link.namedparams():
        identity = id(parameter if (array := parameter.array) is None else array)
        groups.setdefault((identity, is_trained(parameter)), []).append((path, parameter))
    return list(groups.values())


def is_trained(parameter: Parameter) -> bool:
    """Whether a step applies an update rule to `parameter`."""
    return (rule := parameter.update_rule) is not None and bool(rule.enabled)


def updated_parameters(
    optimizer: Optimizer, is_preferred: Callable[[str], bool] = lambda path: False
) -> list[tuple[str, Parameter]]:
    """The path and parameter of each initialised weight, frozen ones too, and tied ones once.

    A tied one goes by the first of its paths that is preferred, or else by the first.
    """

    def named(group: list[tuple[str, Parameter]]) -> tuple[str, Parameter]:
        return next((path for path, _ in group if is_preferred(path)), group[0][0]), group[0][1]

    return [
        group[0] if len(group) == 1 else named(group)
        for group in tied_groups(optimizer._require_target())
        if group[0][1].array is not None
    ]
