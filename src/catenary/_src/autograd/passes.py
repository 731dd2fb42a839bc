"""The settings of a derivative pass, and the loop that repeats a pass whose result has a NaN.

`analysis/structural_zeros.py` says why a repeated pass can have fewer NaNs.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy

from catenary._src.autograd.analysis.structural_zeros import Absorber
from catenary._src.autograd.variable import Variable
from catenary._src.autograd.vmap_scope import Scope
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, force_array
from catenary._src.base.config import config, force_backprop_mode
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.tracing_hooks import absorption, tracing
from catenary._src.base.tracing_hooks.absorption import Level

T = TypeVar("T")

#: The graph nodes that the running transforms of all threads differentiate by.
transformed_nodes: set[Any] = set()


@contextlib.contextmanager
def transforming(nodes: Iterable[Any]) -> Iterator[None]:
    """Mark a `with` block as a function that a transform will differentiate by `nodes`.

    Gradients that are taken inside the block then record a graph.
    """
    added = set(nodes) - transformed_nodes
    transformed_nodes.update(added)
    try:
        with using_modes(is_in_transform=True):
            yield
    finally:
        transformed_nodes.difference_update(added)


class Pass:
    """A context that sets whether a pass records a graph, and the loss scale of the pass.

    The class is written out because `using_config` and `using_modes` together would cost as
    much as three small operations.
    """

    __slots__ = ("_outer", "_record", "_scale")

    def __init__(self, record: bool, scale: float | None) -> None:
        self._record, self._scale = record, scale

    def __enter__(self) -> None:
        overrides = config.__dict__
        self._outer = overrides.get("enable_backprop"), modes.loss_scale
        overrides["enable_backprop"], modes.loss_scale = self._record, self._scale

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        overrides = config.__dict__
        record, modes.loss_scale = self._outer
        if record is None:
            overrides.pop("enable_backprop", None)
        else:
            overrides["enable_backprop"] = record
        if error is not None:
            gpu.raise_if_out_of_memory(error)


def differentiate(
    run: Callable[[], T],
    results: Callable[[T], Iterable[Variable | None]],
    may_discard: bool = True,
) -> T:
    """Return `run()`, repeated with absorbing products until no avoidable NaN is in its `results`.

    Without `may_discard` the pass cannot meet a structural zero, so only debug mode checks it.
    """
    if modes.is_differentiating:  # the enclosing pass checks for NaN and repeats
        return run()
    modes.is_differentiating = True
    try:
        return _outermost(run, results) if may_discard or config.debug else run()
    finally:
        modes.is_differentiating, modes.saved_states = False, None


def _outermost(run: Callable[[], T], results: Callable[[T], Iterable[Variable | None]]) -> T:
    step = modes.absorptions[-1] if modes.absorptions else None
    level, scope = absorption.current_level(), modes.vmap_scope
    invalid, modes.saved_states = _InvalidOperations(), {}
    while True:
        if level:
            invalid.happened = False
            with numpy.errstate(invalid="call", call=invalid):
                outcome = _absorbing(run, level)
        else:
            with numpy.errstate(invalid="ignore"):
                outcome = run()
        tests = _no_nan_tests([y._array for y in results(outcome) if y is not None])
        is_clean = not tests or all(_holds_now(condition, scope) for _, condition in tests)
        if is_clean or level is Level.MATRICES:
            break
        modes.repeated_passes += 1
        level = Level.MATRICES if step is None else Level(level + 1)
    if step is not None and (is_clean or _expects_nan(step)):
        step.level = level
    if config.debug and not is_clean and scope is None:
        with using_modes(is_locating_nan=True):
            _absorbing(run, level)
    if config.debug or not (level is Level.MATRICES or modes.caller_checks_nan):
        for array, condition in tests:
            tracing.expect(condition, only_for=None if config.debug else array)
    if invalid.happened and not is_clean:
        numpy.multiply(0.0, math.inf)  # warns or raises, as the caller's `errstate` asks
    return outcome


class _InvalidOperations:
    """Records NumPy's invalid-operation signals, which matter only if a NaN reaches the result."""

    happened = False

    def __call__(self, kind: str, flag: int) -> None:
        self.happened = True


def _holds_now(condition: Array | bool, scope: Scope | None) -> bool:
    """Whether `condition` is true in this call, and under `vmap` for every example."""
    return bool(tracing.peek(condition)) and not (scope is not None and scope.is_broken(condition))


def _expects_nan(step: absorption.Absorption) -> bool:
    """Whether a NaN that no level removes is likely to recur, so that native code should allow it.

    Such a NaN counts as an accident if the step has already run natively, if the batch is a single
    private example, or if a loss scale may have overflowed.
    """
    return step.is_new and not modes.is_single_example and modes.loss_scale is None


def _absorbing(run: Callable[[], T], level: Level) -> T:
    """Run a pass with absorbing products. It records a graph, from which supports are read."""
    absorber = Absorber(in_matrices=level is Level.MATRICES)
    discards_graph = not config.enable_backprop
    with using_modes(absorber=absorber, discards_graph=discards_graph), force_backprop_mode():
        return run()


def _no_nan_tests(arrays: list[Array]) -> list[tuple[Array, Array | bool]]:
    """List (array, condition) pairs whose conditions all hold if `arrays` have no NaN."""
    tests: list[tuple[Array, Array | bool]] = []
    on_gpu = []
    for x in arrays:
        if not x.size:
            continue
        if type(x) is numpy.ndarray and x.size < 512:  # for small arrays `argmax` beats `max`
            if math.isnan(x.item(x.argmax())):
                return [(x, False)]
        elif isinstance(x, tracing.Traced):
            # Clipping by norm takes the same sum, so in most compiled steps this costs nothing.
            with numpy.errstate(all="ignore"):
                wide = force_array(x, numpy.float64)
                squares = numpy.sum(wide * wide)
            tests.append((x, squares == squares))
        elif gpu.is_gpu_array(x):
            on_gpu.append(x)
        elif math.isnan(x.max()):
            return [(x, False)]
    if on_gpu:  # wait for the device only once
        total = sum(abs(x.max()) for x in on_gpu)
        tests.append((on_gpu[0], bool(total == total)))
    return tests
