"""Running a `PrivateOptimizer` on several ranks.

Each rank samples and clips its own examples. The clipped sums are added over the ranks, and rank 0
adds the noise and broadcasts the result. So the mechanism and the privacy ledger are the same as
for one process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.devices import CPU, get_device_from_array
from catenary._src.data.convert import concat_examples
from catenary._src.distributed.communicator import Communicator
from catenary._src.distributed.datasets import Shard, may_hold_a_borrowed_example
from catenary._src.distributed.replicas import Replica
from catenary._src.distributed.sums import sum_over_ranks
from catenary._src.distributed.trainers import RankCoordinator
from catenary._src.nn.link import Link
from catenary._src.privacy.accounting.draws import Draws
from catenary._src.privacy.mechanism.mechanism import Mechanism, Released
from catenary._src.privacy.mechanism.randomness import Source, Use
from catenary._src.privacy.mechanism.sums import Sums
from catenary._src.privacy.optimizer import PrivateOptimizer
from catenary._src.privacy.sampling import PoissonIterator
from catenary._src.privacy.settings import is_near

_DISJOINT = (
    "Each rank needs examples, and no two the same: use scatter_dataset, with "
    "force_equal_length=False if you wrap its result in another data set."
)


def join_ranks(optimizer: PrivateOptimizer, communicator: Communicator) -> PrivateOptimizer:
    """Make `optimizer` distributed, and return it.

    The change is made in place, so that no old reference can spend the budget on a single shard.
    """
    settings = {
        "the wrapped optimizer": f"a {type(optimizer._optimizer).__name__}",
        "clipping": repr(optimizer._style),
        "reports": repr(optimizer._reports),
        "budget": repr(optimizer._ledger.budget),
        "batch_size": str(optimizer.batch_size),
        "dataset_size": str(optimizer.dataset_size),
    }
    replica = Replica(communicator._channel, optimizer, **settings)
    vars(optimizer).update(
        communicator=communicator, _replica=replica, _own_rows=range(0), _all_rows=0
    )
    kind = type(optimizer)
    on_ranks = type(kind.__name__, (_OnRanks, kind), {"__module__": __name__})
    object.__setattr__(optimizer, "__class__", on_ranks)
    return optimizer


class _OnRanks(PrivateOptimizer):
    """The mixin that `join_ranks` adds to the class of a `PrivateOptimizer`.

    Attributes:
        _own_rows: The indexes of this rank's examples in the concatenation of all shards.
        _all_rows: The length of that concatenation.
        _has_equal_shards: Whether the lengths of the shards agree to within one.
    """

    _replica: Replica
    _own_rows: range
    _all_rows: int
    _has_equal_shards = True

    def setup(self, link: Link) -> Self:
        with self._replica.channel.sharing_errors():
            super().setup(link)
        self._replica.set_up()
        return self

    def new_coordinator(self) -> RankCoordinator:
        return RankCoordinator(self._replica.channel)

    # Sampling

    def batches(
        self,
        dataset: Any,
        steps: int | None = None,
        converter: Callable[..., Any] = concat_examples,
    ) -> Iterator[Any]:
        return super().batches(self._unpadded(dataset), steps, converter)

    def iterator(self, dataset: Any) -> PoissonIterator:
        return super().iterator(self._unpadded(dataset))

    def _unpadded(self, dataset: Any) -> Any:
        """Return a shard without its borrowed example; raise if another data set may hold one.

        An example that two ranks could sample would have twice the influence.
        """
        is_shard = isinstance(dataset, Shard)
        are_suspect = self._replica.channel.gather(
            "looking for borrowed examples",
            lambda: not is_shard and may_hold_a_borrowed_example(dataset),
        )
        if any(are_suspect):
            raise ValueError(
                f"rank {are_suspect.index(True)} has a data set as long as a shard that borrows an "
                f"example from another rank. {_DISJOINT}"
            )
        return dataset.own if is_shard else dataset

    def _check_size(self, dataset: Any) -> None:
        channel = self._replica.channel
        sizes = channel.gather("counting the examples", lambda: len(dataset))
        if not is_near(sum(sizes), self.dataset_size) or not all(sizes):
            raise ValueError(
                f"the ranks have {sizes} examples, but dataset_size is {self.dataset_size}, which "
                f"is for all of them together. {_DISJOINT}"
            )
        start = sum(sizes[: channel.rank])
        self._own_rows, self._all_rows = range(start, start + sizes[channel.rank]), sum(sizes)
        self._has_equal_shards = max(sizes) - min(sizes) <= 1

    def _sample(self, size: int) -> Array:
        """Sample from all rows, and keep this rank's. With a seed, this matches one process."""
        rows, own = super()._sample(self._all_rows), self._own_rows
        return rows[(own.start <= rows) & (rows < own.stop)] - own.start

    # The step

    def _clipped_sums(self, *args: Any) -> Any:
        self._replica.begin_update()
        with self._replica.channel.sharing_errors():
            # A GPU reserves rows for an equal share of the batch, and the guarantee relies on them.
            if not self._has_equal_shards and self.noise_multiplier and self.target.device != CPU:
                raise ValueError(
                    "private training on GPUs needs shards of equal lengths, to within one. "
                    "Split the data set with scatter_dataset."
                )
            return super()._clipped_sums(*args)

    def _own_batch_size(self) -> int:
        return -(-self.batch_size // self._replica.channel.size)

    def _combined(self, sums: Sums) -> Sums:
        sums.widen()
        operation = (
            f"adding up the clipped gradients of update {self._ledger.count + 1}, with max_norm "
            f"{self.max_norm!r} and noise_multiplier {self.noise_multiplier!r}"
        )
        own = numpy.array([sums.count, sums.unclipped, sums.loss, sums.bounded_loss], float)
        scalars, *sums.gradients = sum_over_ranks(
            self._replica.channel, operation, [own, *sums.gradients]
        )
        count, unclipped, sums.loss, sums.bounded_loss = scalars.tolist()
        sums.count, sums.unclipped = int(count), int(unclipped)
        return sums

    def _source(self, use: Use, number: int) -> Source:
        source = super()._source(use, number)
        # Skip ahead, since with a shared seed all ranks would draw the same bits.
        if rank := self._replica.channel.rank:
            source(64 * rank)
        return source

    def _matched(self, draws: Draws, candidates: list[int]) -> tuple[int | None, int]:
        """Prefer a draw that fits on every rank; all ranks charge for the most skipped batches."""
        channel = self._replica.channel
        skips = {number: draws.skipped_by(number) for number in candidates}
        everyones = channel.gather("matching batches", lambda: skips)
        common = [number for number in everyones[0] if all(number in x for x in everyones)]
        chosen = [next(iter(common or each), None) for each in everyones]
        most = max(each.get(number, 0) for each, number in zip(everyones, chosen, strict=True))
        return chosen[channel.rank], most

    def _released(self, mechanism: Mechanism, sums: Sums) -> Released:
        release, device = super()._released, get_device_from_array(*sums.gradients)

        def on_host() -> Released:
            released = release(mechanism, sums)
            return released._replace(gradients=CPU.send(released.gradients))

        released = self._replica.channel.broadcast("taking the noisy sums", on_host)
        return released._replace(gradients=device.send(released.gradients))

    def _take_step(self, *args: Any) -> None:
        channel, ledger = self._replica.channel, self._ledger
        if len(set(channel.rendezvous("comparing ledgers", bool(ledger.mismatch)))) > 1:
            faults = enumerate(channel.gather("sharing ledgers", lambda: ledger.mismatch))
            ledger.mismatch = next(f"on rank {rank}, {fault}" for rank, fault in faults if fault)
        super()._take_step(*args)

    def _is_passed_over(self) -> bool:
        """Return rank 0's answer, since all ranks take rank 0's weights.

        The ranks' own answers may differ if an error stopped some of them before a step.
        """
        is_passed_over = super()._is_passed_over()
        return bool(
            self._replica.channel.rendezvous("starting a private update", is_passed_over)[0]
        )

    def _end_update(self) -> None:
        super()._end_update()
        self._replica.end_update(list(self.target.params(include_uninit=False)))
