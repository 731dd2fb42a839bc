"""Updaters, which fetch a batch and make one optimizer step, eagerly or compiled."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from catenary._src.base.devices import CpuDevice, get_device
from catenary._src.base.modes import using_modes
from catenary._src.base.user_frames import user_line
from catenary._src.compiler.api import (
    TRACING_FAILURES,
    CompiledStep,
    CompileError,
    CompileWarning,
    SavedShapes,
    describe_failure,
)
from catenary._src.data.base import conversion_context
from catenary._src.data.convert import concat_examples
from catenary._src.nn.saving.recurrent_state import serialize_recurrent_state
from catenary._src.optim.control import require_target
from catenary._src.training.step import UpdateStep

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer

_compiles_by_default = False


def compile_by_default(on: bool = True) -> None:
    """Make each `StandardUpdater` created from now on compile its update, where possible."""
    global _compiles_by_default
    _compiles_by_default = on


class Updater:
    """The interface that a `Trainer` needs from an updater.

    Besides these methods, the trainer reads the attribute `iteration`. Epoch triggers and logs also
    read `epoch`, `epoch_detail` and `previous_epoch_detail`; see `StandardUpdater`.
    """

    def connect_trainer(self, trainer: Trainer) -> None:
        """Receive the `trainer` that will run this updater. Called by the trainer's constructor."""

    def finalize(self) -> None:
        """Release resources. Called when the run ends."""
        raise self._missing("finalize")

    def get_optimizer(self, name: str) -> Any:
        """Return the optimizer named `name`, such as 'main'."""
        raise self._missing("get_optimizer")

    def get_all_optimizers(self) -> dict[str, Any]:
        """Return a dict of the optimizers, by name."""
        raise self._missing("get_all_optimizers")

    def update(self) -> None:
        """Make one update."""
        raise self._missing("update")

    def serialize(self, serializer: Any) -> None:
        """Save or load the state of the training.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        raise self._missing("serialize")

    def _missing(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {method}")


class StandardUpdater(Updater):
    """An updater that passes each batch of the main iterator to the main optimizer.

    Override `update_core` for any other kind of update, such as the two steps of a GAN.

    Args:
        iterator: An iterator over the training data, or a dict of iterators with one named 'main'.
        optimizer: An optimizer that has been set up, or a dict of optimizers. A single iterator or
            optimizer gets the name 'main'.
        converter: Called as `converter(batch, device)` to turn a list of examples into the loss
            function's arguments. A tuple is passed by position, a dict by keyword, and anything
            else as one argument. The default is `ct.dataset.concat_examples`.
        device: The device to move the models to. With the default, None, they are not moved.
        loss_func: Computes the loss from the converted batch. The default is the optimizer's target
            link.
        loss_scale: A factor for the loss in the backward pass, which keeps float16 gradients from
            underflowing. The default, None, leaves the optimizers' setting alone.
        auto_new_epoch: Call the main optimizer's `new_epoch` at the end of each epoch.
        input_device: The device to send the batches to. The default is `device`.
        compile: Run the forward pass, backward pass, hooks and update as one native call, as
            `ct.compile` does. The default is off, except under
            `python -m catenary.compat --compile`.

    Attributes:
        iteration: The number of updates so far.

    Example:
        >>> layer = L.Linear(1, 1, nobias=True, initialW=1.0)
        >>> batches = ct.iterators.SerialIterator(numpy.ones((2, 1), "f"), batch_size=1)
        >>> optimizer = ct.optimizers.SGD(lr=0.25).setup(layer)
        >>> updater = StandardUpdater(batches, optimizer, loss_func=lambda x: F.sum(layer(x)))
        >>> updater.update()
        >>> updater.iteration, updater.epoch_detail, layer.W.array.item()
        (1, 0.5, 0.75)
    """

    _compiled: CompiledStep[..., None] | None = None
    _compiles = False
    _shapes: SavedShapes | None = None
    #: The batch of an unfinished `update_core`, and whether the next call must reuse that batch.
    _open_batch: Any = None
    _repeats_batch = False

    def __init__(
        self,
        iterator: Any,
        optimizer: Any,
        converter: Callable[..., Any] = concat_examples,
        device: Any = None,
        loss_func: Callable[..., Any] | None = None,
        loss_scale: float | None = None,
        auto_new_epoch: bool = True,
        *,
        input_device: Any = None,
        compile: bool | None = None,
    ) -> None:
        self._iterators, self._optimizers = as_named(iterator), as_named(optimizer)
        self._device = None if device is None else get_device(device)
        self._input_device = self._device if input_device is None else get_device(input_device)
        self.converter, self.loss_func = converter, loss_func
        self.loss_scale, self.auto_new_epoch = loss_scale, auto_new_epoch
        self.iteration = 0
        for each in self._optimizers.values():
            if self._device is not None:
                require_target(each).to_device(self._device)
            if loss_scale is not None:
                each.set_loss_scale(loss_scale)
            if auto_new_epoch:
                each.use_auto_new_epoch = True
        self._must_compile = bool(compile)
        self._compiles = _compiles_by_default if compile is None else bool(compile)
        if self._compiles:
            # Set on the instance, so that the check also wraps a subclass's own `update`.
            self.update = self._update_and_check  # type: ignore[method-assign]

    @property
    def device(self) -> Any:
        """The device of the models, or None."""
        return self._device

    @device.setter
    def device(self, device: Any) -> None:
        self._device = device

    @property
    def input_device(self) -> Any:
        """The device of the batches, or None."""
        return self._input_device

    @property
    def epoch(self) -> int:
        """The number of epochs that the main iterator has completed."""
        return self._iterators["main"].epoch

    @property
    def epoch_detail(self) -> float:
        """The main iterator's progress in epochs, including the fraction of the current epoch."""
        return self._iterators["main"].epoch_detail

    @property
    def previous_epoch_detail(self) -> float | None:
        """The value of `epoch_detail` before the last batch, or None before the first batch."""
        return self._iterators["main"].previous_epoch_detail

    @property
    def is_new_epoch(self) -> bool:
        """Whether the last batch finished an epoch."""
        return self._iterators["main"].is_new_epoch

    def finalize(self) -> None:
        """Finalise the iterators."""
        finalize_all(self._iterators)

    def get_optimizer(self, name: str) -> Any:
        return self._optimizers[name]

    def get_all_optimizers(self) -> dict[str, Any]:
        return dict(self._optimizers)

    def get_iterator(self, name: str) -> Any:
        """Return the iterator named `name`, such as 'main'."""
        return self._iterators[name]

    def update(self) -> None:
        """Call `update_core`, and increment `iteration`."""
        with using_modes(saved_shapes=self._saved_shapes()):
            self.update_core()
        self.iteration += 1

    def _saved_shapes(self) -> SavedShapes | None:
        """Return the steps' counts of shapes, or None in a private run, where they would leak."""
        if any(map(_is_private, self._optimizers.values())):
            return None
        self._shapes = self._shapes or SavedShapes()
        self._shapes.begin(self.iteration)
        return self._shapes

    def update_core(self) -> None:
        """Fetch and convert a batch, and step the main optimizer. Subclasses override this."""
        iterator, optimizer = self._iterators["main"], self._optimizers["main"]
        if not self._repeats_batch:
            self._open_batch = None  # in case `next` raises
            self._open_batch = iterator.next()
        self._repeats_batch = False
        try:
            with conversion_context(iterator, self.converter):
                args, kwargs = batch_arguments(self.converter, self._open_batch, self.input_device)
            if self._compiles:
                self._step_natively(optimizer, args, kwargs)
            else:
                UpdateStep(optimizer, self.loss_func)(*args, **kwargs)
            self._open_batch = None
        finally:  # the epoch has ended, even if a hook raises after the step
            if self.auto_new_epoch and iterator.is_new_epoch:
                optimizer.new_epoch(auto=True)

    def _repeat_batch_of(self, iterator: Any) -> bool:
        """Reuse a failed update's batch if it came from `iterator`. Return whether it did."""
        is_held = iterator is self._iterators["main"] and self._open_batch is not None
        self._repeats_batch |= is_held
        return is_held

    def _step_natively(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._compiled is None:
            self._compiled = CompiledStep(UpdateStep(optimizer, self.loss_func))
        step: Any = self._compiled.__wrapped__
        step.optimizer, step.loss_func = optimizer, self.loss_func
        try:
            with using_modes(is_repeatable=True):
                self._compiled(*args, **kwargs)
            return
        except TRACING_FAILURES as error:
            if self._must_compile:
                raise
            reason = describe_failure(error)
        step(*args, **kwargs)  # an error in the user's own code is raised again here
        self._stop_compiling(reason)

    def _update_and_check(self, *args: Any, **kwargs: Any) -> Any:
        result = type(self).update(self, *args, **kwargs)
        if self._compiles and self._compiled is None:
            reason = (
                f"{type(self).__name__} makes its update without StandardUpdater.update_core, "
                "which is what compiles. Wrap its step in ct.compile, or pass it as loss_func."
            )
            if self._must_compile:
                raise CompileError(reason)
            self._stop_compiling(reason)
        return result

    def _stop_compiling(self, reason: str) -> None:
        self._compiles, self._compiled = False, None
        warnings.warn_explicit(f"the update runs eagerly: {reason}", CompileWarning, *user_line())

    def serialize(self, serializer: Any) -> None:
        """Save or load the iterators, the optimizers, their models and `iteration`.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        for name, iterator in self._iterators.items():
            iterator.serialize(serializer[f"iterator:{name}"])
        for name, optimizer in self._optimizers.items():
            optimizer.serialize(serializer[f"optimizer:{name}"])
            optimizer.target.serialize(serializer[f"model:{name}"])
            serialize_run_state(optimizer, serializer, name)
        self.iteration = serializer("iteration", self.iteration)
        if (shapes := self._saved_shapes()) is not None:
            shapes.serialize(serializer, "_shapes")


def _is_private(optimizer: Any) -> bool:
    return hasattr(optimizer, "noise_multiplier")


def serialize_run_state(optimizer: Any, serializer: Any, name: str) -> None:
    """Save or load a model's recurrent state, except in a private run: that state has no noise."""
    if not _is_private(optimizer):
        serialize_recurrent_state(optimizer.target, serializer, f"_recurrent:{name}")


def batch_arguments(
    converter: Callable[..., Any], batch: Any, device: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Convert a batch to `(args, kwargs)`: a tuple by position, a dict by keyword, else one arg."""
    # An undecorated converter expects -1 for the CPU. A `dataset.converter` also accepts -1.
    arrays = converter(batch, -1 if isinstance(device, CpuDevice) else device)
    if isinstance(arrays, tuple):
        return arrays, {}
    return ((), arrays) if isinstance(arrays, dict) else ((arrays,), {})


def as_named(value: Any) -> Any:
    """Return a mapping unchanged, and wrap any other value as `{"main": value}`."""
    return value if isinstance(value, Mapping) else {"main": value}


def finalize_all(iterators: Mapping[str, Any]) -> None:
    for iterator in iterators.values():
        if hasattr(iterator, "finalize"):
            iterator.finalize()


def iterators_of(owner: Any) -> Mapping[str, Any]:
    """Return the iterators of a `StandardUpdater` or an `Evaluator`, by name; else none."""
    return getattr(owner, "_iterators", {})


def set_iterators(owner: Any, iterators: Mapping[str, Any]) -> None:
    owner._iterators = iterators
