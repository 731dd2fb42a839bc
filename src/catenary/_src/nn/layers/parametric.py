"""Small layers that wrap one function together with its parameters, such as `Bias` and `PReLU`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, is_array
from catenary._src.functions.array.shape import identity
from catenary._src.functions.nn.activation import relu, sigmoid
from catenary._src.functions.nn.affine import bias, bilinear, scale
from catenary._src.functions.nn.rectifiers import maxout, prelu, swish
from catenary._src.nn import parameter as _parameter
from catenary._src.nn.containers import Chain
from catenary._src.nn.initializers.fixed import Zero, as_initializer
from catenary._src.nn.initializers.random import LeCunNormal
from catenary._src.nn.layers.connections import Linear
from catenary._src.nn.link import Link

_Shape = int | Sequence[int]


def _operands(link: Link, name: str, xs: tuple[Variable | Array, ...]) -> tuple[Any, ...]:
    """Return the two operands: the input, and the parameter `name` or else a second input."""
    own = (getattr(link, name),) if hasattr(link, name) else ()
    if len(xs) + len(own) != 2:
        wanted = f"one input, since it has its own {name}" if own else f"two inputs, x and {name}"
        raise ValueError(f"{type(link).__name__} takes {wanted}, but was given {len(xs)}")
    return xs + own


class Bias(Link):
    """A layer that adds an offset, `x + b`, through `F.bias`.

    The offset is a learned parameter if `shape` is given, and otherwise the second argument of each
    call.

    Args:
        axis: The axis of the input that the first axis of the offset is aligned with.
        shape: The shape of the parameter `b`, which starts at 0. With None there is no parameter.

    Example:
        >>> Bias()(numpy.zeros((1, 2), "f"), numpy.array([1, 2], "f")).array
        array([[1., 2.]], dtype=float32)
    """

    def __init__(self, axis: int = 1, shape: _Shape | None = None) -> None:
        super().__init__()
        self.axis = axis
        if shape is not None:
            with self.init_scope():
                self.b = _parameter.Parameter(0, shape)

    def forward(self, *xs: Variable | Array) -> Variable:
        """Add the offset.

        Args:
            xs: The input `x`, followed by the offset if the link has no parameter `b`.

        Returns:
            The sum, with the shape of `x`.
        """
        x, b = _operands(self, "b", xs)
        return bias(x, b, self.axis)


class Scale(Chain):
    """A layer that multiplies by a factor, `x * W`, through `F.scale`, and may add an offset.

    The factor is a learned parameter if `W_shape` is given, and otherwise the second argument of
    each call.

    Args:
        axis: The axis of the input that the first axis of the factor is aligned with.
        W_shape: The shape of the parameter `W`, which starts at 1. With None there is no `W`.
        bias_term: Add a learned offset, held by a `Bias` child named `bias`.
        bias_shape: The shape of the offset if `W_shape` is None. Otherwise the offset has the shape
            `W_shape`.
    """

    def __init__(
        self,
        axis: int = 1,
        W_shape: _Shape | None = None,
        bias_term: bool = False,
        bias_shape: _Shape | None = None,
    ) -> None:
        super().__init__()
        self.axis = axis
        if bias_term and W_shape is None and bias_shape is None:
            raise ValueError("Scale: bias_term needs W_shape or bias_shape")
        with self.init_scope():
            if W_shape is not None:
                self.W = _parameter.Parameter(1, W_shape)
            if bias_term:
                self.bias = Bias(axis, bias_shape if W_shape is None else W_shape)

    def forward(self, *xs: Variable | Array) -> Variable:
        """Multiply by the factor, and add the offset if there is one.

        Args:
            xs: The input `x`, followed by the factor if the link has no parameter `W`.

        Returns:
            The result, with the shape of `x`.
        """
        x, W = _operands(self, "W", xs)
        y = scale(x, W, self.axis)
        return self.bias(y) if hasattr(self, "bias") else y


class Bilinear(Link):
    """A bilinear layer: `einsum("ij,ik,jkl->il", e1, e2, W) + e1 @ V1 + e2 @ V2 + b`.

    Args:
        left_size: The number of features of the first input, `e1`.
        right_size: The number of features of the second input, `e2`.
        out_size: The number of output features.
        nobias: Omit `V1`, `V2` and `b`.
        initialW: An initializer, a number or an array for `W`. The default is
            `ct.initializers.LeCunNormal`.
        initial_bias: A tuple of three such values, for `V1`, `V2` and `b`. By default `V1` and `V2`
            are initialised like `W`'s default, and `b` is 0.

    Attributes:
        W: The bilinear weights, of shape `(left_size, right_size, out_size)`.
        V1: The linear weights of `e1`, of shape `(left_size, out_size)`.
        V2: The linear weights of `e2`, of shape `(right_size, out_size)`.
        b: The bias, of shape `(out_size,)`.
    """

    def __init__(
        self,
        left_size: int,
        right_size: int,
        out_size: int,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: tuple[Any, Any, Any] | None = None,
    ) -> None:
        super().__init__()
        self.in_sizes, self.nobias = (left_size, right_size), nobias

        def parameter(initial: Any, *shape: int) -> _parameter.Parameter:
            return _parameter.Parameter(as_initializer(initial, LeCunNormal()), shape)

        with self.init_scope():
            self.W = parameter(initialW, left_size, right_size, out_size)
            if not nobias:
                initials = (None, None, Zero()) if initial_bias is None else initial_bias
                if not isinstance(initials, tuple) or len(initials) != 3:
                    raise ValueError("Bilinear: initial_bias must be None, or a tuple (V1, V2, b)")
                self.V1 = parameter(initials[0], left_size, out_size)
                self.V2 = parameter(initials[1], right_size, out_size)
                self.b = parameter(initials[2], out_size)

    def forward(self, e1: Variable | Array, e2: Variable | Array) -> Variable:
        """Apply `F.bilinear` to a batch of pairs.

        Args:
            e1: The first inputs, of shape `(batch, left_size)`.
            e2: The second inputs, of shape `(batch, right_size)`.

        Returns:
            The output, of shape `(batch, out_size)`.
        """
        return bilinear(e1, e2, self.W, *(() if self.nobias else (self.V1, self.V2, self.b)))


class Maxout(Chain):
    """A maxout layer: each output is the maximum of `pool_size` linear functions of the input.

    The layer applies a `Linear` child named `linear`, and then `F.maxout`.

    Args:
        in_size: The number of input features, or None to infer it from the first input.
        out_size: The number of output features.
        pool_size: The number of linear functions for each output.
        initialW: An initializer, a number, or an array of shape `(out_size, pool_size, in_size)`.
            The default is `ct.initializers.LeCunNormal`.
        initial_bias: An initializer, a number, or an array of shape `(out_size, pool_size)`. With
            None there is no bias.
    """

    def __init__(
        self,
        in_size: int | None,
        out_size: int,
        pool_size: int,
        initialW: Any = None,
        initial_bias: Any = 0,
    ) -> None:
        super().__init__()
        self.out_size, self.pool_size = out_size, pool_size
        if is_array(initialW) and initialW.ndim == 3:
            initialW = initialW.reshape(-1, initialW.shape[2])
        if is_array(initial_bias) and initial_bias.ndim == 2:
            initial_bias = initial_bias.ravel()
        with self.init_scope():
            self.linear = Linear(
                in_size, out_size * pool_size, initial_bias is None, initialW, initial_bias
            )

    def forward(self, x: Variable | Array) -> Variable:
        """Return the output, of shape `(batch, out_size)`, for `x` of shape `(batch, in_size)`."""
        return maxout(self.linear(x), self.pool_size)


class PReLU(Link):
    """A ReLU with learned slopes: `W * x` where `x` is negative, and `x` elsewhere.

    Args:
        shape: The shape of the slopes `W`, which must match the input's axes from axis 1 on. Use
            `()` for one shared slope, or `(channels,)` for a slope per channel.
        init: An initializer, a number or an array for `W`.

    Example:
        >>> PReLU()(numpy.array([[-4, 4]], "f")).array
        array([[-1.,  4.]], dtype=float32)
    """

    def __init__(self, shape: _Shape = (), init: Any = 0.25) -> None:
        super().__init__()
        with self.init_scope():
            self.W = _parameter.Parameter(init, shape)

    def forward(self, x: Variable | Array) -> Variable:
        """Return `F.prelu` of `x` with the learned slopes. The result has the shape of `x`."""
        return prelu(x, self.W)


class Swish(Link):
    """The Swish activation with a learned `beta`: `x * sigmoid(beta * x)`.

    Args:
        beta_shape: The shape of `beta`, which must match the input's axes from axis 1 on. With None
            it is `x.shape[1:]` of the first input.
        beta_init: An initializer, a number or an array for `beta`.
    """

    def __init__(self, beta_shape: _Shape | None, beta_init: Any = 1.0) -> None:
        super().__init__()
        with self.init_scope():
            self.beta = _parameter.Parameter(beta_init, beta_shape)

    def forward(self, x: Variable | Array) -> Variable:
        """Return `F.swish` of `x` with the learned `beta`. The result has the shape of `x`."""
        if self.beta.array is None:
            self.beta.initialize(x.shape[1:])
        return swish(x, self.beta)


class Highway(Chain):
    """A highway layer (Srivastava, Greff and Schmidhuber 2015), which gates a skip connection.

    With `plain` and `transform` as `Linear` children:

        t = sigmoid(transform(x))
        y = t * activate(plain(x)) + (1 - t) * x

    Args:
        in_out_size: The number of features of both the input and the output.
        nobias: Omit both biases.
        activate: The activation function.
        init_Wh: An initializer, a number or an array for the weights of `plain`. The default is
            `ct.initializers.LeCunNormal`.
        init_Wt: Like `init_Wh`, for the weights of `transform`.
        init_bh: An initializer, a number or an array for the bias of `plain`. The default is 0.
        init_bt: Like `init_bh`, for the bias of `transform`. A negative value, such as the default,
            makes the new layer mostly pass `x` through.
    """

    def __init__(
        self,
        in_out_size: int,
        nobias: bool = False,
        activate: Callable[[Variable], Variable] = relu,
        init_Wh: Any = None,
        init_Wt: Any = None,
        init_bh: Any = None,
        init_bt: Any = -1,
    ) -> None:
        super().__init__()
        self.activate = activate
        with self.init_scope():
            self.plain = Linear(in_out_size, in_out_size, nobias, init_Wh, init_bh)
            self.transform = Linear(in_out_size, in_out_size, nobias, init_Wt, init_bt)

    def forward(self, x: Variable | Array) -> Variable:
        """Return the output for `x`. Both have the shape `(batch, in_out_size)`."""
        gate = self.transform(x)
        return self.activate(self.plain(x)) * sigmoid(gate) + x * sigmoid(-gate)


class Parameter(Link):
    """A link that holds a single parameter `W`, and returns it when called.

    `ct.Parameter` is a different class: the trainable Variable itself.

    Args:
        array: The value of `W`. The link uses this array itself, not a copy.
    """

    def __init__(self, array: Array) -> None:
        super().__init__()
        if not is_array(array):
            raise TypeError(f"Parameter takes an array, not {array.__class__.__name__}")
        with self.init_scope():
            self.W = _parameter.Parameter(array)
        self.W.grad = numpy.full_like(array, numpy.nan)

    def forward(self, volatile: Any = "off") -> Variable:
        """Return `W` as a new Variable. `volatile` is accepted for old programs, and ignored."""
        return identity(self.W)
