"""`PrivateOptimizer`, which coordinates sampling, clipping, noise and accounting for DP-SGD."""

import difflib
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, force_array
from catenary._src.base.checks import checked_count
from catenary._src.compiler.api import compiling_separately
from catenary._src.compiler.per_example.capture.examples import EachExample, Secrecy
from catenary._src.compiler.per_example.capture.sealed import Sealed
from catenary._src.compiler.per_example.capture.tripwires import PrivateDataRead
from catenary._src.data.convert import concat_examples
from catenary._src.io.protocol.base import AbstractSerializer
from catenary._src.nn.link import Link
from catenary._src.optim import control
from catenary._src.optim.optimizer import Optimizer
from catenary._src.optim.tied_groups import updated_parameters
from catenary._src.privacy import sampling
from catenary._src.privacy.accounting.draws import Draw, Draws
from catenary._src.privacy.accounting.epsilon import Level
from catenary._src.privacy.accounting.ledger import BudgetExhausted, Ledger
from catenary._src.privacy.batch import Batch
from catenary._src.privacy.example import ExampleLoss, Weight, weights_for
from catenary._src.privacy.leaks.private_data import PrivateData
from catenary._src.privacy.leaks.repeats import Repeats
from catenary._src.privacy.mechanism import randomness, styles
from catenary._src.privacy.mechanism.mechanism import Mechanism, Released
from catenary._src.privacy.mechanism.randomness import Use
from catenary._src.privacy.mechanism.styles import QuantileClipping
from catenary._src.privacy.mechanism.sums import Sums, clipped_sums
from catenary._src.privacy.release import Release
from catenary._src.privacy.reports import NoisyLoss, Reports, checked_reports, report_loss
from catenary._src.privacy.settings import is_near, real, sample_rate


