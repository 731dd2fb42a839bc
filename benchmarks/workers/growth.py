"""Steps whose size is one number, and their start-up and peak memory in catenary."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl

import catenary as ct
import catenary.functions as F
import catenary.links as L
from benchmarks.workers import timing

#: A model, its loss, and the loss's arguments.
Case = tuple[ct.Link, Callable[..., ct.Variable], tuple[np.ndarray, ...]]

#: The last of these calls is the second that runs natively.
FIRST_CALLS = 4


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _labels(classes: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(1).integers(classes, size=shape, dtype=np.int32)


def lstm(steps: int) -> Case:
    """A Python loop over `steps` time steps."""
    model = ct.ChainList(L.Linear(32 + 64, 4 * 64), L.Linear(64, 32))

    def loss(xs: np.ndarray, labels: np.ndarray) -> ct.Variable:
        cell = hidden = model.xp.zeros((16, 64), np.float32)
        outputs = []
        for x in xs:
            cell, hidden = F.lstm(cell, model[0](F.concat([x, hidden])))
            outputs.append(hidden)
        return F.softmax_cross_entropy(model[1](F.concat(outputs, 0)), labels)

    return model, loss, (_normal(steps, 16, 32), _labels(32, steps * 16))


def parameters(count: int) -> Case:
    """A residual network of narrow dense layers, which has `count` weights and biases."""
    model = ct.ChainList(*[L.Linear(16, 16) for _ in range(count // 2)])

    def loss(x: Any) -> ct.Variable:
        for layer in model:
            x = x + 0.1 * F.tanh(layer(x))
        return F.mean(x**2)

    return model, loss, (_normal(8, 16),)


def embedding(steps: int) -> Case:
    """A table of 25 MB that is read at each of `steps` time steps."""
    model = L.EmbedID(50_000, 128)

    def loss(words: np.ndarray) -> ct.Variable:
        return sum(F.sum(F.tanh(model(row))) for row in words)

    return model, loss, (_labels(50_000, steps, 16),)


class _Attention(ct.Chain):
    """A transformer layer with pre-normalisation, on the 8 sequences of 128 tokens in its rows."""

    def __init__(self, width: int) -> None:
        super().__init__()
        with self.init_scope():
            self.norms = ct.ChainList(L.LayerNormalization(width), L.LayerNormalization(width))
            self.qkv, self.mix = L.Linear(width, 3 * width), L.Linear(width, width)
            self.up, self.down = L.Linear(width, 4 * width), L.Linear(4 * width, width)

    def forward(self, x: ct.Variable) -> ct.Variable:
        q, k, v = F.transpose(
            self.qkv(self.norms[0](x)).reshape(8, 128, 3, -1, 64), (2, 0, 3, 1, 4)
        )
        weights = F.softmax(F.matmul(q, k, transb=True) / 8, axis=3)
        x = x + self.mix(F.transpose(F.matmul(weights, v), (0, 2, 1, 3)).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


def transformer(layers: int, apply: Callable[..., Any] = lambda layer, x: layer(x)) -> Case:
    """A language model with `layers` layers of 256 units."""
    model = ct.ChainList(
        L.EmbedID(1000, 256), *[_Attention(256) for _ in range(layers)], L.Linear(256, 1000)
    )

    def loss(words: np.ndarray, labels: np.ndarray) -> ct.Variable:
        embed, *blocks, readout = model
        x = embed(words)
        for block in blocks:
            x = apply(block, x)
        return F.softmax_cross_entropy(readout(x), labels)

    return model, loss, tuple(_labels(1000, 2, 8 * 128))


def checkpointed(layers: int) -> Case:
    """The transformer, with `F.forget` around each layer."""
    return transformer(layers, F.forget)


def _normalised(inputs: int, outputs: int, size: int, stride: int = 1) -> ct.Sequential:
    convolution = L.Convolution2D(inputs, outputs, size, stride, size // 2, nobias=True)
    return ct.Sequential(convolution, L.BatchNormalization(outputs))


class _Bottleneck(ct.Chain):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        with self.init_scope():
            self.a, self.b = _normalised(inputs, width, 1), _normalised(width, width, 3, stride)
            self.c = _normalised(width, 4 * width, 1)
            self.skip = _normalised(inputs, 4 * width, 1, stride) if inputs != 4 * width else None

    def forward(self, x: ct.Variable) -> ct.Variable:
        y = self.c(F.relu(self.b(F.relu(self.a(x)))))
        return F.relu(y + (x if self.skip is None else self.skip(x)))


def resnet(layers: int) -> Case:
    """A bottleneck ResNet of `layers` layers in four stages, on 8 images of 64 by 64 pixels."""
    model, inputs = ct.Sequential(_normalised(3, 64, 7, 2), F.relu), 64
    for stage, width in enumerate([64, 128, 256, 512]):
        for block in range((layers - 2) // 12):
            model.append(_Bottleneck(inputs, width, 2 if stage and not block else 1))
            inputs = 4 * width
    model.extend([lambda x: F.mean(x, (2, 3)), L.Linear(inputs, 10)])

    def loss(images: np.ndarray, labels: np.ndarray) -> ct.Variable:
        return F.softmax_cross_entropy(model(images), labels)

    return model, loss, (_normal(8, 3, 64, 64), _labels(10, 8))


CASES = {x.__name__: x for x in (lstm, parameters, embedding, transformer, checkpointed, resnet)}


def training_step(case: str, size: int) -> tuple[Callable[..., np.ndarray], tuple[Any, ...]]:
    """A step of Adam on the case of that name, and the step's arguments."""
    model, loss_of, batch = CASES[case](size)
    optimizer = ct.optimizers.Adam(1e-5).setup(model)

    def step(*batch: np.ndarray) -> np.ndarray:
        model.cleargrads()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.update()
        return loss.array

    return step, batch


def measure(case: str, size: int, is_compiled: bool) -> dict[str, Any]:
    """The processor time of the first calls, the peak memory, and the last loss."""
    threadpoolctl.threadpool_limits(1)  # idle threads spin, which would count
    np.random.seed(0)
    step, batch = training_step(case, size)
    step = ct.compile(step) if is_compiled else step
    began = time.process_time()
    losses = [float(step(*batch)) for _ in range(FIRST_CALLS)]
    seconds = time.process_time() - began
    if is_compiled and not step.compilations:
        raise RuntimeError("the step stayed eager")
    return {"seconds": seconds, "mb": timing.peak_mb(), "loss": losses[-1]}
