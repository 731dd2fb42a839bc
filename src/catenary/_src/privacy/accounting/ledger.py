"""The privacy ledger: batches drawn, steps charged, and the budget that limits them."""

import warnings
from typing import Any

import numpy

from catenary._src.base.dtypes import is_floating
from catenary._src.base.provenance import picklable
from catenary._src.base.user_frames import user_line
from catenary._src.io.protocol.base import AbstractSerializer, Deserializer
from catenary._src.io.protocol.transaction import on_commit
from catenary._src.privacy.accounting.epsilon import StepKind, epsilon_of


class BudgetExhausted(RuntimeError):
    """One more update would spend more than the `budget` of a `PrivateOptimizer`."""


@picklable
class Ledger:
    """The accounting record of a training run, which is safe to save and publish.

    Attributes:
        steps: The number of updates and skipped batches of each kind.
        skipped: The skipped batches among `steps`, since the ledger was created or loaded.
        drawn: The number of batches drawn.
        mismatch: A description of the first update that did not match its batch, or ''.
    """

    def __init__(self, budget: tuple[float, float] | None) -> None:
        self.budget = budget
        self.steps: dict[StepKind, int] = {}
        self.skipped: dict[StepKind, int] = {}
        self.drawn = 0
        self.mismatch = ""
        # The budget is known to cover `_credit` more steps with at least the noise of `_credited`.
        self._credit, self._credited = 0, StepKind(0.0, 0.0)
        self._stride = 1
        self._is_within_budget = False

    @property
    def count(self) -> int:
        return sum(self.steps.values())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"mismatch": self._public_mismatch()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"skipped": {}} | state)

    def _public_mismatch(self) -> str:
        """`mismatch` with the batch lengths removed, since no noise protects them."""
        update, had, _ = self.mismatch.partition(" had ")
        return f"{update} did not match its batch" if had else update

    def note_mismatch(self, update: int, had: str) -> None:
        """Record that update number `update` voids the accounting, for the reason in `had`."""
        if self.mismatch:
            return
        self.mismatch = f"update {update} had {had}"
        if self.budget is not None:  # a user with a budget may never call `epsilon`
            message = f"the budget holds only for Poisson batches, and {self.mismatch}"
            warnings.warn_explicit(message, RuntimeWarning, *user_line())

    def spend(self, kind: StepKind, count: int, skipped: int) -> None:
        """Charge for `count` steps, of which `skipped` are for batches that were skipped."""
        self.require(kind, count)
        self.skipped[kind] = self.skipped.get(kind, 0) + skipped
        self.steps[kind] = self.steps.get(kind, 0) + count
        self._is_within_budget = self._covers(kind) and self._credit >= count
        self._credit = self._credit - count if self._is_within_budget else 0

    def epsilon(self, delta: float, counts_skips: bool) -> float:
        """An upper bound on epsilon so far, capped by the budget if that covered every step."""
        free = {} if counts_skips else self.skipped
        bound = epsilon_of({k: n - free.get(k, 0) for k, n in self.steps.items()}, delta)
        if self.budget is not None and self._is_within_budget and delta >= self.budget[1]:
            return min(bound, self.budget[0])
        return bound

    def require(self, kind: StepKind, count: int) -> None:
        """Raise unless the budget covers `count` more steps."""
        if not self.affords(kind, count):
            raise BudgetExhausted(
                f"update {self.count + count} would exceed the budget, an (epsilon, delta) "
                f"of {self.budget}. Stop when `is_exhausted` is true, and skip no batch."
            )

    def affords(self, kind: StepKind, count: int) -> bool:
        """Whether the budget covers `count` more steps.

        Computing a bound takes far longer than a step, so one bound is used to approve many future
        steps at once.
        """
        if self.budget is None or (self._covers(kind) and self._credit >= count):
            return True
        self._stride *= 2
        while self._stride > 1:
            # Noise that has changed before may well fall again.
            is_steady = self.steps.keys() <= {kind}
            lower = kind if is_steady else kind._replace(noise=kind.noise * 0.97)
            if self._extend_credit(lower, count + self._stride):
                return True
            self._stride //= 2
        return self._extend_credit(kind, count)

    def _covers(self, kind: StepKind) -> bool:
        return kind.rate == self._credited.rate and kind.noise >= self._credited.noise

    def _extend_credit(self, kind: StepKind, count: int) -> bool:
        assert self.budget is not None
        epsilon, delta = self.budget
        steps = self.steps | {kind: self.steps.get(kind, 0) + count}
        if epsilon_of(steps, delta, enough=epsilon) > epsilon:
            return False
        self._credit, self._credited = count, kind
        return True

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the ledger.

        Loading never lowers a count, since restoring old weights does not undo a release.
        """
        mismatch = serializer("mismatch", self._public_mismatch())
        drawn = serializer("drawn", self.drawn)
        if not isinstance(serializer, Deserializer):
            rows = [(*kind, count) for kind, count in self.steps.items()]
            serializer("steps", numpy.array(rows, numpy.float64).reshape(-1, 3))
            return
        steps = dict(self.steps)
        for rate, noise, count in _checked_rows(serializer("steps", None)):
            steps[StepKind(rate, noise)] = max(int(count), steps.get(StepKind(rate, noise), 0))

        def take_over() -> None:
            self.steps, self.drawn, self._credit = steps, max(drawn, self.drawn), 0
            self.skipped = {}
            self.mismatch, self._is_within_budget = self.mismatch or mismatch, False

        on_commit(take_over)


def _checked_rows(table: numpy.ndarray | None) -> list[list[float]]:
    if table is None:  # the entry is missing, and the deserializer is not strict
        return []
    is_valid = table.ndim == 2 and table.shape[1] == 3 and is_floating(table.dtype)
    if is_valid and numpy.isfinite(table).all():
        rate, noise, count = table.T
        if ((rate > 0) & (rate <= 1) & (noise >= 0) & (count >= 0) & (count % 1 == 0)).all():
            return table.tolist()
    raise ValueError("the saved _privacy/steps must be rows of a rate, a noise kind and a count")