@dataclass
class _Unsaved:
    """Optimizer state that depends on the data, and so is left out of checkpoints and copies."""

    draws: Draws = field(default_factory=Draws)
    repeats: Repeats = field(default_factory=Repeats)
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
        self._books = Sealed(Ledger(_checked_budget(budget, self._noise_multiplier)))
        self._unsaved = Sealed(_Unsaved())
        self._each_example, self._release = EachExample(), Release(optimizer)
        self._optimizer = optimizer  # set last: from here on, new attributes are forwarded
        if hand_over is not None:
            hand_over(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_unsaved"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _unsaved=Sealed(_Unsaved()))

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
            _refuse_misspelling(name)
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
        return self._unsaved.open().noisy_loss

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
        self._check_size(dataset)
        numbers = (
            itertools.count() if steps is None else range(checked_count("steps", steps, least=0))
        )
        stream, draws = object(), self._unsaved.open().draws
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
        self._check_size(dataset)
        sizes = self._batch_size, self._dataset_size
        return sampling.PoissonIterator(dataset, *sizes, self._draw, self._converting)

    def _converting(self) -> Secrecy:
        return self._secrecy(Use.CONVERSION, self._ledger.drawn)

    def _check_size(self, dataset: Any) -> None:
        if not is_near(len(dataset), self._dataset_size):
            sizes = f"{len(dataset)} examples, but dataset_size is {self._dataset_size}"
            raise ValueError(f"the data set has {sizes}, which may be off by a tenth at most")

    def _draw(
        self,
        stream: Hashable,
        dataset: Any,
        converter: sampling.Converter | None = None,
        again: bool = False,
    ) -> Any:
        """Draw and record the next batch of `stream`: a call of `batches`, or an iterator."""
        unsaved, number = self._unsaved.open(), self._ledger.drawn
        if again and unsaved.draws.is_waiting(number - 1, stream):
            return unsaved.data.last_drawn
        unsaved.data.note_dataset(dataset)
        rows = self._sample(len(dataset))
        self._ledger.drawn += 1
        secrecy = self._secrecy(Use.AUGMENTATION, number)
        batch = sampling.read_batch(dataset, rows, converter, secrecy)
        unsaved.draws.add(Draw(number, stream, len(rows), self._rate * len(dataset)))
        unsaved.data.note_draw(batch, number)
        return batch

    def _sample(self, size: int) -> Array:
        """Sample the next batch's row indices. `distributed` keeps only this process's rows."""
        source = randomness.source_for(self._seed, Use.SAMPLE, self._ledger.drawn)
        rows = randomness.poisson_sample(source, size, self._rate)
        return rows[randomness.permutation(source, len(rows))]

    def _source(self, use: Use, number: int) -> randomness.Source:
        """A source of random bits that is independent for each `use` and `number`."""
        return randomness.source_for(self._seed, use, number)

    def _secrecy(self, use: Use, number: int) -> Secrecy:
        is_private = self._unsaved.open().data.is_private
        if not self._noise_multiplier:
            return Secrecy(is_private)
        return Secrecy(
            is_private,
            lambda own: randomness.reseeded(self._source(use, number), own),
            lambda count: randomness.permutation(self._source(Use.PLACES, number), count),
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

    def _update(self, lossfun: Callable[..., Variable], examples: Batch) -> Variable:
        is_passed_over = self._is_passed_over()
        if not is_passed_over:
            self._require_budget(1)
        mechanism = self._mechanism(self._noise_multiplier)
        mechanism.deviations()  # validate the settings before anything is spent
        if control.has_dynamic_loss_scale(self._optimizer):
            raise ValueError(
                "a moving loss scale follows overflows, which tell about the data. "
                "Use a fixed one: set_loss_scale(scale)."
            )
        weights, sums = self._clipped_sums(lossfun, examples, mechanism)
        sums = self._combined(sums)
        sums.round(weights, self._batch_size, self._max_norm)
        if is_passed_over:
            self._pass_step(examples)
        else:
            self._charge(examples)
            self._take_step(weights, self._released(mechanism, sums))
        self._end_update()
        if not self._is_confidential:
            sums.report_means()
        dtype = numpy.result_type(numpy.float32, *(first.dtype for first, *_ in weights))
        with numpy.errstate(over="ignore"):
            return Variable(force_array(sums.loss / max(sums.count, 1), dtype, *sums.gradients[:1]))

    def _clipped_sums(
        self, lossfun: Callable[..., Variable], batch: Batch, mechanism: Mechanism
    ) -> tuple[tuple[Weight, ...], Sums]:
        target, data = control.require_target(self._optimizer), self._unsaved.open().data
        secrecy = self._secrecy(Use.DROPOUT, self._ledger.count)
        data.begin_update(batch.columns, batch.size, target)
        data.refuse_centring(batch.columns)
        try:
            for name, value in batch.shared():
                if data.is_private(name, value):
                    batch.refuse_outputs_of([[p] for _, p in updated_parameters(self._optimizer)])
                    raise PrivateDataRead(name, {name})
            weights = weights_for(target, lossfun, batch, secrecy)
            data.note_weights(weights.values())
            scale, bounds = control.current_loss_scale(self._optimizer), mechanism.loss_bounds
            example = ExampleLoss(lossfun, tuple(weights.values()), scale, bounds)
            plan = styles.plan_for(self._style, tuple(weights))
            is_sampling = self._ledger.drawn > 0  # only Poisson batches vary much in length
            settings = self._max_norm, self._own_batch_size(), secrecy, is_sampling
            sums = clipped_sums(self._each_example, example, batch, plan, *settings)
        except PrivateDataRead as error:
            if data.was_let_through(error.places):
                had = f"a loss that read {error.name}, which was made from the whole batch"
                self._ledger.note_mismatch(self._ledger.count, had)
            raise
        data.end_update()
        return example.weights, sums

    def _own_batch_size(self) -> int:
        """The expected number of examples in this process. It must not depend on the data."""
        return self._batch_size

    def _combined(self, sums: Sums) -> Sums:
        """The sums over the whole batch, given those over the examples that this process has."""
        return sums

    def _released(self, mechanism: Mechanism, sums: Sums) -> Released:
        return mechanism.release(sums, self._source(Use.NOISE, self._ledger.count))

    def _take_step(self, weights: tuple[Weight, ...], released: Released) -> None:
        self._max_norm, self._unsaved.open().noisy_loss = released.max_norm, released.loss
        self._release(weights, released.gradients, float(self._batch_size))

    def _is_passed_over(self) -> bool:
        """Whether this step was already taken, in an update that a trainer is now retrying."""
        return control.steps_to_skip(self._optimizer) > 0

    def _pass_step(self, batch: Batch) -> None:
        """Consume the batch without a release, and charge only for the draws that it skips."""
        draws = self._unsaved.open().draws
        number, skipped = self._matched(draws, draws.candidates(batch.size, self._draws_in(batch)))
        if skipped:
            self._require_budget(skipped)
            self._ledger.spend(Level(self._rate, self._noise_multiplier), skipped, skipped)
        if number is not None:
            draws.take(number)
        control.skip_steps(self._optimizer, max(control.steps_to_skip(self._optimizer) - 1, 0))

    def _end_update(self) -> None:
        if (loss := self.noisy_loss) is not None:
            report_loss(loss, self._optimizer.target)

    # Accounting

    @property
    def _ledger(self) -> Ledger:
        return self._books.open()

    def _charge(self, batch: Batch) -> None:
        """Charge the ledger for an update on `batch`, and for the draws that it skips."""
        unsaved, ledger = self._unsaved.open(), self._ledger
        draws, repeats = unsaved.draws, unsaved.repeats
        known = set(self._draws_in(batch))
        # At a rate of 1 every sample is the whole data set.
        is_repeat = self._rate < 1 and repeats.is_repeat(batch.columns, known)
        candidates = [] if is_repeat else draws.candidates(batch.size, sorted(known))
        number, skipped = self._matched(draws, candidates)
        self._require_budget(1 + skipped)
        ledger.spend(Level(self._rate, self._noise_multiplier), 1 + skipped, skipped)
        repeats.note(batch.columns, known)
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

    def _draws_in(self, batch: Batch) -> list[int]:
        """The numbers of the draws that own the memory of the batch's arrays."""
        numbers = map(self._unsaved.open().data.draw_of, batch.columns)
        return sorted({number for number in numbers if number is not None})

    def _matched(self, draws: Draws, candidates: list[int]) -> tuple[int | None, int]:
        """The most likely draw, or None, and the number of draws that using it skips."""
        return (candidates[0], draws.skipped_by(candidates[0])) if candidates else (None, 0)

    def _require_budget(self, steps: int) -> None:
        if not self._affords(steps):
            raise BudgetExhausted(
                f"update {self._ledger.count + steps} would exceed the budget, an (epsilon, delta) "
                f"of {self._ledger.budget}. Stop when `is_exhausted` is true, and skip no batch."
            )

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
        return self._ledger.affords(Level(self._rate, self._noise_multiplier), count)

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


def _refuse_misspelling(name: str) -> None:
    """Raise if `name` looks like a misspelt setting, which would be forwarded with no effect."""
    settings = "max_norm", "noise_multiplier", "batch_size", "dataset_size"
    if meant := difflib.get_close_matches(name, settings, 1, cutoff=0.68):
        raise AttributeError(f"a PrivateOptimizer has no {name}: did you mean {meant[0]}?")


def _checked_budget(budget: Any, noise_multiplier: float) -> tuple[float, float] | None:
    if budget is None:
        return None
    if not isinstance(budget, tuple | list) or len(budget) != 2:
        raise TypeError(f"budget must be a pair (epsilon, delta), not {budget!r}")
    if not noise_multiplier:
        raise ValueError("a budget needs noise, but noise_multiplier is 0")
    return real(budget[0], "the epsilon of budget"), real(budget[1], "the delta of budget", below=1)
