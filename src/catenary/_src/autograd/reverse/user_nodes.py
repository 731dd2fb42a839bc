"""Calling a user's own `backward` in a pass that may be repeated.

A user's method may consume what `forward` stored, so that state is saved and restored. It may also
work on arrays, where no graph shows which zeros are structural, so those are found by probing.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from catenary._src.autograd.analysis.structural_zeros import Mask, with_support
from catenary._src.autograd.families import GRAPH_ATTRIBUTES, SameZeros
from catenary._src.autograd.function_node import FunctionNode
from catenary._src.autograd.retention import map_arrays
from catenary._src.autograd.reverse.steps import plain_step
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base.arrays import force_array
from catenary._src.base.config import no_backprop_mode
from catenary._src.base.modes import modes, using_modes

Gradients: TypeAlias = Sequence[Variable | None]
Step: TypeAlias = Callable[[FunctionNode, tuple[int, ...], list[Variable | None]], Gradients]


class SavedState:
    """A snapshot of the attributes of a user's function.

    Args:
        owner: The function.
        from_forward: The attributes that `forward` assigned. Their arrays are copied too.
    """

    def __init__(self, owner: Any, from_forward: Collection[str]) -> None:
        self._owner = owner
        own = {name: x for name, x in vars(owner).items() if name not in GRAPH_ATTRIBUTES}
        self._copies = {name: _copied(own.pop(name)) for name in from_forward if name in own}
        self._others = own
        self._contents = [(x, x.copy()) for x in own.values() if type(x) in (list, dict)]

    def restore(self) -> None:
        vars(self._owner).update(self._others, **_copied(self._copies))
        for container, contents in self._contents:
            container.clear()
            (container.extend if type(container) is list else container.update)(contents)


def _copied(value: Any) -> Any:
    return map_arrays(lambda x: x.copy(), value)


def users_step(
    step: Step, function: FunctionNode, indexes: tuple[int, ...], arriving: list[Variable | None]
) -> Gradients:
    """Run `step` from the state that the function had when this pass first reached it."""
    states, absorber = modes.saved_states, modes.absorber
    if states is None:
        return step(function, indexes, arriving)
    if function in states:
        states[function].restore()
    else:
        states[function] = SavedState(function._public, function._set_by_forward or ())
    masks: list[Mask] = []
    if absorber is not None:
        masks = [None if g is None else absorber.support(g.node, g._array) for g in arriving]
    if all(mask is None for mask in masks):
        return step(function, indexes, arriving)
    reached = _probed(function, indexes, arriving, masks)
    states[function].restore()
    results = list(step(function, indexes, arriving))
    for index, (g, mask) in enumerate(zip(results, reached, strict=False)):
        if g is not None and mask is not None and absorber.support(g.node, g._array) is None:
            results[index] = SameZeros()(g, with_support(g._array, mask))
    return results


def _probed(
    function: FunctionNode, indexes: tuple[int, ...], arriving: Gradients, masks: list[Mask]
) -> list[Mask]:
    """Find the support of each input's gradient, by sending NaN through the outputs' supports."""
    probes: list[Variable | None] = []
    for g, mask in zip(arriving, masks, strict=True):
        if g is not None:
            nans = g.xp.full(g.shape, math.nan, g.dtype)
            g = wrap(nans if mask is None else force_array(g.xp.where(mask, nans, 0)))
        probes.append(g)
    # If `backward` rejects NaN, the supports stay unknown. Other errors recur in the real call.
    with contextlib.suppress(Exception), no_backprop_mode(), using_modes(absorber=None):
        with using_modes(is_locating_nan=False):
            found = plain_step(function, indexes, probes)
        return [None if g is None else force_array(g._array != 0) for g in found]
    return []
