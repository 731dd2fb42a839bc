"""Which update rule each optimizer applies to a parameter that several of them train.

`Parameter.update_rule` shows one rule, and `Parameter._rule_owner` says whose it is: that of the
optimizer that took the parameter on last. The rule that it displaced goes back to its own
optimizer, which shows it again during its steps. So a rule's state is freed with its optimizer,
and a rule that the user assigns replaces that of the optimizer that was set up last.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from catenary._backend import tracing
from catenary.links._parameter import Parameter, RuleOwner

if TYPE_CHECKING:
    from catenary.optimizers._rule import UpdateRule


class OwnedRules(tracing.StateOwner):
    """One optimizer's rules: those that show on its parameters, and those that were displaced.

    Attributes:
        late_count: The number of parameters that have joined since `setup`.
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
        """Give `parameter` a new rule. If it was frozen, it stays so."""
        previous = _by_owner.get(parameter._rule_owner)
        if previous is not None and parameter.update_rule is not None:
            previous.displaced[parameter] = parameter.update_rule
        if parameter._is_disabled:
            rule.enabled = False
            vars(parameter).pop("_starts_disabled", None)
        parameter.update_rule, parameter._rule_owner = rule, self.owner

    def claim_copies(self, parameters: Iterable[Parameter], kind: type[UpdateRule]) -> None:
        """Take over the rules of this kind that belong to no optimizer, as in a copied model."""
        for parameter in parameters:
            if type(parameter.update_rule) is kind and parameter._rule_owner not in _by_owner:
                parameter._rule_owner = self.owner

    def show(
        self,
        parameters: Iterable[Parameter],
        create_rule: Callable[[], UpdateRule],
        undo: contextlib.ExitStack,
    ) -> None:
        """Make each `update_rule` this optimizer's, until `undo` closes.

        A parameter that is new to the optimizer gets a rule, unless the user has given it one.
        """
        for parameter in parameters:
            if parameter._rule_owner is self.owner:
                continue
            shown = parameter.update_rule
            if parameter not in self.displaced:
                tracing.abandon()
                self.late_count += 1
                if parameter._rule_owner is None and shown is not None:
                    parameter._rule_owner = self.owner
                else:
                    self.install(parameter, create_rule())
            elif shown is not None:  # the user may have taken it away, which freezes the parameter
                undo.callback(self._put_back, parameter, shown, parameter._rule_owner)
                parameter.update_rule = own = self.displaced[parameter]
                parameter._rule_owner, own.enabled = self.owner, shown.enabled

    def _put_back(self, parameter: Parameter, shown: UpdateRule, owner: RuleOwner | None) -> None:
        """Undo `show`, keeping what a hook did to the rule meanwhile."""
        if (own := parameter.update_rule) is not None:
            self.displaced[parameter], shown.enabled = own, own.enabled
        parameter.update_rule, parameter._rule_owner = shown, owner


#: A parameter refers to its optimizer only through this, so it neither keeps nor copies it.
_by_owner: weakref.WeakValueDictionary[RuleOwner | None, OwnedRules] = weakref.WeakValueDictionary()
