"""The neural-network functions of `mxnet.nd`. Images have their channels on axis 1."""

from typing import Any

import numpy

import catenary.functions as F
from catenary._src.autograd.families import Fixed
from catenary._src.autograd.variable import Variable, as_variable
from catenary._src.base.arrays import Shape
from catenary._src.base.config import config, using_config
from catenary._src.exports import unsupported_names
from catenary._src.functions.math.casting import widened
from catenary._src.functions.nn.batch_normalization import normalize_batch
from catenary._src.functions.reductions.safe_scaling import largest_magnitude
from catenary.compat._mxnet.base import MXNetError, choose
from catenary.compat._mxnet.ndarray import operator
from catenary.compat._mxnet.shapes import pick, take

_ACTIVATIONS = {
    "relu": F.relu,
    "sigmoid": F.sigmoid,
    "tanh": F.tanh,
    "softrelu": F.softplus,
    "softsign": lambda x: x / (1 + abs(x)),
}


def _require_rows(weight: Variable, name: str, count: int | None) -> None:
    if count is not None and len(weight) != count:
        raise MXNetError(f"{name} is {count}, but the weight has the shape {weight.shape}")


def _require_channels_first(layout: str | None) -> None:
    if layout is not None and not layout.startswith("NC"):
        raise MXNetError(unsupported_names.message(f"the layout {layout}"))


def _require_filters(weight: Variable, kernel: Shape | None, layout: str | None) -> None:
    _require_channels_first(layout)
    if kernel is not None and tuple(kernel) != weight.shape[2:]:
        raise MXNetError(f"kernel is {kernel}, but the weight has the shape {weight.shape}")


@operator("Activation")
def activation(data: Variable, act_type: str) -> Variable:
    return choose(_ACTIVATIONS, "act_type", act_type)(data)


@operator("LeakyReLU")
def leaky_relu(
    data: Variable, gamma: Variable | None = None, act_type: str = "leaky", slope: float = 0.25
) -> Variable:
    def with_slopes() -> Variable:
        if gamma is None:
            raise MXNetError("prelu needs its slopes, gamma")
        return F.prelu(data, gamma.reshape(()) if gamma.size == 1 else gamma)

    functions = {
        "prelu": with_slopes,
        "leaky": lambda: F.leaky_relu(data, slope),
        "elu": lambda: F.elu(data, slope),
        "selu": lambda: F.selu(data),
        "gelu": lambda: F.gelu(data),
    }
    return choose(functions, "act_type", act_type)()


@operator("softmax")
def softmax(data: Variable, axis: int = -1, temperature: float | None = None) -> Variable:
    return F.softmax(data if temperature is None else data / temperature, axis)


@operator("log_softmax")
def log_softmax(data: Variable, axis: int = -1, temperature: float | None = None) -> Variable:
    return F.log_softmax(data if temperature is None else data / temperature, axis)


@operator("softmax_cross_entropy")
def softmax_cross_entropy(data: Variable, label: Variable) -> Variable:
    """Compute the cross-entropy, summed over the batch."""
    return -F.sum(pick(F.log_softmax(data, -1), label))


@operator("FullyConnected")
def fully_connected(
    data: Variable,
    weight: Variable,
    bias: Variable | None = None,
    num_hidden: int | None = None,
    no_bias: bool = False,
    flatten: bool = True,
) -> Variable:
    _require_rows(weight, "num_hidden", num_hidden)
    return F.linear(data, weight, None if no_bias else bias, 1 if flatten else data.ndim - 1 or 1)


@operator("Embedding")
def embedding(
    data: Variable,
    weight: Variable,
    input_dim: int | None = None,
    output_dim: int | None = None,
    dtype: Any = None,
) -> Variable:
    """Look up rows of `weight`. Out-of-range indices are clipped to the first or last row."""
    _require_rows(weight, "input_dim", input_dim)
    if output_dim not in (None, weight.shape[1]) or dtype not in (None, weight.dtype):
        raise MXNetError(f"Embedding: the weight is {weight.dtype} of shape {weight.shape}")
    return take(weight, data)


@operator("Convolution")
def convolution(
    data: Variable,
    weight: Variable,
    bias: Variable | None = None,
    kernel: Shape | None = None,
    stride: Any = None,
    dilate: Any = None,
    pad: Any = None,
    num_filter: int | None = None,
    num_group: int = 1,
    no_bias: bool = False,
    layout: str | None = None,
) -> Variable:
    _require_filters(weight, kernel, layout)
    _require_rows(weight, "num_filter", num_filter)
    bias = None if no_bias else bias
    return F.convolution_nd(
        data, weight, bias, stride or 1, pad or 0, False, dilate or 1, num_group
    )


