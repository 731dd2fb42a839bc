"""Keeping the ranks' copies of a model bitwise identical."""

import math
import warnings
from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.config import using_config
from catenary._src.base.tracing_hooks import exchanges
from catenary._src.distributed.channel import Channel, OutOfStep
from catenary._src.distributed.checksum import checksum
from catenary._src.io.formats.npz import DictionarySerializer, NpzDeserializer
from catenary._src.nn.aliasing.ties import tied_groups
from catenary._src.nn.containers import Sequential
from catenary._src.nn.initializers.fixed import NaN, as_initializer
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter, adopt_array
from catenary._src.optim.control import all_hooks, late_parameter_count
from catenary._src.optim.hooks.noise import GradientNoise
from catenary._src.optim.tied_groups import is_trained

_UNSHAPED = "without a shape yet"
_DRIFT = (
    "after an update, the ranks' weights differed by more than rounding. All now have rank 0's. If "
    "you changed the weights of one rank, that update mixed gradients from different weights: call "
    "bcast_data after such a change. If the ranks differ in their hyperparameters or hooks, or a "
    "hook draws random numbers, the step was rank 0's."
)


class Replica:
    """One rank's copy of an optimizer and its model, which is kept equal to rank 0's.

    Attributes:
        name: The optimizer's name in messages, which is the same on all ranks.
        settings: Further settings that must be equal on all ranks, as text.
    """

    def __init__(self, channel: Channel, optimizer: Any, **settings: str) -> None:
        self.channel, self.optimizer, self.settings = channel, optimizer, settings
        self.name = f"optimizer {next(channel.object_ids)}"
        self._has_begun = self._has_warned = False
        self._late_count = 0
        # The checksum of any gradients that were computed before `set_up` replaced the weights.
        self._outdated: int | None = None
        if optimizer.target is not None:
            self.set_up()

    def set_up(self) -> None:
        """Copy rank 0's model to all ranks, and make lazy parameters take rank 0's values later."""
        self._require_same_models()
        before = self._weights()
        broadcast_state(self.channel, self.optimizer.target)
        self._outdated = None if self._weights() == before else self._gradients()
        for path, parameter in self.optimizer.target.namedparams():
            if parameter.array is None and not isinstance(parameter.initializer, _FromFirstRank):
                parameter.initializer = _FromFirstRank(self.channel, path, parameter)
        self._has_begun, self._late_count = False, late_parameter_count(self.optimizer)

    def begin_update(self) -> bool:
        """Copy rank 0's state to all ranks before the first update, and after layers are added.

        The copy picks up whatever was loaded or assigned since `set_up`.

        Returns:
            Whether the ranks may have computed their present gradients at different weights.
        """
        if late_parameter_count(self.optimizer) != self._late_count:
            self.set_up()
        if self._has_begun:
            return False
        self._require_same_models()
        is_outdated = self._outdated is not None and self._outdated == self._gradients()
        are_outdated = any(self.channel.rendezvous("checking the gradients", is_outdated))
        differ = self._differ(self._weights())
        broadcast_state(self.channel, _TrainingState(self.optimizer))
        self._has_begun = True
        return differ or are_outdated

    def end_update(self, parameters: list[Parameter]) -> None:
        """If the ranks' parameters now differ in any bit, give all of them rank 0's state.

        Equal gradients do not ensure equal updates. Eager and native code round differently, as do
        different processors, and a hook may draw random numbers.
        """
        exchanges.after_step(Replica._restore_agreement, self, parameters)

    def _restore_agreement(self, parameters: list[Parameter]) -> None:
        if self.channel.size == 1 or not self._differ(checksum(p.array for p in parameters)):
            return
        is_watched = self.channel.rank > 0 and not self._has_warned and not self._adds_noise()
        own = [(p.array.copy(), p) for p in parameters if is_watched and p.size]
        broadcast_state(self.channel, _TrainingState(self.optimizer))
        if any(self.channel.rendezvous("measuring the drift", _is_beyond_rounding(own))):
            self._has_warned = True
            warnings.warn(_DRIFT, stacklevel=2)

    def _adds_noise(self) -> bool:
        return any(isinstance(hook, GradientNoise) for hook in all_hooks(self.optimizer))

    def _weights(self) -> int:
        """Return the checksum of the parameters."""
        return checksum(p.array for p in self.optimizer.target.params(include_uninit=False))

    def _gradients(self) -> int | None:
        """Return the gradients' checksum, or None if all are zero or still their initial NaN."""
        gradients = [p.grad for p in self.optimizer.target.params() if p.grad is not None]
        return checksum(gradients) if any((abs(g) > 0).any() for g in gradients) else None

    def _differ(self, own: int) -> bool:
        return len(set(self.channel.rendezvous(f"comparing the weights of {self.name}", own))) > 1

    def _require_same_models(self) -> None:
        kind = {self.name: f"a {type(self.optimizer).__name__}"}
        require_same_models(self.channel, self.optimizer.target, **kind, **self.settings)


