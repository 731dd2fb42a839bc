"""Gluon's `Parameter`, whose shape may be deferred until the first input, and `ParameterDict`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from catenary._src.autograd.internals import array_to_overwrite
from catenary._src.base.arrays import Shape
from catenary._src.base.tracing_hooks import tracing
from catenary._src.io.protocol.casting import LossyCastError, cast_values
from catenary.compat._mxnet import creation, files, initializer, modes
from catenary.compat._mxnet.base import Context, MXNetError, cpu, require_cpu
from catenary.compat._mxnet.ndarray import NDArray

__all__ = ["Constant", "DeferredInitializationError", "Parameter", "ParameterDict"]


class DeferredInitializationError(MXNetError):
    """A parameter's shape is not known yet."""


class Parameter(tracing.StateOwner):
    """A named weight of a Block. A 0 in `shape` is a length that is not known yet."""

    _dynamic_scalars = True

    def __init__(
        self,
        name: str,
        grad_req: str = "write",
        shape: Any = None,
        dtype: Any = numpy.float32,
        lr_mult: float = 1.0,
        wd_mult: float = 1.0,
        init: Any = None,
        allow_deferred_init: bool = False,
        differentiable: bool = True,
    ) -> None:
        self.name, self.dtype, self.init = name, dtype, init
        self.lr_mult, self.wd_mult = lr_mult, wd_mult
        self._data: NDArray | None = None
        self._fill: Any = None  # set by `initialize`, and called once the shape is known
        self._shape: Any = (shape,) if isinstance(shape, int) else shape and tuple(shape)
        self._may_wait, self._differentiable = allow_deferred_init, differentiable
        self.grad_req = grad_req

    def __repr__(self) -> str:
        return f"Parameter {self.name} (shape={self.shape}, dtype={numpy.dtype(self.dtype)})"

    @property
    def grad_req(self) -> str:
        return self._grad_req

    @grad_req.setter
    def grad_req(self, request: str) -> None:
        self._grad_req = request if self._differentiable else "null"
        if self._data is not None:
            self._data.attach_grad(self._grad_req)

    @property
    def shape(self) -> Any:
        return self._shape

    @shape.setter
    def shape(self, shape: Shape) -> None:
        self._check_fits(shape)
        self._shape = tuple(shape)

    def _merge_shape(self, shape: Shape) -> None:
        """Fill in unknown lengths from `shape`, in which 0 means that the length is unknown too."""
        known = self._shape if self._shape and len(self._shape) == len(shape) else shape
        self.shape = tuple(a or b for a, b in zip(shape, known, strict=True))

    def _check_fits(self, shape: Shape) -> None:
        known = self._shape or (0,) * len(shape)
        if len(known) != len(shape) or any(0 < a != b for a, b in zip(known, shape, strict=True)):
            raise MXNetError(f"{self.name} has the shape {self._shape}, not {tuple(shape)}")

    @property
    def _is_shaped(self) -> bool:
        return self._shape is not None and all(n > 0 for n in self._shape)

    def initialize(
        self,
        init: Any = None,
        ctx: Any = None,
        default_init: Any = None,
        force_reinit: bool = False,
    ) -> None:
        """Initialize the array now, or as soon as its shape is known.

        The initializer is `init`, or else the parameter's own, or else `default_init`. Only
        `default_init` treats names such as 'bias' and 'gamma' specially.
        """
        require_cpu(ctx)
        if self._data is not None and not force_reinit:
            warnings.warn(
                f"{self.name} is already initialised: pass force_reinit=True", stacklevel=2
            )
            return
        if not self._is_shaped and not self._may_wait:
            raise ValueError(f"{self.name} cannot be initialised with the shape {self._shape}")
        own = self.init if init is None else init
        default = initializer.create(default_init or initializer.Uniform())
        self._fill = default if own is None else initializer.create(own)._init_weight
        self._data = None
        self._finish()

    def _finish(self) -> None:
        if self._data is None and self._fill is not None and self._is_shaped:
            tracing.abandon()
            data = creation.zeros(self._shape, dtype=self.dtype)
            with modes.pause():
                self._fill(self.name, data)
            self._adopt(data)

    def _adopt(self, data: NDArray) -> None:
        data.attach_grad(self._grad_req)
        self._data, self._shape, self._fill = data, data.shape, None

    def data(self, ctx: Any = None) -> NDArray:
        require_cpu(ctx)
        self._finish()
        if self._data is not None:
            return self._data
        if self._fill is not None:
            raise DeferredInitializationError(
                f"{self.name} has the shape {self._shape} until its block has been given an input"
            )
        raise RuntimeError(f"{self.name} is not initialised: call initialize() on its block")

    def grad(self, ctx: Any = None) -> NDArray:
        gradient = self.data(ctx).grad
        if self._grad_req == "null" or gradient is None:
            raise RuntimeError(f"{self.name} has no gradient, since its grad_req is 'null'")
        return gradient

    def list_data(self) -> list[NDArray]:
        return [self.data()]

    def list_grad(self) -> list[NDArray]:
        return [self.grad()]

    def list_ctx(self) -> list[Context]:
        return [cpu()]

    def reset_ctx(self, ctx: Any) -> None:
        require_cpu(ctx)

    def set_data(self, data: Any) -> None:
        data = creation.array(data, dtype=self.dtype)
        self._check_fits(data.shape)
        if self._data is None:
            tracing.abandon()
            self._adopt(data)
        else:
            array_to_overwrite(self._data._variable)[...] = data._variable.array

    def zero_grad(self) -> None:
        if self._data is not None and self._grad_req != "null":
            self.grad()._variable.array[...] = 0

    def cast(self, dtype: Any) -> None:
        self.dtype = dtype
        if self._data is not None:
            self._adopt(creation.array(self._data, dtype=dtype))


