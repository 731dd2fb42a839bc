"""`Link`, the base class of all layers and models."""

from __future__ import annotations

import contextlib
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from typing import TYPE_CHECKING, Any, Self

import numpy
from numpy.typing import DTypeLike

from catenary._src.autograd.hooks import HookOwner
from catenary._src.autograd.variable import Variable, move
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, Shape, is_array
from catenary._src.base.checks import check_choice
from catenary._src.base.copy_on_write import copy_if_result
from catenary._src.base.devices import CPU, Device, get_device, get_gpu
from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.io.protocol.base import AbstractSerializer
from catenary._src.nn import copying
from catenary._src.nn.aliasing.overlap import refuse_overlap
from catenary._src.nn.aliasing.views import OverlapLayout
from catenary._src.nn.copying import shape_of
from catenary._src.nn.hooks import LinkHook, call_with_hooks
from catenary._src.nn.initializers.base import CastingInitializer, initializer_dtype
from catenary._src.nn.initializers.fixed import NaN, as_initializer
from catenary._src.nn.parameter import Parameter, is_frozen, set_enabled
from catenary._src.nn.saving.serialize import serialize_link
from catenary._src.nn.unregistered import PLAIN_CONTAINERS

if TYPE_CHECKING:
    from catenary._src.nn.containers import Sequential