def _is_beyond_rounding(pairs: list[tuple[Array, Parameter]]) -> bool:
    """Whether any old array differs from its parameter by more than rounding.

    The tolerance is relative to the largest weight in the model.
    """
    scale = max((float(abs(parameter.array).max()) for _, parameter in pairs), default=0.0)
    with numpy.errstate(all="ignore"):
        return any(
            float(abs(old - p.array).max()) > scale * max(1e-4, 4 * float(numpy.finfo(p.dtype).eps))
            for old, p in pairs
        )


def require_same_models(channel: Channel, model: Link, **others: str) -> None:
    """Raise a ValueError on all ranks unless their models' structure and `others` all match."""
    first, *rest = channel.gather("comparing models", lambda: _description(model) | others)
    for rank, theirs in enumerate(rest, 1):
        for subject in first | theirs:
            here, there = first.get(subject, "missing"), theirs.get(subject, "missing")
            if here != there and (there != _UNSHAPED or subject not in first):
                raise ValueError(
                    f"the ranks' models differ: {subject} is {here} on rank 0, "
                    f"but {there} on rank {rank}"
                )


def _description(model: Link) -> dict[str, str]:
    """Describe a model's links and parameters as text, for comparison between ranks."""
    if not isinstance(model, Link):
        raise TypeError(f"the model must be a Link, not {type(model).__name__}")
    facts = {f"the link {path}": f"a {type(link).__name__}" for path, link in model.namedlinks()}
    for group in tied_groups(model):
        for path, parameter in group:
            shape = _UNSHAPED if parameter.array is None else f"of shape {parameter.shape}"
            facts[path] = shape
            facts[f"the dtype of {path}"] = str(parameter.dtype)
            facts[f"the update of {path}"] = "enabled" if is_trained(group) else "disabled"
            if parameter.array is not None and parameter is not group[0][1]:
                facts[path] += f", tied to {group[0][0]}"
    for path, link in model.namedlinks():
        if isinstance(link, Sequential):
            names = (getattr(layer, "__name__", type(layer).__name__) for layer in link)
            facts[f"the sequence {path}"] = f"[{', '.join(names)}]"
    return facts


def state_dict(subject: Any) -> dict[str, Array]:
    """Serialize `subject` to a dict of arrays, with the keys that an NPZ file would have."""
    serializer = DictionarySerializer()
    serializer.save(subject)
    return serializer.target


def broadcast_state(channel: Channel, subject: Any) -> None:
    """Serialize `subject` on rank 0, and load the result into `subject` on the other ranks."""
    state = channel.broadcast("copying a model", lambda: state_dict(subject))
    if channel.rank:
        with using_config("max_load_bytes", math.inf):  # the limit is for files
            NpzDeserializer(state).load(subject)


class _TrainingState:
    """A serializable view of the parameters and the optimizer, without running statistics."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def serialize(self, serializer: Any) -> None:
        for path, parameter in self._optimizer.target.namedparams():
            stored = serializer["model"](path, parameter.array)
            if parameter.array is None and stored is not None:
                adopt_array(parameter, parameter.device.send(stored))
        self._optimizer.serialize(serializer["optimizer"])


class _FromFirstRank:
    """Wraps a lazy parameter's initializer, so that all ranks get rank 0's initial values.

    A call is collective only while the parameter has no array. Copying or pickling the wrapper
    gives the plain initializer.
    """

    def __init__(self, channel: Channel, path: str, parameter: Parameter) -> None:
        self._channel, self._path, self._parameter = channel, path, parameter
        self._inner = as_initializer(parameter.initializer, NaN())

    def __call__(self, array: Array) -> None:
        self._inner(array)
        if self._parameter.array is None:
            operation = f"initialising {self._path} with the shape {array.shape}"
            try:
                array[...] = self._channel.broadcast(operation, lambda: array)
            except OutOfStep as error:
                error.add_note("A forward pass that gives a parameter its shape is collective.")
                raise

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_initializer, (self._inner, None)
