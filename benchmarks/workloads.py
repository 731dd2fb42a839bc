"""The training steps, described once for every library: layers, weights, data and settings."""

import dataclasses
import math
from collections.abc import Container
from typing import Literal, NamedTuple, Self

import numpy as np

ADAM_RATE = 1e-3
#: The libraries add Adam's epsilon at different points, so it is too small to matter.
ADAM_EPSILON = 1e-12
SGD_RATE = 0.1
MAX_NORM = 1.0
NOISE_MULTIPLIER = 1.1
GATE_CLIP = 2e-5
VISCOSITY = 0.01 / math.pi
PENALTY = 10.0
LEAK = 0.2
NORM_EPSILON = 1e-5


class Layer(NamedTuple):
    """A dense layer, or with a kernel a convolution. An activation follows all but the last.

    Attributes:
        pool: The stride of a 2 by 2 maximum after the activation, or 0 for none.
        normalises: Whether batch normalisation comes before the activation.
    """

    outputs: int
    kernel: int = 0
    stride: int = 1
    pad: int = 0
    pool: int = 0
    normalises: bool = False


@dataclasses.dataclass(frozen=True)
class Workload:
    """
    Attributes:
        task: The loss: cross-entropy, the residual of `u_t + u u_x = VISCOSITY u_(order)`, the
            next symbol of a sequence, a Wasserstein critic's with a gradient penalty, or the
            squared error at the end of a neural ODE.
        example: The shape of one example. For a sequence it is (steps, symbols).
        update: Adam after clipping by the global norm, plain SGD, or DP-SGD.
        rate: That of SGD. At the usual one, wider networks would amplify their rounding errors.
        loop: The iterations of the `scan` that the loss is written with, or 0 for a Python loop.
            For an ODE, they are classical Runge-Kutta steps over one unit of time.
        device: The number of a GPU, or -1 for the CPU.
    """

    task: Literal["classify", "pde", "sequence", "critic", "ode"]
    batch: int
    example: tuple[int, ...]
    layers: tuple[Layer, ...]
    activation: Literal["relu", "tanh", "leaky_relu", "gelu"] = "tanh"
    update: Literal["adam", "sgd", "private"] = "adam"
    rate: float = SGD_RATE
    order: int = 0
    loop: int = 0
    dtype: str = "float32"
    device: int = -1

    def but(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)

    def scaled(self, batch: float = 1, width: float = 1) -> Self:
        """With the batch and the hidden layers larger by these factors."""
        *hidden, last = self.layers
        hidden = [x._replace(outputs=max(1, round(x.outputs * width))) for x in hidden]
        return self.but(batch=max(1, round(self.batch * batch)), layers=(*hidden, last))

    def with_loop(self, length: int) -> Self:
        """With a `scan` of another length, if it has one."""
        if self.loop and self.task == "sequence":
            return self.but(loop=length, example=(length, self.example[1]))
        return self.but(loop=length) if self.loop else self

    @property
    def has_images(self) -> bool:
        return self.layers[0].kernel > 0

    def weight_shapes(self) -> list[tuple[int, ...]]:
        if self.task == "sequence":
            units, symbols = (layer.outputs for layer in self.layers)
            return [(4 * units, symbols + units), (symbols, units)]
        shapes, shape = [], self.example
        for outputs, kernel, stride, pad, pool, _ in self.layers:
            if kernel:
                shapes.append((outputs, shape[0], kernel, kernel))
                side = (shape[1] + 2 * pad - kernel) // stride + 1
                side = (side - 2) // pool + 1 if pool else side
                shape = (outputs, side, side)
            else:
                shapes.append((outputs, math.prod(shape)))
                shape = (outputs,)
        return shapes

    def weights(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The weight and the bias that each layer starts with, in every library."""
        random = np.random.default_rng(0)
        return [
            (
                random.normal(0, math.prod(shape[1:]) ** -0.5, shape).astype(self.dtype),
                random.normal(0, 0.1, shape[0]).astype(self.dtype),
            )
            for shape in self.weight_shapes()
        ]

    def data(self, number: int) -> tuple[np.ndarray, ...]:
        """The arguments of one step."""
        random = np.random.default_rng([1, number])
        if self.task == "pde":
            return tuple(random.uniform(-1, 1, (2, self.batch, 1)).astype(self.dtype))
        if self.task == "sequence":
            steps, symbols = self.example
            text = random.integers(symbols, size=(steps + 1, self.batch), dtype=np.int32)
            return np.eye(symbols, dtype=self.dtype)[text[:-1]], text[1:].ravel()
        if self.task == "ode":  # starts and targets
            return tuple(random.standard_normal((2, self.batch, *self.example), self.dtype))
        if self.task == "critic":  # real, generated, and mixed
            return tuple(random.standard_normal((3, self.batch, *self.example), self.dtype))
        labels = random.integers(self.layers[-1].outputs, size=self.batch, dtype=np.int32)
        return random.standard_normal((self.batch, *self.example), self.dtype), labels


def runge_kutta(slope, y, steps: int):
    """One of `steps` classical Runge-Kutta steps, on the arrays of any library."""
    a = slope(y)
    b = slope(y + a * (0.5 / steps))
    c = slope(y + b * (0.5 / steps))
    d = slope(y + c * (1 / steps))
    return y + (a + d + 2 * (b + c)) * (1 / (6 * steps))


def _dense(*widths: int) -> tuple[Layer, ...]:
    return tuple(map(Layer, widths))


def _threes(*widths: int, pooled: Container[int] = ()) -> tuple[Layer, ...]:
    """3 by 3 convolutions that keep the size, of which those numbered in `pooled` then halve it."""
    return tuple(Layer(n, 3, 1, 1, pool=2 * (i in pooled)) for i, n in enumerate(widths))


_IMAGE, _PHOTO = (1, 28, 28), (3, 32, 32)
# The network of Tramer and Boneh (2021) for private Fashion-MNIST.
_CNN = (Layer(16, 8, 2, 2, pool=1), Layer(32, 4, 2, pool=1), *_dense(32, 10))
_CRITIC = (Layer(32, 4, 2, 1), Layer(64, 4, 2, 1), Layer(1))

WORKLOADS = {
    "mlp": Workload("classify", 128, (784,), _dense(512, 512, 10), "relu"),
    "burgers": Workload("pde", 10_000, (2,), _dense(*[20] * 8, 1), order=2),
    "fourth_order": Workload("pde", 2048, (2,), _dense(*[64] * 4, 1), order=4),
    "lstm": Workload("sequence", 32, (32, 64), _dense(128, 64)),
    "wgan_gp": Workload("critic", 64, _IMAGE, _CRITIC, "leaky_relu"),
    "cnn": Workload("classify", 512, _IMAGE, _CNN, update="sgd"),
    "dp_mlp": Workload("classify", 256, (784,), _dense(256, 256, 10), "relu", "private"),
    "dp_cnn": Workload("classify", 512, _IMAGE, _CNN, update="private"),
    "ode": Workload("ode", 64, (8,), _dense(64, 8), loop=500),
    "long_lstm": Workload("sequence", 16, (1000, 32), _dense(64, 32), loop=1000),
}
_LENET = (Layer(6, 5, 1, 2, pool=2), Layer(16, 5, pool=2), *_dense(120, 84, 10))
_FIVES = (Layer(32, 5, 1, 2, pool=2), Layer(64, 5, 1, 2, pool=2), *_dense(256, 10))
_VGG = (*_threes(32, 32, 64, 64, pooled=(1, 3)), Layer(10))
_WIDE_VGG = (*_threes(64, 128, 128, 256, 256, pooled=(0, 2, 4)), Layer(10))
_NORMALISED = (
    *(Layer(n, 3, s, 1, normalises=True) for n, s in [(16, 1), (16, 1), (32, 2), (32, 1), (64, 2)]),
    Layer(10),
)
_SMALL_VGG = (*_threes(16, 32, 64, pooled=(0, 1, 2)), *_dense(64, 10))
_DEEP_CRITIC = (Layer(32, 3, 2, 1), Layer(32, 3, 1, 1), Layer(64, 3, 2, 1), Layer(1))

MODELS = {
    "deep_mlp": Workload("classify", 200, (300,), _dense(*[200] * 6, 10), "gelu"),
    "gelu_pde": Workload("pde", 4000, (2,), _dense(*[50] * 5, 1), "gelu", order=2),
    "wide_pde": Workload("pde", 1000, (2,), _dense(*[128] * 3, 1), order=3),
    "wide_lstm": Workload("sequence", 20, (50, 65), _dense(200, 65)),
    "deep_critic": Workload("critic", 32, _PHOTO, _DEEP_CRITIC, "leaky_relu"),
    "lenet": Workload("classify", 256, _IMAGE, _LENET, update="sgd"),
    "five_by_five": Workload("classify", 100, _IMAGE, _FIVES, "relu", "sgd", 0.01),
    "vgg": Workload("classify", 64, _PHOTO, _VGG, "relu", "sgd", 0.01),
    "wide_vgg": Workload("classify", 32, _PHOTO, _WIDE_VGG, "relu", "sgd", 0.003),
    "batch_norm": Workload("classify", 64, _PHOTO, _NORMALISED, "relu", "sgd", 0.003),
    "dp_deep_mlp": Workload("classify", 200, (300,), _dense(*[200] * 6, 10), "relu", "private"),
    "dp_vgg": Workload("classify", 128, _PHOTO, _SMALL_VGG, update="private"),
}
SUBJECTS = {
    "mlp": "A dense classifier",
    "burgers": "A PDE loss of order 2",
    "fourth_order": "A PDE loss of order 4",
    "lstm": "An LSTM, clipped at each time step",
    "wgan_gp": "A gradient penalty through convolutions",
    "cnn": "A small convolutional classifier",
    "dp_mlp": "DP-SGD on a dense classifier",
    "dp_cnn": "DP-SGD on the convolutional one",
    "ode": "A neural ODE of 500 steps, in a `scan`",
    "long_lstm": "An LSTM of 1,000 steps, in a `scan`",
}