class Constant(Parameter):
    """A parameter with a fixed value and no gradient."""

    def __init__(self, name: str, value: Any) -> None:
        self.value = value = creation.array(value)
        init = initializer.Constant(value)
        super().__init__(name, "null", value.shape, value.dtype, init=init, differentiable=False)


class ParameterDict(tracing.StateOwner):
    """Parameters by full name: `prefix` plus a name. `get` reuses the parameters in `shared`."""

    def __init__(self, prefix: str = "", shared: ParameterDict | None = None) -> None:
        self.prefix, self._shared = prefix, shared
        self._params: dict[str, Parameter] = {}

    def __getitem__(self, name: str) -> Parameter:
        return self._params[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __repr__(self) -> str:
        return "\n".join([f"{self.prefix} (", *(f"  {p}" for p in self.values()), ")"]).lstrip()

    def keys(self) -> Any:
        return self._params.keys()

    def values(self) -> Any:
        return self._params.values()

    def items(self) -> Any:
        return self._params.items()

    def _find(self, name: str) -> Parameter | None:
        if name not in self._params and self._shared is not None and name in self._shared._params:
            self._params[name] = self._shared[name]
        return self._params.get(name)

    def get(self, name: str, **kwargs: Any) -> Parameter:
        """Return the parameter `prefix + name`, creating it with `kwargs` if it does not exist."""
        name = self.prefix + name
        found = self._find(name)
        if found is None:
            found = self._params[name] = Parameter(name, **kwargs)
        elif (shape := kwargs.get("shape")) is not None:
            found._merge_shape((shape,) if isinstance(shape, int) else shape)
        return found

    def get_constant(self, name: str, value: Any = None) -> Parameter:
        name = self.prefix + name
        if self._find(name) is None:
            if value is None:
                raise KeyError(f"there is no constant {name}: give its value")
            self._params[name] = Constant(name, value)
        return self._params[name]

    def update(self, other: Any) -> None:
        for name, parameter in other.items():
            if self._params.setdefault(name, parameter) is not parameter:
                raise ValueError(f"two different parameters have the name {name}")

    def initialize(
        self, init: Any = None, ctx: Any = None, verbose: bool = False, force_reinit: bool = False
    ) -> None:
        for parameter in self.values():
            parameter.initialize(None, ctx, init, force_reinit)
            if verbose:
                print(f"initialised {parameter}")

    def zero_grad(self) -> None:
        for parameter in self.values():
            parameter.zero_grad()

    def reset_ctx(self, ctx: Any) -> None:
        require_cpu(ctx)

    def setattr(self, name: str, value: Any) -> None:
        for parameter in self.values():
            setattr(parameter, name, value)

    def save(self, filename: str | os.PathLike[str], strip_prefix: str = "") -> None:
        for name in self:
            if not name.startswith(strip_prefix):
                raise ValueError(f"{name} does not start with the prefix {strip_prefix!r}")
        files.save(
            filename, {name.removeprefix(strip_prefix): p.data() for name, p in self.items()}
        )

    def load(
        self,
        filename: str | os.PathLike[str],
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
    ) -> None:
        require_cpu(ctx)
        saved = {restore_prefix + name: x for name, x in read_named(filename).items()}
        assign_all(self._params, saved, filename, allow_missing, ignore_extra)


def read_named(filename: str | os.PathLike[str]) -> dict[str, NDArray]:
    """Load a file's arrays by name, dropping the 'arg:' and 'aux:' tags of `export` and Module."""
    saved = files.load(filename)
    if saved and not isinstance(saved, dict):
        raise MXNetError(f"the arrays in {filename} have no names")
    named = {n[4:] if n.startswith(("arg:", "aux:")) else n: x for n, x in dict(saved).items()}
    if len(named) < len(saved):
        raise MXNetError(f"{filename} has one name twice, under the tags arg: and aux:, or none")
    return named


def assign_all(
    parameters: Mapping[str, Parameter],
    saved: Mapping[str, NDArray],
    filename: str | os.PathLike[str],
    allow_missing: bool,
    ignore_extra: bool,
    cast_dtype: bool = False,
) -> None:
    """Assign each parameter its saved array. On any mismatch, raise before changing anything."""
    pairs = [(parameters[name], array) for name, array in saved.items() if name in parameters]
    covered = {parameter for parameter, _ in pairs}
    problems = [
        *(
            f"{n} is missing"
            for n, p in parameters.items()
            if p not in covered and not allow_missing
        ),
        *(f"{n} is not in the block" for n in saved if n not in parameters and not ignore_extra),
    ]
    if not pairs and not problems and (saved or parameters):
        problems.append(f"none of its names, such as {list(saved)[:3]}, is in the block")
    values: dict[Parameter, tuple[str, Any]] = {}
    for name in filter(parameters.__contains__, saved):
        parameter, array = parameters[name], saved[name].asnumpy()
        try:
            parameter._check_fits(array.shape)
        except MXNetError as error:
            problems.append(str(error))
        if not cast_dtype and numpy.dtype(parameter.dtype) != array.dtype:
            problems.append(f"{parameter.name} is saved as {array.dtype}")
            continue
        try:
            array = cast_values(array, numpy.dtype(parameter.dtype))
        except LossyCastError as problem:
            problems.append(f"{name} {problem}")
            continue
        first, other = values.setdefault(parameter, (name, array))
        if other.shape != array.shape:
            problems.append(f"{parameter.name} is saved with two shapes")
        elif other is not array and not numpy.array_equal(other, array, equal_nan=True):
            problems.append(f"{first} and {name} differ, but are one parameter in the block")
    if problems:
        raise MXNetError(f"nothing was loaded from {os.fspath(filename)}: {'; '.join(problems)}")
    for parameter, array in pairs:
        parameter.set_data(array)
