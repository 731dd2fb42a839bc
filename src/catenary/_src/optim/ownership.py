"""Keeping a separate update rule for each optimizer, when several train the same parameter.

`Parameter.update_rule` holds the *active* rule, and `rule_owner(parameter)` identifies its
optimizer, which is the one that was set up on the parameter last. An earlier optimizer stores its
*displaced* rule, and activates that rule again for the duration of each of its updates. So a rule's
state is freed together with its optimizer, and assigning `update_rule` replaces the rule of the
optimizer that was set up last.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from catenary._src.base.provenance import picklable
from catenary._src.base.tracing_hooks import tracing
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import (
    Parameter,
    RuleOwner,
    install_rule,
    rule_owner,
    set_rule_owner,
)

if TYPE_CHECKING:
    from catenary._src.optim.rule import UpdateRule


@picklable
class OwnedRules(tracing.StateOwner):
    """Tracks the update rules of one optimizer.

    Attributes:
        owner: The `rule_owner` of each parameter on which this optimizer's rule is active.
        displaced: This optimizer's rule for each parameter on which another's is active.
        late_count: The number of parameters that have been added to the target since `setup`.
    """

    def __init__(self) -> None:
        self.owner = RuleOwner()
        self.displaced: dict[Parameter, UpdateRule] = {}
        self.late_count = 0
        _by_owner[self.owner] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _by_owner[self.owner] = self

    def install(self, parameter: Parameter, rule: UpdateRule) -> None:
        """Make `rule` the active rule of `parameter`. A frozen parameter stays frozen."""
        previous = _by_owner.get(rule_owner(parameter))
        if previous is not None and parameter.update_rule is not None:
            previous.displaced[parameter] = parameter.update_rule
        install_rule(parameter, rule, self.owner)

    def claim_copies(self, parameters: Iterable[Parameter], kind: type[UpdateRule]) -> None:
        """Adopt the rules of type `kind` that belong to no optimizer, as in a copied model."""
        for parameter in parameters:
            if type(parameter.update_rule) is kind and rule_owner(parameter) not in _by_owner:
                set_rule_owner(parameter, self.owner)

    def activate(
        self,
        parameters: Iterable[Parameter],
        create_rule: Callable[[], UpdateRule],
        undo: contextlib.ExitStack,
    ) -> None:
        """Activate this optimizer's rule on each parameter, until `undo` closes.

        A parameter that is new to the optimizer gets a new rule, unless the user has assigned one.
        """
        for parameter in parameters:
            if rule_owner(parameter) is self.owner:
                continue
            active = parameter.update_rule
            if parameter not in self.displaced:
                tracing.abandon()
                self.late_count += 1
                if rule_owner(parameter) is None and active is not None:
                    set_rule_owner(parameter, self.owner)
                else:
                    self.install(parameter, create_rule())
            elif active is not None:  # None means that the user removed the rule, to freeze it
                undo.callback(self._restore, parameter, active, rule_owner(parameter))
                parameter.update_rule = own = self.displaced[parameter]
                own.enabled = active.enabled
                set_rule_owner(parameter, self.owner)

    def _restore(self, parameter: Parameter, active: UpdateRule, owner: RuleOwner | None) -> None:
        """Undo `activate` for one parameter, keeping any changes that hooks made to the rule."""
        if (own := parameter.update_rule) is not None:
            self.displaced[parameter], active.enabled = own, own.enabled
        parameter.update_rule = active
        set_rule_owner(parameter, owner)


def rules_of(link: Link) -> list[UpdateRule]:
    """Return the active update rules of a model's parameters."""
    rules = [getattr(parameter, "update_rule", None) for parameter in link.params()]
    return [rule for rule in rules if rule is not None]


#: Parameters reach their optimizer only through this weak table, so they do not keep it alive, and
#: copying a parameter does not copy the optimizer.
_by_owner: weakref.WeakValueDictionary[RuleOwner | None, OwnedRules] = weakref.WeakValueDictionary()