class Link(tracing.StateOwner, HookOwner):
    """The base class of layers and models, comparable to `torch.nn.Module`.

    A link holds parameters, which an optimizer trains, and persistent values, which are saved but
    not trained (PyTorch's buffers). A subclass defines `forward`, and calling the link runs that
    method. To register a `ct.Parameter`, assign it to an attribute inside `init_scope`. To hold
    other links, derive from `ct.Chain`.

    Args:
        params: Parameters to add with `add_param`, each given as a shape or as a pair
            `(shape, dtype)`.

    Attributes:
        name: The link's name in its parent container, or None.

    Example:
        >>> class Scale(Link):
        ...     def __init__(self):
        ...         super().__init__()
        ...         with self.init_scope():
        ...             self.factor = Parameter(2.0, shape=())
        ...
        ...     def forward(self, x):
        ...         return self.factor * x
        >>> Scale()(numpy.ones(2, "f"))
        variable([2., 2.])
    """

    forward: Callable[..., Any]
    _within_init_scope = False
    #: Attributes assigned in `init_scope` that may hold unregistered layers, such as plain lists.
    _unregistered: tuple[str, ...] = ()
    _device: Device = CPU
    _hook_type = LinkHook

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._params: set[str] = set()
        self._persistent: set[str] = set()
        self.name: str | None = None
        for name, spec in params.items():
            has_dtype = isinstance(spec, tuple) and len(spec) == 2 and _is_dtype(spec[1])
            self.add_param(name, *(spec if has_dtype else (spec,)))

    def __getstate__(self) -> Any:
        state = super().__getstate__()
        own, *slots = state if isinstance(state, tuple) else (state,)
        if own is None or "_params" not in own:
            return state
        own = {name: value for name, value in own.items() if name != "_views"}
        if (views := OverlapLayout(self._held_parameters())).blocks:
            own["_views"] = views  # last, so that the parameters are copied first
        return (own, *slots) if slots else own

    def _held_parameters(self) -> Iterator[Parameter]:
        """Yield all parameters, skipping any layer or parameter replaced by a function or None."""
        values = (vars(self).get(name) for name in self._params)
        yield from (value for value in values if isinstance(value, Parameter))
        for child in self.children():
            if isinstance(child, Link):
                yield from child._held_parameters()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if self._local_hooks or modes.link_hooks:
                return call_with_hooks(self, args, kwargs)
            return self.forward(*args, **kwargs)
        except RuntimeError as error:
            gpu.raise_if_out_of_memory(error)
            raise

    @property
    def local_link_hooks(self) -> dict[str, LinkHook]:
        """The hooks that `add_hook` added, by name."""
        return self._own_hooks()

    @property
    def xp(self) -> Any:
        """The array module of the link's device, such as `numpy` or `cupy`."""
        return self._device.xp

    @property
    def device(self) -> Device:
        """The device that holds the parameters."""
        return self._device

    def to_device(self, device: Any) -> Self:
        """Move this link and its descendants to a device, in place.

        Parameters, gradients, persistent arrays, recurrent state and the state of update rules all
        move. If the device runs out of memory, nothing is moved.

        Args:
            device: A device, or any specifier that `ct.get_device` accepts.

        Returns:
            This link.
        """
        device = get_device(device)
        if any(parameter.device != device for parameter in self.params()):
            refuse_overlap(self.namedparams())  # moving would unshare their memory
        links = list(self.links())
        kept = [(link, name) for link in links for name in link._persistent]
        kept = [place for place in kept if is_array(getattr(*place))]
        states = [x for link in links for x in link._recurrent_state()]
        moved = move(device, [*self.params(), *states], [getattr(*place) for place in kept])
        for (link, name), array in zip(kept, moved, strict=True):
            setattr(link, name, array)
        for link in links:
            if link._device != device:
                link._device = device
        return self

    def _recurrent_state(self) -> list[Variable]:
        held = [vars(self).get(name) for name in ("h", "c")] if hasattr(self, "reset_state") else []
        return [x for x in held if isinstance(x, Variable)]

    def to_cpu(self) -> Self:
        """Move this link and its descendants to the CPU, in place, and return this link."""
        return self.to_device(CPU)

    def to_gpu(self, device: Any = None) -> Self:
        """Move this link and its descendants to a GPU, in place. See `to_device`.

        Args:
            device: The GPU or its number. The default is the current GPU.

        Returns:
            This link.
        """
        return self.to_device(get_gpu(device))

    @property
    def within_init_scope(self) -> bool:
        """Whether this link's `init_scope` is active."""
        return self._within_init_scope

    @contextlib.contextmanager
    def init_scope(self) -> Iterator[None]:
        """Return a context in which attribute assignments register parameters and child links.

        Any link registers a `ct.Parameter`, and a `ct.Chain` also registers links. The items of a
        plain list or dict are not registered: use a `ct.ChainList`. If a model holds trainable
        layers only in such a container, an optimizer's `setup` and saving raise `TypeError`.

        Raises:
            RuntimeError: `super().__init__()` has not been called yet.
        """
        if "_params" not in vars(self):
            kind = type(self).__name__
            raise RuntimeError(f"{kind}.__init__ must call super().__init__() before init_scope")
        previous, self._within_init_scope = self._within_init_scope, True
        try:
            yield
        finally:
            self._within_init_scope = previous

    def __setattr__(self, name: str, value: Any) -> None:
        if self._within_init_scope:
            self._register(name, value)
        elif is_array(value) and name in vars(self).get("_persistent", ()):
            value = copy_if_result(value)  # running statistics are updated in place
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._params.discard(name)
        self._persistent.discard(name)

    def _register(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter):
            value.name = name
            self._params.add(name)
            self._persistent.discard(name)
        elif isinstance(value, (Link, *PLAIN_CONTAINERS)):
            vars(self)["_unregistered"] = (*self._unregistered, name)

    def _require_unused(self, name: str) -> None:
        if name in vars(self):
            raise AttributeError(f"cannot register {name!r}: the link already has that attribute")

    def add_param(
        self,
        name: str,
        shape: int | Sequence[int] | None = None,
        dtype: DTypeLike = numpy.float32,
        initializer: Any = None,
    ) -> None:
        """Create a `ct.Parameter` and register it as an attribute.

        Args:
            name: The name of the attribute, which must not exist yet.
            shape: The shape, or None to leave the parameter uninitialised.
            dtype: The dtype, unless `initializer` has a dtype of its own.
            initializer: An initializer, a number or an array. The default fills with NaN.
        """
        self._require_unused(name)
        initializer = as_initializer(initializer, NaN())
        parameter = Parameter(
            CastingInitializer(initializer, initializer_dtype(initializer, dtype)), shape
        )
        with self.init_scope():
            setattr(self, name, parameter)

    def add_persistent(self, name: str, value: Any) -> None:
        """Add an attribute that is saved and copied with the parameters, but not trained.

        Args:
            name: The name of the attribute, which must not exist yet.
            value: The initial value, such as an array or a number.
        """
        self._require_unused(name)
        vars(self)[name] = copy_if_result(value)
        self.register_persistent(name)

    def register_persistent(self, name: str) -> None:
        """Make the existing attribute `name` persistent. See `add_persistent`."""
        if not hasattr(self, name):
            raise AttributeError(f"cannot make {name!r} persistent: there is no such attribute")
        self._persistent.add(name)
        self._params.discard(name)

    def _named_children(self) -> list[tuple[str, Link]]:
        """Return the direct children with their names. Every traversal of a model uses this."""
        return []

    def _saved_children(
        self, serializer: AbstractSerializer, is_stored: Callable[[Link], bool]
    ) -> list[tuple[str, Link]]:
        """Return the children with the names that they have in the serializer's file.

        `is_stored` says whether a child is certain to have entries in that kind of file.
        """
        return self._named_children()

    def _lazy_shape(self, name: str, stored: Shape) -> Shape:
        """Return the shape for an uninitialised parameter whose shape in a file is `stored`."""
        return stored

    def _lazy_persistent(self, name: str, stored: Array) -> tuple[Shape, numpy.dtype[Any]]:
        """Return the shape and dtype for loading `stored` into a persistent value that is None."""
        return stored.shape, stored.dtype

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the parameters, the persistent values and the children.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        serialize_link(self, serializer)

    def children(self) -> Iterator[Link]:
        """Iterate over the direct child links."""
        return (child for _, child in self._named_children())

    def links(self, skipself: bool = False) -> Iterator[Link]:
        """Iterate over this link, unless `skipself` is true, and all its descendants."""
        return (link for _, link in self.namedlinks(skipself))

    def namedlinks(self, skipself: bool = False) -> Iterator[tuple[str, Link]]:
        """Iterate over this link and all its descendants, with their paths.

        Args:
            skipself: Omit this link, whose path is '/'.

        Yields:
            Pairs `(path, link)`, with paths such as '/encoder/0'.
        """
        if not skipself:
            yield "/", self
        for name, child in self._named_children():
            for path, link in child.namedlinks():
                yield f"/{name}{path.rstrip('/')}", link

    def params(self, include_uninit: bool = True) -> Iterator[Parameter]:
        """Iterate over the parameters of this link and its descendants.

        Args:
            include_uninit: Include parameters that have no array yet.

        Returns:
            An iterator in the order of `namedparams`. A parameter that several links hold appears
            once.
        """
        return (parameter for _, parameter in self.namedparams(include_uninit))

    def namedparams(self, include_uninit: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Iterate over the parameters of this link and its descendants, with their paths.

        A link's own parameters come first, sorted by name, followed by its children's. A parameter
        that several links hold appears once, under its first path.

        Args:
            include_uninit: Include parameters that have no array yet.

        Returns:
            An iterator of pairs `(path, parameter)`, with paths such as '/encoder/0/W'.
        """
        found: dict[int, tuple[str, Parameter]] = {}
        for name in sorted(self._params):
            parameter = getattr(self, name)
            if include_uninit or parameter.array is not None:
                found.setdefault(id(parameter), (f"/{name}", parameter))
        for name, child in self._named_children():
            for path, parameter in child.namedparams(include_uninit):
                found.setdefault(id(parameter), (f"/{name}{path}", parameter))
        return iter(found.values())

    def count_params(self) -> int:
        """Return the total number of elements in the parameters.

        A shared array counts once. An uninitialised parameter is skipped with a warning.

        Example:
            >>> L.Linear(3, 2).count_params()
            8
        """
        sizes = {}
        for path, parameter in self.namedparams():
            if parameter.array is None:
                warnings.warn(f"{path} is not initialised, so it is not counted", stacklevel=2)
            else:
                sizes[id(parameter.array)] = parameter.size
        return sum(sizes.values())

    def cleargrads(self) -> None:
        """Set every parameter's gradient to None. Call this before each backward pass."""
        for parameter in self.params():
            parameter.cleargrad()

    def zerograds(self) -> None:
        """Set every gradient to zeros, which costs more than `cleargrads`."""
        for parameter in self.params():
            parameter.zerograd()

    @property
    def update_enabled(self) -> bool:
        """Whether any parameter has an update rule and is not frozen."""
        return any(p.update_rule is not None and not is_frozen(p) for p in self.params())

    def enable_update(self) -> None:
        """Unfreeze the parameters that `disable_update` froze."""
        for parameter in self.params():
            set_enabled(parameter, True)

    def disable_update(self) -> None:
        """Freeze the parameters for every optimizer, before or after the optimizer's `setup`.

        A frozen parameter gets no update and no weight decay, and does not count in a clipped norm.
        A tied parameter is frozen in every link that holds it. Gradients are still computed. To
        skip that work, set `requires_grad = False` on the parameters, which also freezes them.
        """
        for parameter in self.params():
            set_enabled(parameter, False)

    def copy(self, mode: str = "share") -> Self:
        """Copy this link and its descendants. Tied parameters stay tied within the copy.

        Args:
            mode: 'share' makes a shallow copy, whose parameters use the original's arrays but have
                their own gradients. The sharing also covers arrays that are initialised, or
                initialised again, later. 'copy' makes a deep copy. 'init' makes a deep copy and
                runs the parameters' initializers again.

        Returns:
            The copy.

        Example:
            >>> layer = L.Linear(2, 2)
            >>> layer.copy().W.array is layer.W.array, layer.copy("copy").W.array is layer.W.array
            (True, False)
        """
        check_choice("mode", mode, "share", "copy", "init")
        return (
            copying.shallow_copy(self)
            if mode == "share"
            else copying.deep_copy(self, mode == "init")
        )

    def repeat(self, n_repeat: int, mode: str = "init") -> Sequential:
        """Stack copies of this link.

        Args:
            n_repeat: The number of copies.
            mode: How each copy is made; see `copy`. By default each gets new initial values.

        Returns:
            A `ct.Sequential` of the copies.
        """
        from catenary._src.nn.containers import Sequential

        return Sequential(*[self.copy(mode) for _ in range(n_repeat)])

    def copyparams(self, link: Link, copy_persistent: bool = True) -> None:
        """Copy the values of another link into this one.

        If one of two corresponding parameters is uninitialised, it takes the other's shape.

        Args:
            link: The source, which must have the same structure as this link.
            copy_persistent: Copy the persistent values too.

        Raises:
            ValueError: A path is missing from `link`, shapes differ, or parameters that are tied
                here have different values in `link`. Nothing has been copied.
        """
        copying.copy_values(self, link, copy_persistent)

    def addgrads(self, link: Link) -> None:
        """Add the gradients of another link to those of this one.

        Args:
            link: The source, which must have the same structure as this link.

        Raises:
            ValueError: A path is missing from `link`, or shapes differ. Nothing has been added.
        """
        copying.add_gradients(self, link)

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        """The `(name, value)` pairs that `str(link)` shows in place of the parameters' shapes."""
        return iter(())

    def _printable_layers(self) -> Sequence[tuple[str, object]]:
        return self._named_children()

    def __str__(self) -> str:
        inside = ", ".join(f"{name}={value}" for name, value in self.printable_specs)
        inside = inside or ", ".join(
            f"{name}={shape_of(getattr(self, name))}" for name in sorted(self._params)
        )
        if layers := "".join(f"({name}): {layer},\n" for name, layer in self._printable_layers()):
            inside += "\n" + textwrap.indent(layers, "  ")
        return f"{type(self).__name__}({inside})"

    def __repr__(self) -> str:
        try:
            return Link.__str__(self)
        except AttributeError:  # `__init__` has not finished
            return object.__repr__(self)


def _is_dtype(value: object) -> bool:
    return isinstance(value, str | type | numpy.dtype)


def persistent_names(link: Link) -> AbstractSet[str]:
    """Return the names of the link's own persistent values."""
    return link._persistent
