"""Charging the ledger for an update, and noticing a batch that the accounting cannot cover."""

from collections.abc import Callable

from catenary._src.compiler.api import Batch
from catenary._src.privacy.accounting.draws import Draws
from catenary._src.privacy.accounting.epsilon import StepKind
from catenary._src.privacy.accounting.ledger import Ledger
from catenary._src.privacy.accounting.repeats import Repeats

#: See `Processes.choose_draw`.
ChooseDraw = Callable[[dict[int, int]], tuple[int | None, int]]


class BatchHistory:
    """The batches that an optimizer has drawn and used.

    A *draw* is one numbered Poisson sample of the data set. In the methods, `known` holds the
    numbers of the draws whose memory the batch's arrays use.
    """

    def __init__(self) -> None:
        self.draws, self._repeats = Draws(), Repeats()

    def charge(
        self, ledger: Ledger, kind: StepKind, batch: Batch, known: set[int], choose: ChooseDraw
    ) -> None:
        """Charge for a step on `batch`, and for the draws that it skips."""
        draws = self.draws
        # At a rate of 1 every sample is the whole data set.
        is_repeat = kind.rate < 1 and self._repeats.is_repeat(batch.columns, known)
        number, skipped = choose({} if is_repeat else draws.candidates(batch.size, known))
        ledger.spend(kind, 1 + skipped, skipped)
        self._repeats.note(batch.columns, known)
        if is_repeat:
            fault = "an earlier update had the same batch"
        elif number is None:
            length = draws.drop_next()
            fault = "no batch was waiting" if length is None else f"the next batch had {length}"
        else:
            draws.take(number)
            fault = "batches were skipped for their lengths" if draws.are_skips_biased() else ""
        if fault:
            ledger.note_mismatch(ledger.count, f"{batch.size} examples, but {fault}")

    def discard(
        self, ledger: Ledger, kind: StepKind, batch: Batch, known: set[int], choose: ChooseDraw
    ) -> None:
        """Use `batch` up with no step, and charge only for the draws that it skips."""
        number, skipped = choose(self.draws.candidates(batch.size, known))
        if skipped:
            ledger.spend(kind, skipped, skipped)
        if number is not None:
            self.draws.take(number)
