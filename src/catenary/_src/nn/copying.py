"""Copying a link, and copying the values or gradients of one link into another."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, TypeVar

from catenary._src.autograd.function_node import all_true
from catenary._src.autograd.hooks import unshare_hooks
from catenary._src.base.arrays import is_array, same_elements
from catenary._src.base.devices import overwrite
from catenary._src.nn.aliasing.overlap import refuse_overlap
from catenary._src.nn.aliasing.ties import tied_groups
from catenary._src.nn.parameter import adopt_array

if TYPE_CHECKING:
    from catenary._src.nn.link import Link


_Link = TypeVar("_Link", bound="Link")


def shallow_copy(link: _Link) -> _Link:
    """Copy one link, with parameters that share their arrays. A container copies its children."""
    clone = copy.copy(link)
    clone.name = None
    clone._params, clone._persistent = set(link._params), set(link._persistent)
    vars(clone).update({name: getattr(link, name)._share() for name in link._params})
    unshare_hooks(clone)
    return clone


def deep_copy(link: _Link, reinitialize: bool) -> _Link:
    """Copy a link and its descendants, and optionally run the copy's initializers again."""
    if reinitialize:
        refuse_overlap(link.namedparams())  # reinitialising would unshare their memory
    # Share the initializers' random generators: a copied generator would repeat the numbers.
    generators = [getattr(p.initializer, "rng", None) for p in link.params()]
    clone = copy.deepcopy(link, {id(rng): rng for rng in generators if rng is not None})
    for (_, first), *others in tied_groups(clone) if reinitialize else ():
        if first.array is not None:
            first.initialize(first.shape)
            for _, other in others:
                if other.array is not first.array:
                    adopt_array(other, first.array)
    return clone


def copy_values(own: Link, other: Link, with_persistent: bool) -> None:
    """Overwrite the values of `own` with those of `other`, after checking that all of them fit."""
    parameters = _pair_up(own, other, "_params")
    persistent = _pair_up(own, other, "_persistent") if with_persistent else []
    _refuse_tied_conflicts(parameters)
    for link, name, source in parameters:
        getattr(link, name).copydata(source)
    for link, name, value in persistent:
        target = getattr(link, name)
        if is_array(target) and is_array(value):
            overwrite(target, value)
        elif is_array(value):
            setattr(link, name, link.device.send(value).copy())
        else:
            setattr(link, name, copy.deepcopy(value))


def add_gradients(own: Link, other: Link) -> None:
    """Add the gradients of `other` to those of `own`, once for each pair of parameters."""
    pairs = [(getattr(link, name), p) for link, name, p in _pair_up(own, other, "_params")]
    for target, source in {(id(a), id(b)): (a, b) for a, b in pairs}.values():
        target.addgrad(source)


def _pair_up(own: Link, other: Link, registry: str) -> list[tuple[Link, str, Any]]:
    """Pair each registered value of `own` with the value at the same path in `other`.

    Args:
        own: The destination link.
        other: The source link.
        registry: "_params" or "_persistent".

    Returns:
        Triples of a link inside `own`, an attribute name, and the value from `other`.
    """
    counterparts = dict(other.namedlinks())
    matches = []
    for path, link in own.namedlinks():
        for name in sorted(getattr(link, registry)):
            where = f"{path.rstrip('/')}/{name}"
            if name not in getattr(counterparts.get(path), registry, ()):
                raise ValueError(f"the other link has no {where}")
            value = getattr(counterparts[path], name)
            ours, theirs = shape_of(getattr(link, name)), shape_of(value)
            if ours is not None and theirs is not None and ours != theirs:
                raise ValueError(f"{where} has shape {ours}, but {theirs} in the other link")
            matches.append((link, name, value))
    return matches


def _refuse_tied_conflicts(matches: list[tuple[Link, str, Any]]) -> None:
    """Raise if parameters that are tied would be given different values."""
    sources: dict[int, tuple[str, Any]] = {}
    for link, name, source in matches:
        target, where = getattr(link, name), f"{link.name or type(link).__name__}/{name}"
        first_where, first = sources.setdefault(
            id(target if target.array is None else target.array), (where, source)
        )
        if first is source or first.array is None or source.array is None:
            continue
        if not all_true(same_elements(first.array, first.device.send(source.array))):
            raise ValueError(
                f"{first_where} and {where} are tied in this link, but differ in the other. "
                "To take one of the two values, pass it to that parameter's copydata."
            )


def shape_of(value: Any) -> tuple[int, ...] | None:
    """Return the shape of an array or an initialised Variable, and None for anything else."""
    return getattr(getattr(value, "array", value), "shape", None)
