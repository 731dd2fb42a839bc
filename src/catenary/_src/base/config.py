"""Settings, with a value for the process and overrides for each thread."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy
from numpy.typing import DTypeLike


class _Mixed16:
    """A value for `config.dtype`: float16, but float32 where that is needed, as in statistics."""

    __module__ = "catenary"  # where a pickle looks for `mixed16`

    def __repr__(self) -> str:
        return "mixed16"

    def __reduce__(self) -> str:
        return "mixed16"


mixed16: Any = _Mixed16()


class _Unguarded:
    """The settings that a compiled step need not check on `global_config`."""

    # Hints to Chainer's own back ends, which programs read and set. None changes a result here.
    autotune = False
    cudnn_deterministic = False
    cudnn_fast_batch_normalization = False
    lazy_grad_sum = False
    use_cudnn = "auto"
    use_cudnn_tensor_core = "auto"
    use_ideep = "never"
    use_static_graph = True
    warn_nondeterministic = False


class global_config(_Unguarded):
    """The settings of every thread that has not overridden them in `config`.

    Attributes:
        debug: Check the results of each function for NaN.
        dtype: The dtype of new parameters, or `mixed16`.
        enable_backprop: Record the graph that `backward` and `grad` need.
        in_recomputing: Set while `F.forget` repeats a call, when statistics must not move again.
        keep_graph_on_report: Report Variables with their graph, which then outlives the step.
        max_load_bytes: The most array data that one load reads from a file.
        train: Training mode, as dropout and batch normalisation see it.
        type_check: Call `check_type_forward` of users' functions.

    Users may add settings of their own by assigning them.
    """

    debug: bool = False
    dtype: DTypeLike = numpy.dtype(numpy.float32)
    enable_backprop: bool = True
    in_recomputing: bool = False
    keep_graph_on_report: bool = False
    max_load_bytes: float = 4 << 30
    train: bool = True
    type_check: bool = True


class LocalConfig(threading.local, global_config):
    """This thread's settings. What is not set here is inherited from `global_config`."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: object) -> None: ...


config = LocalConfig()


@contextlib.contextmanager
def using_config(name: str, value: object, config: Any = config) -> Iterator[None]:
    """Override one setting inside a `with` block.

    Args:
        name: An attribute of `global_config`, such as "train", or a setting of your own.
        value: The value inside the block.
        config: The settings to change. The default affects only this thread.

    >>> with using_config("train", False):
    ...     config.train
    False
    """
    overrides = vars(config)
    was_set, previous = name in overrides, overrides.get(name)
    setattr(config, name, value)
    try:
        yield
    finally:
        if was_set:
            setattr(config, name, previous)
        elif name in overrides:
            delattr(config, name)


def no_backprop_mode() -> contextlib.AbstractContextManager[None]:
    """Return a context in which functions record no graph, which saves memory and time.

    >>> x = ct.Variable(numpy.ones(2))
    >>> with no_backprop_mode():
    ...     y = x * 2
    >>> y.creator is None
    True
    """
    return using_config("enable_backprop", False)


def force_backprop_mode() -> contextlib.AbstractContextManager[None]:
    """Return a context in which functions record a graph, even inside `no_backprop_mode`."""
    return using_config("enable_backprop", True)


def is_debug() -> bool:
    """Whether this thread is in debug mode."""
    return config.debug


def set_debug(debug: bool) -> None:
    """Set `config.debug` to `debug`. In debug mode, a function that makes a NaN raises."""
    config.debug = debug


def get_dtype(
    dtype: DTypeLike | None = None, map_mixed16: DTypeLike | None = None
) -> numpy.dtype[Any]:
    """Resolve a dtype argument against the settings.

    Args:
        dtype: A dtype, `mixed16`, or None for `config.dtype`.
        map_mixed16: The dtype that `mixed16` stands for. The default is float16.

    Returns:
        A `numpy.dtype`.
    """
    dtype = config.dtype if dtype is None else dtype
    if dtype is mixed16:
        dtype = numpy.float16 if map_mixed16 is None else map_mixed16
    return numpy.dtype(dtype)