@operator("Deconvolution")
def deconvolution(
    data: Variable,
    weight: Variable,
    bias: Variable | None = None,
    kernel: Shape | None = None,
    stride: Any = None,
    dilate: Any = None,
    pad: Any = None,
    adj: Any = None,
    num_filter: int | None = None,
    num_group: int = 1,
    no_bias: bool = True,
    layout: str | None = None,
) -> Variable:
    """Apply a transposed convolution. `adj` adds output size at the end of each spatial axis."""
    _require_filters(weight, kernel, layout)
    if num_filter not in (None, weight.shape[1] * num_group):
        raise MXNetError(f"num_filter is {num_filter}, but the weight has shape {weight.shape}")
    stride, dilate, pad = stride or 1, dilate or 1, pad or 0
    inner, reach = (numpy.array(x.shape[2:]) - 1 for x in (data, weight))
    size = inner * stride + reach * dilate + 1 - numpy.multiply(2, pad) + (adj or 0)
    bias = None if no_bias else bias
    return F.deconvolution_nd(data, weight, bias, stride, pad, size.tolist(), dilate, num_group)


@operator("UpSampling")
def upsampling(data: Variable, scale: int, sample_type: str) -> Variable:
    choose({"nearest": None}, "sample_type", sample_type)
    return F.repeat(F.repeat(data, scale, 2), scale, 3)


@operator("Pooling")
def pooling(
    data: Variable,
    kernel: Any = None,
    pool_type: str = "max",
    global_pool: bool = False,
    pooling_convention: str = "valid",
    stride: Any = None,
    pad: Any = None,
    count_include_pad: bool | None = None,
    layout: str | None = None,
) -> Variable:
    _require_channels_first(layout)
    whole = choose({"max": F.max, "avg": F.mean, "sum": F.sum}, "pool_type", pool_type)
    covers_all = choose({"valid": False, "full": True}, "pooling_convention", pooling_convention)
    rank = data.ndim - 2
    if global_pool and pool_type != "max":
        return whole(data, tuple(range(2, data.ndim)), keepdims=True)
    if global_pool:
        return F.max_pooling_nd(data, data.shape[2:])
    kernel, stride, pad = (
        tuple(numpy.broadcast_to(x, rank).tolist()) for x in (kernel, stride or 1, pad or 0)
    )
    if pool_type == "max":
        return F.max_pooling_nd(data, kernel, stride, pad, covers_all)

    geometry = zip(data.shape[2:], kernel, stride, pad, strict=True)
    beyond = [(0, (k - n - 2 * p) % s if covers_all else 0) for n, k, s, p in geometry]

    def means(x: Variable, fill: float) -> Variable:
        x = F.pad(x, [(0, 0), (0, 0), *((p, p) for p in pad)], "constant", constant_values=fill)
        return F.average_pooling_nd(F.pad(x, [(0, 0), (0, 0), *beyond], "constant"), kernel, stride)

    if pool_type == "sum":
        return means(data, 0) * int(numpy.prod(kernel))
    ones = as_variable(data.xp.ones((1, 1, *data.shape[2:]), data.dtype))
    filled = means(ones, count_include_pad is not False).array
    return means(data, 0) / data.xp.where(filled == 0, 1, filled)


@operator("Dropout")
def dropout(data: Variable, p: float = 0.5, mode: str = "training", axes: Shape = ()) -> Variable:
    """Apply dropout, with one mask shared along `axes`."""
    is_on = choose({"training": config.train, "always": True}, "mode", mode)
    shape = [1 if i in axes or i - data.ndim in axes else n for i, n in enumerate(data.shape)]
    with using_config("train", is_on):
        return data * F.dropout(data.xp.ones(shape, data.dtype), p)


@operator("BatchNorm")
def batch_norm(
    data: Variable,
    gamma: Variable,
    beta: Variable,
    moving_mean: Variable,
    moving_var: Variable,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    axis: int = 1,
) -> Variable:
    """Apply batch normalization. Training updates the moving mean and biased variance in place."""
    others = tuple(i for i in range(data.ndim) if i != axis % data.ndim)
    scale = gamma * 0 + 1 if fix_gamma else gamma
    if use_global_stats or not config.train:
        mean, variance = moving_mean.array.copy(), moving_var.array.copy()
        return F.fixed_batch_normalization(data, scale, beta, mean, variance, eps, others)
    running = moving_mean.array, moving_var.array
    return normalize_batch(data, scale, beta, eps, *running, momentum, others, ddof=0)


@operator("LayerNorm")
def layer_norm(
    data: Variable, gamma: Variable, beta: Variable, axis: int = -1, eps: float = 1e-5
) -> Variable:
    rows = F.swapaxes(data, axis, -1)
    normalised = F.layer_normalization(rows.reshape(-1, rows.shape[-1]), gamma, beta, eps)
    return F.swapaxes(normalised.reshape(rows.shape), axis, -1)


@operator("InstanceNorm")
def instance_norm(data: Variable, gamma: Variable, beta: Variable, eps: float = 1e-3) -> Variable:
    return F.group_normalization(data, data.shape[1], gamma, beta, eps)


@operator("L2Normalization")
def l2_normalization(data: Variable, eps: float = 1e-10, mode: str = "instance") -> Variable:
    later = tuple(range(1, data.ndim))
    axes = choose({"instance": later, "channel": (1,), "spatial": later[1:]}, "mode", mode)
    wide, floor = widened(data), eps**0.5
    scale = Fixed(lambda x: largest_magnitude(x, axes).clip(floor))(wide)  # squares may overflow
    z = wide / scale
    y = z * F.rsqrt(F.sum(z * z, axes, keepdims=True) + F.square(floor / scale))
    return F.cast(y, data.dtype)
