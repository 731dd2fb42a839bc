"""`PrivateOptimizer`: the order of a private step."""

import contextlib
import difflib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy

from catenary._autograd.variable import Variable
from catenary._backend.arrays import Array, force_array
from catenary._backend.checks import checked_count
from catenary._compiler.front.per_example.examples import EachExample
from catenary._compiler.front.per_example.sealed import Sealed
from catenary._compiler.front.step import apart
from catenary._serialization.base import AbstractSerializer
from catenary.dataset.convert import concat_examples
from catenary.links._link import Link
from catenary.optimizers._optimizer import Optimizer
from catenary.privacy import _randomness, _sampling, _styles
from catenary.privacy._accounting import Level
from catenary.privacy._batch import Batch
from catenary.privacy._example import Example, Weight, weights_for
from catenary.privacy._ledger import BudgetExhausted, Ledger
from catenary.privacy._randomness import Use
from catenary.privacy._release import Release
from catenary.privacy._settings import real, sample_rate
from catenary.privacy._styles import QuantileClipping
from catenary.privacy._sums import Sums, clipped_sums


class PrivateOptimizer:
    """DP-SGD (Abadi et al. 2016) around any optimizer. It owns sampling, noise and accounting.

    Other attributes, such as `lr`, `target` and `add_hook`, are those of the wrapped optimizer.
    docs/privacy.md states the guarantee and what it leaves uncovered.

    Args:
        optimizer: The optimizer that takes the noisy gradient.
        max_norm: The most that one example's gradient adds to the sum. It may be changed later.
        noise_multiplier: The deviation of the noise, in units of `max_norm`. It may be changed
            later. With 0 this is plain per-example clipping, and epsilon is infinite.
        batch_size: The expected length of a batch, which the sum is divided by.
        dataset_size: The length of the data set.
        clipping: 'flat', 'per_layer', 'automatic', 'quantile' or a `QuantileClipping`.
        budget: An `(epsilon, delta)` that training must stay within.
        seed: Makes noise and batches repeatable, for tests. Whoever knows it can undo the noise.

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
        seed: int | None = None,
    ) -> None:
        hand_over = getattr(optimizer, "_hand_over", None)  # `distributed` has wrapped it
        optimizer = optimizer if hand_over is None else vars(optimizer)["actual_optimizer"]
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an Optimizer, not {type(optimizer).__name__}")
        self._rate = sample_rate(batch_size, dataset_size)
        self._batch_size, self._dataset_size = int(batch_size), int(dataset_size)
        self._style = _styles.checked_style(clipping)
        self.max_norm, self.noise_multiplier = max_norm, noise_multiplier
        self._seed = None if seed is None else checked_count("seed", seed, least=0)
        self._books = Sealed(Ledger(_checked_budget(budget, self._noise_multiplier)))
        self._each_example, self._release = EachExample(), Release(optimizer)
        self._optimizer = optimizer  # the last, since new names go to it from here on
        if hand_over is not None:
            hand_over(self)

    # Settings

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("budget", "clipping", "seed"):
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
        """The most that one example's gradient adds to the sum."""
        return self._max_norm

    @max_norm.setter
    def max_norm(self, value: float) -> None:
        self._max_norm = real(value, "max_norm")

    @property
    def noise_multiplier(self) -> float:
        """The deviation of the noise, in units of `max_norm`."""
        return self._noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        value = real(value, "noise_multiplier", may_be_zero=True)
        if isinstance(self._style, QuantileClipping):
            self._style._noises(value, self._batch_size)
        self._noise_multiplier = value

    @property
    def batch_size(self) -> int:
        """The expected length of a batch."""
        return self._batch_size

    @property
    def dataset_size(self) -> int:
        """The length of the data set."""
        return self._dataset_size

    @property
    def compilations(self) -> int:
        """The native programs built so far: for two lengths of chunk, and for noise and step."""
        return self._each_example.compilations + self._release.compilations

    def setup(self, link: Link) -> Self:
        """Set the wrapped optimizer up. What has been spent stays spent."""
        self._optimizer.setup(link)
        return self

    # Sampling

    def batches(
        self,
        dataset: Any,
        steps: int | None = None,
        converter: Callable[..., Any] = concat_examples,
    ) -> Iterator[Any]:
        """Poisson batches, as `converter` makes them from a list of examples.

        Give each to `update`, in order, the empty ones too. They end after `steps`, or when the
        budget covers no more.
        """
        self._check_size(dataset)
        numbers = (
            itertools.count() if steps is None else range(checked_count("steps", steps, least=0))
        )
        affordable = itertools.takewhile(
            lambda _: self._affords(len(self._ledger.waiting) + 1), numbers
        )
        return (_sampling.converted(dataset, self._draw(), converter) for _ in affordable)

    def iterator(self, dataset: Any) -> _sampling.PoissonIterator:
        """An endless iterator of Poisson batches, for a `StandardUpdater`."""
        self._check_size(dataset)
        return _sampling.PoissonIterator(dataset, self._batch_size, self._draw)

    def _check_size(self, dataset: Any) -> None:
        if len(dataset) != self._dataset_size:
            sizes = f"{len(dataset)} examples, but dataset_size is {self._dataset_size}"
            raise ValueError(f"the data set has {sizes}")

    def _draw(self) -> Array:
        """The rows of the next batch."""
        rows = self._sample()
        self._ledger.draw(len(rows))
        return rows

    def _sample(self) -> Array:
        """The seam at which `distributed` keeps the rows that this process has."""
        source = _randomness.source_for(self._seed, Use.SAMPLE, self._ledger.drawn)
        return _randomness.poisson_sample(source, self._dataset_size, self._rate)

    # The step

    def update(
        self, lossfun: Callable[..., Variable] | None = None, /, *batch: Any, **named: Any
    ) -> Variable:
        """Clip each example's gradient, sum, add noise, divide by `batch_size`, and take a step.

        Args:
            lossfun: Gives the loss for a batch of one example.
            batch: Its arguments, with one row for each example. Numbers and strings are shared.
            named: Its keyword arguments, likewise.

        Returns:
            The mean loss, or 0 for an empty batch. It has no noise, so it is not private.
        """
        if not callable(lossfun):
            raise TypeError(
                f"lossfun must be a function, not {type(lossfun).__name__}: a private update takes "
                "each example's gradient itself, as in update(lossfun, x, t)"
            )
        with apart():
            return self._update(lossfun, Batch(batch, named))

    def _update(self, lossfun: Callable[..., Variable], examples: Batch) -> Variable:
        if self.is_exhausted:
            raise BudgetExhausted(
                f"update {self._ledger.count + 1} would exceed the budget, an (epsilon, delta) of "
                f"{self._ledger.budget}. Stop when `is_exhausted` is true."
            )
        if (scaling := self._optimizer._scaling) is not None and scaling._interval is not None:
            raise ValueError(
                "a moving loss scale follows overflows, which tell about the data. "
                "Use a fixed one: set_loss_scale(scale)."
            )
        weights, sums = self._clipped_sums(lossfun, examples)
        sums = self._combined(sums)
        self._ledger.spend(Level(self._rate, self._noise_multiplier), examples.size)
        self._take_step(weights, sums)
        sums.report_means()
        dtype = numpy.result_type(numpy.float32, *sums.gradients)
        with numpy.errstate(over="ignore"):
            return Variable(force_array(sums.loss / max(sums.count, 1), dtype, *sums.gradients[:1]))

    def _secret_masks(self) -> contextlib.AbstractContextManager[None]:
        if not self._noise_multiplier:
            return contextlib.nullcontext()
        return _randomness.reseeded(self._source(Use.DROPOUT))

    def _clipped_sums(
        self, lossfun: Callable[..., Variable], batch: Batch
    ) -> tuple[tuple[Weight, ...], Sums]:
        weights = weights_for(self._optimizer._require_target(), lossfun, batch)
        example = Example(lossfun, tuple(weights.values()), self._optimizer._loss_scale)
        plan = _styles.plan_for(self._style, tuple(weights))
        settings = self._max_norm, self._batch_size, self._secret_masks
        return example.weights, clipped_sums(self._each_example, example, batch, plan, *settings)

    def _combined(self, sums: Sums) -> Sums:
        """The sums over the whole batch, given those over the examples that this process has."""
        return sums

    def _source(self, use: Use) -> _randomness.Source:
        """Bits that no other use, and no other count of updates, gets."""
        return _randomness.source_for(self._seed, use, self._ledger.count)

    def _take_step(self, weights: tuple[Weight, ...], sums: Sums) -> None:
        source, multiplier = self._source(Use.NOISE), self._noise_multiplier
        max_norm = self._max_norm
        if isinstance(self._style, QuantileClipping):
            multiplier, count_noise = self._style._noises(multiplier, self._batch_size)
            noise = _randomness.gaussian(_randomness.gaussian_bits(source, 1, numpy.dtype(float)))
            surplus = sums.unclipped - sums.count / 2 + count_noise * float(noise[0])
            self._max_norm = self._style._moved(max_norm, surplus, self._batch_size)
        bits = None
        if multiplier and weights:
            size, dtype = sum(x.size for x in sums.gradients), numpy.result_type(*sums.gradients)
            bits = weights[0][0].device.send(_randomness.gaussian_bits(source, size, dtype))
        self._release(weights, sums.gradients, bits, multiplier * max_norm, float(self._batch_size))

    # Accounting

    @property
    def _ledger(self) -> Ledger:
        return self._books.open()

    def epsilon(self, delta: float, *, assume_poisson: bool = False) -> float:
        """An upper bound on the epsilon of all the updates so far.

        Args:
            delta: The delta that goes with it, usually well below `1 / dataset_size`.
            assume_poisson: Answer even though some update did not match a batch that this
                optimizer drew. The bound then holds only if your batches were such samples.
        """
        delta = real(delta, "delta", below=1)
        if self._ledger.mismatch and not assume_poisson:
            raise RuntimeError(
                f"epsilon holds only for Poisson batches, and {self._ledger.mismatch}. Give each "
                "batch from `batches` or `iterator` to one update, in order, or pass "
                "assume_poisson=True to take that on trust."
            )
        return self._ledger.epsilon(delta)

    @property
    def is_exhausted(self) -> bool:
        """Whether one more update would exceed the budget."""
        return not self._affords(1)

    def _affords(self, count: int) -> bool:
        return self._ledger.affords(Level(self._rate, self._noise_multiplier), count)

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the wrapped optimizer, what has been spent, and a `max_norm` that moves."""
        self._optimizer.serialize(serializer)
        own = serializer["_privacy"]
        self._ledger.serialize(own)
        max_norm = own("max_norm", self._max_norm)
        if isinstance(self._style, QuantileClipping):
            self.max_norm = max_norm


def _refuse_misspelling(name: str) -> None:
    """The wrapped optimizer would take it, and training would go on with the old setting."""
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
