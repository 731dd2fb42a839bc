"""`PrivateOptimizer`, which coordinates sampling, clipping, noise and accounting for DP-SGD."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, force_array
from catenary._src.base.checks import checked_count
from catenary._src.base.provenance import Role
from catenary._src.compiler.api import (
    Batch,
    ClippedSums,
    IsolationPolicy,
    Job,
    PerExample,
    PrivateDataRead,
    Untracked,
    compiling_separately,
)
from catenary._src.data.convert import concat_examples
from catenary._src.io.protocol.base import AbstractSerializer
from catenary._src.nn.link import Link
from catenary._src.optim import control
from catenary._src.optim.optimizer import Optimizer
from catenary._src.optim.tied_groups import updated_parameters
from catenary._src.privacy import sampling
from catenary._src.privacy.accounting.charging import BatchHistory
from catenary._src.privacy.accounting.draws import Draw
from catenary._src.privacy.accounting.epsilon import StepKind
from catenary._src.privacy.accounting.ledger import Ledger
from catenary._src.privacy.example import (
    ExampleLoss,
    Weight,
    arrays_of,
    weights_for,
)
from catenary._src.privacy.leaks.private_data import PrivateData
from catenary._src.privacy.mechanism import randomness, styles
from catenary._src.privacy.mechanism.mechanism import Mechanism
from catenary._src.privacy.mechanism.randomness import Purpose
from catenary._src.privacy.mechanism.styles import QuantileClipping
from catenary._src.privacy.processes import Processes
from catenary._src.privacy.reports import NoisyLoss, Reports, checked_reports, report_loss
from catenary._src.privacy.settings import checked_budget, real, refuse_misspelling, sample_rate
from catenary._src.privacy.wrapped_step import WrappedStep


@dataclass
class _Unsaved:
    """Optimizer state that depends on the data, and so is left out of checkpoints and copies."""

    history: BatchHistory = field(default_factory=BatchHistory)
    data: PrivateData = field(default_factory=PrivateData)
    noisy_loss: float | None = None


class PrivateOptimizer:
    """DP-SGD (Abadi et al. 2016) around any optimizer. It owns sampling, noise and accounting.

    Other attributes, such as `lr`, `target` and `add_hook`, are those of the wrapped optimizer.
    docs/privacy.md states the guarantee and what it leaves uncovered.

    Args:
        optimizer: The optimizer that applies the noisy gradient.
        max_norm: The L2 norm to which each example's gradient is clipped. It may be changed later.
        noise_multiplier: The standard deviation of the noise, in units of `max_norm`. It may be
            changed later. With 0 this is plain per-example clipping, and epsilon is infinite.
        batch_size: The expected number of examples in a batch. The noisy sum is divided by it.
        dataset_size: The length of the data set, as a public number: checkpoints hold it. If the
            exact length is private, round it. It may be off by a tenth.
        clipping: 'flat' (the default) clips each example's whole gradient. 'per_layer' clips each
            of `k` links to `max_norm / sqrt(k)`. 'automatic' scales each example's gradient by
            `max_norm / (norm + 0.01)`. 'quantile' or a `QuantileClipping` adapts `max_norm`.
        budget: An `(epsilon, delta)` that training must stay within. By default there is no limit.
        reports: What is sent to the reporter, and so to logs. None (the default) sends nothing. A
            `NoisyLoss` sends a loss that epsilon covers. 'exact' sends the mean of each scalar that
            the loss reports, and lets a `Trainer` write its running time and random state, none of
            which epsilon covers.
        seed: Makes noise and batches repeatable, for tests. Anyone who knows the seed can remove
            the noise. By default they come from a secure generator.

    >>> model = L.Linear(3, 2)
    >>> data = ct.datasets.TupleDataset(numpy.ones((100, 3), "f"), numpy.zeros(100, "i"))
    >>> optimizer = PrivateOptimizer(
    ...     ct.optimizers.SGD(0.5).setup(model),
    ...     max_norm=1.0, noise_multiplier=2.0, batch_size=10, dataset_size=100,
    ... )
    >>> for x, t in optimizer.batches(data, steps=20):
    ...     loss = optimizer.update(lambda x, t: F.softmax_cross_entropy(model(x), t), x, t)
    >>> round(optimizer.epsilon(delta=1e-5), 1)
    1.1
    """

    _reports: Reports = None
    _processes = Processes()

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        max_norm: float,
        noise_multiplier: float,
        batch_size: int,
        dataset_size: int,
        clipping: str | QuantileClipping = "flat",
        budget: tuple[float, float] | None = None,
        reports: NoisyLoss | str | None = None,
        seed: int | None = None,
    ) -> None:
        hand_over = getattr(optimizer, "_hand_over", None)  # set by the wrapper of `distributed`
        optimizer = optimizer if hand_over is None else vars(optimizer)["actual_optimizer"]
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an Optimizer, not {type(optimizer).__name__}")
        self._rate = sample_rate(batch_size, dataset_size)
        self._batch_size, self._dataset_size = int(batch_size), int(dataset_size)
        self._style = styles.checked_style(clipping)
        self._reports = checked_reports(reports)
        self.max_norm, self.noise_multiplier = max_norm, noise_multiplier
        self._seed = None if seed is None else checked_count("seed", seed, least=0)
        self._books = Untracked(Ledger(checked_budget(budget, self._noise_multiplier)))
        self._unsaved = Untracked(_Unsaved())
        self._each_example, self._release = PerExample(), WrappedStep(optimizer)
        self._optimizer = optimizer  # set last: from here on, new attributes are forwarded
        if hand_over is not None:
            hand_over(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_unsaved"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _unsaved=Untracked(_Unsaved()))

    # Settings

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("budget", "clipping", "reports", "seed"):
            raise AttributeError(f"{name} cannot be changed: give it to the constructor")
        is_own = "_optimizer" not in vars(self) or name in vars(self) or hasattr(type(self), name)
        if is_own:
            object.__setattr__(self, name, value)
            return
        if not hasattr(self._optimizer, name):
            refuse_misspelling(name)
        setattr(self._optimizer, name, value)

    @property
    def max_norm(self) -> float:
        """The L2 norm to which each example's gradient is clipped."""
        return self._max_norm

    @max_norm.setter
    def max_norm(self, value: float) -> None:
        self._max_norm = real(value, "max_norm")

    @property
    def noise_multiplier(self) -> float:
        """The standard deviation of the noise, in units of `max_norm`."""
        return self._noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        value = real(value, "noise_multiplier", may_be_zero=True)
        self._mechanism(value).deviations()
        self._noise_multiplier = value

    def _mechanism(self, multiplier: float) -> Mechanism:
        loss = self._reports if isinstance(self._reports, NoisyLoss) else None
        return Mechanism(multiplier, self._max_norm, self._batch_size, self._style, loss)

    @property
    def batch_size(self) -> int:
        """The expected length of a batch."""
        return self._batch_size

    @property
    def dataset_size(self) -> int:
        """The public length of the data set."""
        return self._dataset_size

    @property
    def noisy_loss(self) -> float | None:
        """The last update's mean loss with noise, if `reports` is a `NoisyLoss`."""
        return self._unsaved.get().noisy_loss

    @property
    def _is_confidential(self) -> bool:
        """Whether reports and files may depend on the data only through noisy releases."""
        return self._noise_multiplier > 0 and self._reports != "exact"

    @property
    def compilations(self) -> int:
        """The number of programs compiled so far: for up to two chunk lengths, and the step."""
        return self._each_example.compilations + self._release.compilations

    def setup(self, link: Link) -> Self:
        """Set up the wrapped optimizer. The privacy already spent is not reset.

        Args:
            link: The model to train.

        Returns:
            This optimizer.
        """
        with self._processes.setting_up():
            self._optimizer.setup(link)
        return self

    # Sampling

    def batches(
        self,
        dataset: Any,
        steps: int | None = None,
        converter: Callable[..., Any] = concat_examples,
    ) -> Iterator[Any]:
        """Draw Poisson batches from a data set.

        Pass every batch to `update`, in order, including the empty ones. You may stop at any time,
        but a batch that you skip is charged as a step.

        Args:
            dataset: Anything with a length and indexing. Its length must be within a tenth of
                `dataset_size`.
            steps: The most batches to draw. By default only the budget limits them.
            converter: Makes a batch from a list of examples. Defaults to `concat_examples`.

        Returns:
            An iterator of batches, which ends after `steps` or when the budget is exhausted.
        """
        dataset = self._processes.own_examples(dataset, self._dataset_size)
        numbers = (
            itertools.count() if steps is None else range(checked_count("steps", steps, least=0))
        )
        stream, draws = object(), self._unsaved.get().history.draws
        affordable = itertools.takewhile(
            lambda _: self._affords(draws.waiting_in(stream) + 1), numbers
        )
        return (self._draw(stream, dataset, converter) for _ in affordable)

    def iterator(self, dataset: Any) -> sampling.PoissonIterator:
        """Make an endless iterator of Poisson batches, for a `StandardUpdater`.

        Args:
            dataset: Anything with a length and indexing. Its length must be within a tenth of
                `dataset_size`.

        Returns:
            A data set iterator whose batches are lists of examples, and may be empty.
        """
        dataset = self._processes.own_examples(dataset, self._dataset_size)
        sizes = self._batch_size, self._dataset_size
        return sampling.PoissonIterator(dataset, *sizes, self._draw, self._converting)

    def _converting(self) -> IsolationPolicy:
        return self._policy(Purpose.CONVERSION, self._ledger.drawn)

    def _draw(
        self,
        stream: Hashable,
        dataset: Any,
        converter: sampling.Converter | None = None,
        again: bool = False,
    ) -> Any:
        """Draw and record the next batch of `stream`: a call of `batches`, or an iterator."""
        number, unsaved = self._ledger.drawn, self._unsaved.get()
        if again and unsaved.history.draws.is_waiting(number - 1, stream):
            return unsaved.data.last_drawn
        unsaved.data.note_dataset(dataset)
        rows = self._processes.own_rows(self._sample, len(dataset))
        self._ledger.drawn += 1
        policy = self._policy(Purpose.AUGMENTATION, number)
        batch = sampling.read_batch(dataset, rows, converter, policy)
        unsaved.history.draws.add(Draw(number, stream, len(rows), self._rate * len(dataset)))
        unsaved.data.note_draw(batch, number)
        return batch

    def _sample(self, size: int) -> Array:
        """The next batch's rows, from the same bits in all processes if there is a seed."""
        source = randomness.source_for(self._seed, Purpose.SAMPLE, self._ledger.drawn)
        rows = randomness.poisson_sample(source, size, self._rate)
        return rows[randomness.permutation(source, len(rows))]

    def _source(self, use: Purpose, number: int) -> randomness.Source:
        """A source of random bits that differs for each `use`, `number` and process."""
        source = randomness.source_for(self._seed, use, number)
        if rank := self._processes.rank:
            source(64 * rank)  # with a seed, all processes would draw the same bits
        return source

    def _policy(self, use: Purpose, number: int) -> IsolationPolicy:
        is_private = self._unsaved.get().data.is_private
        if not self._noise_multiplier:
            return IsolationPolicy(is_private)
        return IsolationPolicy(
            is_private,
            lambda: randomness.words(self._source(use, number), 8, 4),
            lambda count: randomness.permutation(self._source(Purpose.PLACES, number), count),
        )

    # The step

    def update(
        self, lossfun: Callable[..., Variable] | None = None, /, *batch: Any, **named: Any
    ) -> Variable:
        """Clip each example's gradient, sum, add noise, divide by `batch_size`, and take a step.

        Args:
            lossfun: Returns the loss, a Variable of size 1, for a batch of one example.
            *batch: The arguments of `lossfun`. Arrays have shape `(n, ...)`, with one row per
                example. Numbers and strings are shared by all examples.
            **named: The keyword arguments of `lossfun`, split in the same way.

        Returns:
            The mean loss as a scalar Variable, or 0 for an empty batch. It has no noise, so it is
            not private.

        Raises:
            BudgetExhausted: If the update would exceed the budget.
        """
        if not callable(lossfun):
            raise TypeError(
                f"lossfun must be a function, not {type(lossfun).__name__}: a private update takes "
                "each example's gradient itself, as in update(lossfun, x, t)"
            )
        with compiling_separately(), gpu.MemoryErrors():
            return self._update(lossfun, Batch(batch, named))

    def _update(self, lossfun: Callable[..., Variable], batch: Batch) -> Variable:
        wrapped, processes, ledger = self._optimizer, self._processes, self._ledger
        unsaved, kind = self._unsaved.get(), StepKind(self._rate, self._noise_multiplier)
        # A trainer that retries a failed update skips the steps that it had taken.
        is_skipped = processes.first_answer(control.steps_to_skip(wrapped) > 0)
        if not is_skipped:
            ledger.require(kind, 1)
        mechanism = self._mechanism(self._noise_multiplier)
        mechanism.deviations()  # validate the settings before anything is spent
        if control.has_dynamic_loss_scale(wrapped):
            raise ValueError(
                "a moving loss scale follows overflows, which tell about the data. "
                "Use a fixed one: set_loss_scale(scale)."
            )
        with processes.clipping():
            weights, sums = self._clipped_sums(lossfun, batch, mechanism.loss_bounds)
        processes.add_up(sums, ledger.count + 1)
        sums.round(self._batch_size)
        known = unsaved.data.draws_of(batch.columns)
        if is_skipped:
            unsaved.history.discard(ledger, kind, batch, known, processes.choose_draw)
            control.skip_steps(wrapped, max(control.steps_to_skip(wrapped) - 1, 0))
        else:
            unsaved.history.charge(ledger, kind, batch, known, processes.choose_draw)
            source = self._source(Purpose.NOISE, ledger.count)
            released = processes.release(lambda: mechanism.release(sums, source), sums, ledger)
            self._max_norm, unsaved.noisy_loss = released.max_norm, released.loss
            self._release(weights, released.gradients, float(self._batch_size))
        if unsaved.noisy_loss is not None:
            report_loss(unsaved.noisy_loss, wrapped.target)
        processes.end_update()
        if not self._is_confidential:
            sums.report_means()
        dtype = numpy.result_type(numpy.float32, *{first.dtype for first, *_ in weights})
        with numpy.errstate(over="ignore"):
            return Variable(force_array(sums.loss / max(sums.count, 1), dtype, *sums.gradients[:1]))

    def _clipped_sums(
        self, lossfun: Callable[..., Variable], batch: Batch, bounds: tuple[float, float] | None
    ) -> tuple[tuple[Weight, ...], ClippedSums]:
        """The weights, and the sums over the examples that this process has."""
        target, ledger = control.require_target(self._optimizer), self._ledger
        data, policy = self._unsaved.get().data, self._policy(Purpose.DROPOUT, ledger.count)
        data.begin_update(batch.columns, batch.size, target)
        try:
            for name, value in batch.shared():
                if data.is_private(name, value):
                    batch.refuse_outputs_of([[p] for _, p in updated_parameters(self._optimizer)])
                    raise PrivateDataRead(name, {name})
            by_path = weights_for(target, lossfun, batch, policy)
            data.note_weights(weights := tuple(by_path.values()))
            settings = styles.groups_and_stability(self._style, tuple(by_path))
            sums = ClippedSums(arrays_of(weights), self._max_norm, *settings)
            scale = control.current_loss_scale(self._optimizer)
            loss = ExampleLoss(lossfun, weights, scale, bounds)
            usual_size = -(-self._batch_size // self._processes.count)
            varies = ledger.drawn > 0  # only Poisson batches vary much in length
            self._each_example.run(Job(loss, batch, sums, usual_size, varies, policy))
        except PrivateDataRead as error:
            if data.was_let_through(error.places):
                had = f"a loss that read {error.name}, which was made from the whole batch"
                ledger.note_mismatch(ledger.count, had)
            raise
        data.end_update()
        return weights, sums

    # Accounting

    @property
    @Role.IMPURE.mark
    def _ledger(self) -> Ledger:
        return self._books.get()

    def epsilon(self, delta: float, *, assume_poisson: bool = False) -> float:
        """An upper bound on the epsilon of all the updates so far.

        Args:
            delta: The delta of the guarantee, usually well below `1 / dataset_size`.
            assume_poisson: Answer even if some update did not match a batch that this optimizer
                drew, and do not charge for skipped batches. The bound then holds only if the
                batches that you used were Poisson samples. Defaults to False.

        Returns:
            The bound, which is 0 before any update and infinite after one without noise.

        Raises:
            RuntimeError: If an update did not match its batch and `assume_poisson` is false.
        """
        delta = real(delta, "delta", below=1)
        if self._ledger.mismatch and not assume_poisson:
            raise RuntimeError(
                f"epsilon holds only for Poisson batches, and {self._ledger.mismatch}. Give each "
                "batch from `batches` or `iterator` to one update, in order, or pass "
                "assume_poisson=True to take that on trust."
            )
        return self._ledger.epsilon(delta, counts_skips=not assume_poisson)

    @property
    def is_exhausted(self) -> bool:
        """Whether one more update would exceed the budget."""
        return not self._affords(1)

    def _affords(self, count: int) -> bool:
        return self._ledger.affords(StepKind(self._rate, self._noise_multiplier), count)

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the wrapped optimizer, the privacy spent, and an adaptive `max_norm`.

        Loading never lowers the privacy spent.

        Args:
            serializer: The serializer to save to, or the deserializer to load from.
        """
        self._optimizer.serialize(serializer)
        own = serializer["_privacy"]
        self._ledger.serialize(own)
        max_norm = own("max_norm", self._max_norm)
        if isinstance(self._style, QuantileClipping):
            self.max_norm = max_norm


def shared_settings(optimizer: PrivateOptimizer) -> dict[str, str]:
    """The fixed settings that all processes of a run must have in common, as text."""
    return {
        "the wrapped optimizer": f"a {type(optimizer._optimizer).__name__}",
        "clipping": repr(optimizer._style),
        "reports": repr(optimizer._reports),
        "budget": repr(optimizer._ledger.budget),
        "batch_size": str(optimizer.batch_size),
        "dataset_size": str(optimizer.dataset_size),
    }


def distribute(optimizer: PrivateOptimizer, processes: Processes, **attributes: Any) -> None:
    """Make `optimizer` work with other processes from now on, and give it `attributes`."""
    vars(optimizer).update(attributes, _processes=processes)
