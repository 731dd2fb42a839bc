"""Whole runs in which the shapes keep changing, compiled and eager."""

import time
import warnings
from collections.abc import Callable

import numpy as np

import catenary as ct
import catenary.functions as F
import catenary.links as L

#: A model, its loss, and a function that draws the loss's arguments.
Case = tuple[ct.Link, Callable[..., ct.Variable], Callable[[np.random.Generator], tuple]]


def _sequence(rng: np.random.Generator) -> tuple[np.ndarray]:
    return (rng.standard_normal((rng.integers(1, 101), 4, 16), np.float32),)


def rnn() -> Case:
    """A Python loop over a sequence, which has one of 100 lengths."""
    model = L.Linear(16, 16)

    def loss(xs: np.ndarray) -> ct.Variable:
        hidden = xs[0]
        for x in xs:
            hidden = F.tanh(model(hidden) + x)
        return F.mean(hidden**2)

    return model, loss, _sequence


def pooled() -> Case:
    """Two small layers on the mean of such a sequence. A call takes under a millisecond."""
    model = ct.Sequential(L.Linear(16, 32), F.tanh, L.Linear(32, 1))
    return model, lambda xs: F.mean(model(F.mean(xs, 0)) ** 2), _sequence


def seq2seq() -> Case:
    """An encoder and a decoder, on lists of 16 sentences of 3 to 14 words."""
    lstms = [L.NStepLSTM(1, 64, 64, 0.1) for _ in range(2)]
    model = ct.ChainList(L.EmbedID(2000, 64), *lstms, L.Linear(64, 2000))

    def loss(sources: list[np.ndarray], targets: list[np.ndarray]) -> ct.Variable:
        embed, encoder, decoder, readout = model
        hidden, cell, _ = encoder(None, None, [embed(x) for x in sources])
        outputs = decoder(hidden, cell, [embed(y) for y in targets])[2]
        return F.softmax_cross_entropy(readout(F.concat(outputs, 0)), np.concatenate(targets))

    def sentences(rng: np.random.Generator) -> list[np.ndarray]:
        return [rng.integers(2000, size=n, dtype=np.int32) for n in rng.integers(3, 15, 16)]

    return model, loss, lambda rng: (sentences(rng), sentences(rng))


CASES = {x.__name__: x for x in (rnn, pooled, seq2seq)}


def measure(case: str, calls: int, is_compiled: bool) -> dict[str, float]:
    """The processor time of a run of Adam, and the number of shapes that it compiled."""
    model, loss, draw = CASES[case]()
    optimizer, rng = ct.optimizers.Adam().setup(model), np.random.default_rng(0)

    def step(*batch: object) -> None:
        optimizer.update(loss, *batch)

    run = ct.compile(step) if is_compiled else step
    batches = [draw(rng) for _ in range(calls)]
    began = time.process_time()
    with warnings.catch_warnings(action="ignore", category=ct.CompileWarning):
        for batch in batches:
            run(*batch)
    return {"seconds": time.process_time() - began, "compiled": getattr(run, "compilations", 0)}
