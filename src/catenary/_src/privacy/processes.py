"""The points at which a private optimizer works with other processes that share its batches."""

import contextlib
from collections.abc import Callable
from typing import Any

from catenary._src.base.arrays import Array
from catenary._src.compiler.api import ClippedSums
from catenary._src.privacy.accounting.ledger import Ledger
from catenary._src.privacy.mechanism.mechanism import NoisyRelease
from catenary._src.privacy.settings import is_near


class Processes:
    """The hooks for a single process. `distributed` has the subclass for several ranks.

    All the processes call each method at the same point, so a subclass may communicate in it.
    """

    count, rank = 1, 0

    def setting_up(self) -> contextlib.AbstractContextManager[None]:
        """The context in which the wrapped optimizer is given a model."""
        return contextlib.nullcontext()

    def own_examples(self, dataset: Any, dataset_size: int) -> Any:
        """The examples that this process samples from. Raise if they do not fit `dataset_size`."""
        if not is_near(len(dataset), dataset_size):
            sizes = f"{len(dataset)} examples, but dataset_size is {dataset_size}"
            raise ValueError(f"the data set has {sizes}, which may be off by a tenth at most")
        return dataset

    def own_rows(self, sample: Callable[[int], Array], length: int) -> Array:
        """The next batch's rows among this process's `length`. `sample(n)` draws rows below `n`."""
        return sample(length)

    def clipping(self) -> contextlib.AbstractContextManager[None]:
        """The context in which this process clips its own examples."""
        return contextlib.nullcontext()

    def add_up(self, sums: ClippedSums, update: int) -> None:
        """Turn this process's sums into those of the whole batch. `update` counts from 1."""

    def first_answer(self, answer: bool) -> bool:
        """The answer of the first process, which all of them then follow."""
        return answer

    def choose_draw(self, skips: dict[int, int]) -> tuple[int | None, int]:
        """Choose the draw that an update uses, and the number of skipped draws to charge for.

        `skips` maps each draw that fits the batch, the likeliest first, to how many it skips.
        """
        return next(iter(skips.items()), (None, 0))

    def release(
        self, add_noise: Callable[[], NoisyRelease], sums: ClippedSums, ledger: Ledger
    ) -> NoisyRelease:
        """Call `add_noise` in one process, and return its result in all."""
        return add_noise()

    def end_update(self) -> None:
        """Finish an update, whether or not it took a step."""
