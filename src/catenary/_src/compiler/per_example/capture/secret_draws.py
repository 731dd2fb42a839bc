"""Seeding the generators that examples draw from with a secret, and restoring them afterwards."""

import contextlib
import itertools
import random
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from catenary._src.base import object_graph
from catenary._src.base.arrays import Array
from catenary._src.compiler.capture.discovery import code
from catenary._src.compiler.trace.stand_ins import GENERATORS

#: The most objects that `generators_near` looks at, and the longest container that it enters.
_SEARCHED, _LONGEST = 2048, 64


@contextlib.contextmanager
def secret_draws(generators: Sequence[Any], seed: Array) -> Iterator[None]:
    """A context that seeds `generators`, and NumPy's and Python's global ones, from `seed`.

    Examples receive their draws by position in the batch. If the draws were known, removing one
    example would shift those of all later examples, and so move the sum by more than one example's
    share. Each generator's state is restored on exit, since how far it advanced would reveal the
    length of the batch.
    """
    with contextlib.ExitStack() as restoring:
        for number, generator in enumerate([numpy.random, random, *generators]):
            own_seed = numpy.append(seed, numpy.uint32(number))
            if generator is numpy.random or isinstance(generator, numpy.random.RandomState):
                restoring.callback(generator.set_state, generator.get_state(legacy=False))
                _seed_legacy(generator, own_seed)
            elif isinstance(generator, numpy.random.Generator):
                bits = generator.bit_generator
                restoring.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(own_seed).state
            elif not isinstance(generator, random.SystemRandom):
                restoring.callback(generator.setstate, generator.getstate())
                generator.seed(own_seed.tobytes())
        yield


def _seed_legacy(generator: Any, seed: Array) -> None:
    is_global = generator is numpy.random
    bits = numpy.random.mtrand.get_bit_generator() if is_global else generator._bit_generator
    if type(bits) is numpy.random.MT19937:
        generator.seed(seed)  # several times faster than the general way
    else:
        generator.set_state({**type(bits)(seed).state, "has_gauss": 0, "gauss": 0.0})


def generators_near(*roots: object) -> list[Any]:
    """Find the generators that `roots` hold, or that the user's code in them refers to.

    Unlike discovery, this takes a bounded time, however many examples a data set holds.
    """
    near = itertools.islice(object_graph.walk(roots, _referents), _SEARCHED)
    return [x for x in near if issubclass(type(x), GENERATORS)]


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        if not code.is_users(value.__globals__, ""):
            return [*(value.__closure__ or ())]
        named = map(value.__globals__.get, code.mentions(value.__code__).globals)
        return [*named, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if kind in object_graph.WRAPPERS:
        return object_graph.contents(value)
    if issubclass(kind, list | tuple | dict):
        items = value.values() if issubclass(kind, dict) else value
        return [*items] if len(value) <= _LONGEST else []
    if issubclass(kind, type):
        is_users = code.package_of(value.__module__) not in ("builtins", "catenary", "numpy")
        return [*vars(value).values(), *value.__bases__] if is_users else []
    if issubclass(kind, (types.ModuleType, *GENERATORS)):
        return []
    if callable(value) and hasattr(kind, "__self__"):  # a bound method of an extension type
        return [value.__self__]
    attributes = object_graph.attributes(value)
    return [kind, *attributes.values()] if attributes or kind.__dictoffset__ else []
