"""`mxnet.autograd.Function`: a function with a user-defined gradient."""

from typing import Any

from catenary._src.autograd.function import Function as OldStyle
from catenary._src.base.arrays import Array, get_array_module
from catenary.compat._mxnet import modes
from catenary.compat._mxnet.base import MXNetError
from catenary.compat._mxnet.ndarray import NDArray, from_array, run


class Function:
    """A custom function: subclasses define `forward` and `backward`. First derivatives only."""

    saved_tensors: tuple[NDArray, ...] = ()
    _is_used = False

    def save_for_backward(self, *args: NDArray) -> None:
        self.saved_tensors = args

    def forward(self, *inputs: NDArray) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def backward(self, *output_grads: NDArray) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define backward")

    def __call__(self, *inputs: NDArray) -> Any:
        if self._is_used:  # a second call would overwrite what the first saved
            raise MXNetError(f"a {type(self).__name__} can be called once: make one for each call")
        self._is_used = True
        outputs = run(_Adapter(self), *inputs)
        return tuple(outputs) if isinstance(outputs, list) else outputs


class _Adapter(OldStyle):
    """Adapts a `Function` to catenary's graph. User methods get copies, which they may modify."""

    def __init__(self, function: Function) -> None:
        self._function, self._is_training = function, modes.is_training()

    @property
    def label(self) -> str:
        return type(self._function).__name__

    def _call(self, method: Any, arrays: Any) -> tuple[Array, ...]:
        with modes.pause(self._is_training):
            results = method(*[from_array(array.copy()) for array in arrays])
        return tuple(x.asnumpy() for x in ([results] if isinstance(results, NDArray) else results))

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        outputs = self._call(self._function.forward, inputs)
        self.retain_outputs(range(len(outputs)))
        return outputs

    def backward(self, inputs: tuple[Array, ...], grad_outputs: tuple[Array, ...]) -> Any:
        pairs = zip(grad_outputs, self.output_data, strict=True)
        seeds = [get_array_module(y).zeros_like(y) if g is None else g for g, y in pairs]
        return self._call(self._function.backward, seeds)
