"""Running a `PrivateOptimizer` on several ranks.

Each rank samples and clips its own examples. The clipped sums are added over the ranks, and rank 0
adds the noise and broadcasts the result. So the mechanism and the privacy ledger are the same as
for one process.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.devices import CPU, get_device_from_array
from catenary._src.compiler.api import ClippedSums
from catenary._src.distributed.communicator import Communicator
from catenary._src.distributed.datasets import Shard, may_hold_a_borrowed_example
from catenary._src.distributed.replicas import Replica
from catenary._src.distributed.sums import sum_over_ranks
from catenary._src.distributed.trainers import RankCoordinator
from catenary._src.privacy.accounting.ledger import Ledger
from catenary._src.privacy.mechanism.mechanism import NoisyRelease
from catenary._src.privacy.optimizer import PrivateOptimizer, distribute, shared_settings
from catenary._src.privacy.processes import Processes
from catenary._src.privacy.settings import is_near

_DISJOINT = (
    "Each rank needs examples, and no two the same: use scatter_dataset, with "
    "force_equal_length=False if you wrap its result in another data set."
)


def join_ranks(optimizer: PrivateOptimizer, communicator: Communicator) -> PrivateOptimizer:
    """Make `optimizer` distributed, and return it.

    The change is made in place, so that no old reference can spend the budget on a single shard.
    """
    replica = Replica(communicator._channel, optimizer, **shared_settings(optimizer))
    distribute(
        optimizer,
        _Ranks(replica),
        communicator=communicator,
        _replica=replica,
        new_coordinator=lambda: RankCoordinator(replica.channel),
    )
    return optimizer


class _Ranks(Processes):
    """The ranks of a communicator, as the processes that share a private optimizer's batches."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._channel = replica, replica.channel
        self.count, self.rank = replica.channel.size, replica.channel.rank
        self._shard_lengths = [0] * self.count

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        with self._channel.sharing_errors():
            yield
        self._replica.set_up()

    def own_examples(self, dataset: Any, dataset_size: int) -> Any:
        """Leave out a shard's borrowed example, which two ranks could sample."""
        is_shard = isinstance(dataset, Shard)
        are_suspect = self._channel.gather(
            "looking for borrowed examples",
            lambda: not is_shard and may_hold_a_borrowed_example(dataset),
        )
        if any(are_suspect):
            raise ValueError(
                f"rank {are_suspect.index(True)} has a data set as long as a shard that borrows an "
                f"example from another rank. {_DISJOINT}"
            )
        own = dataset.own if is_shard else dataset
        lengths = self._channel.gather("counting the examples", lambda: len(own))
        if not is_near(sum(lengths), dataset_size) or not all(lengths):
            raise ValueError(
                f"the ranks have {lengths} examples, but dataset_size is {dataset_size}, which "
                f"is for all of them together. {_DISJOINT}"
            )
        self._shard_lengths = lengths
        return own

    def own_rows(self, sample: Callable[[int], Array], length: int) -> Array:
        """Sample from all rows, and keep this rank's. With a seed, this matches one process."""
        lengths = self._shard_lengths
        rows = sample(sum(lengths)) - sum(lengths[: self.rank])
        return rows[(rows >= 0) & (rows < lengths[self.rank])]

    @contextlib.contextmanager
    def clipping(self) -> Iterator[None]:
        self._replica.begin_update()
        optimizer, spread = self._replica.optimizer, numpy.ptp(self._shard_lengths)
        with self._channel.sharing_errors():
            # A GPU reserves rows for an equal share of the batch, and the guarantee relies on them.
            if spread > 1 and optimizer.noise_multiplier and optimizer.target.device != CPU:
                raise ValueError(
                    "private training on GPUs needs shards of equal lengths, to within one. "
                    "Split the data set with scatter_dataset."
                )
            yield

    def add_up(self, sums: ClippedSums, update: int) -> None:
        optimizer = self._replica.optimizer
        operation = (
            f"adding up the clipped gradients of update {update}, with max_norm "
            f"{optimizer.max_norm!r} and noise_multiplier {optimizer.noise_multiplier!r}"
        )
        own = numpy.array([sums.count, sums.unclipped, sums.loss, sums.bounded_loss], float)
        totals = sum_over_ranks(self._channel, operation, [own, *sums.in_float64()])
        count, unclipped, sums.loss, sums.bounded_loss = totals[0].tolist()
        sums.count, sums.unclipped, sums.gradients = int(count), int(unclipped), totals[1:]

    def first_answer(self, answer: bool) -> bool:
        return bool(self._channel.rendezvous("starting a private update", answer)[0])

    def choose_draw(self, skips: dict[int, int]) -> tuple[int | None, int]:
        """Prefer a draw that fits on every rank; all ranks charge for the most skipped batches."""
        everyones = self._channel.gather("matching batches", lambda: skips)
        common = [number for number in everyones[0] if all(number in x for x in everyones)]
        chosen = [next(iter(common or each), None) for each in everyones]
        most = max(each.get(number, 0) for each, number in zip(everyones, chosen, strict=True))
        return chosen[self.rank], most

    def release(
        self, add_noise: Callable[[], NoisyRelease], sums: ClippedSums, ledger: Ledger
    ) -> NoisyRelease:
        """Add the noise on one rank. End all ranks' accounting if any batch missed its draw."""

        def on_host() -> NoisyRelease:
            released = add_noise()
            return released._replace(gradients=CPU.send(released.gradients))

        channel, device = self._channel, get_device_from_array(*sums.gradients)
        released = channel.broadcast("taking the noisy sums", on_host)
        if len(set(channel.rendezvous("comparing ledgers", bool(ledger.mismatch)))) > 1:
            faults = enumerate(channel.gather("sharing ledgers", lambda: ledger.mismatch))
            ledger.mismatch = next(f"on rank {rank}, {fault}" for rank, fault in faults if fault)
        return released._replace(gradients=device.send(released.gradients))

    def end_update(self) -> None:
        self._replica.end_update([*self._replica.optimizer.target.params(include_uninit=False)])
