"""The link hook for spectral normalisation."""

from typing import Any, NoReturn

import numpy

from catenary._src.autograd.families import Fixed
from catenary._src.autograd.variable import Variable
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.config import config, no_backprop_mode
from catenary._src.base.dtypes import at_least_single
from catenary._src.base.primitives.sums import matrix_product
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.rearranging import cast
from catenary._src.functions.array.shape import reshape, swapaxes
from catenary._src.functions.forget import replay_value
from catenary._src.functions.linalg.products import matmul
from catenary._src.functions.math.selection import where
from catenary._src.functions.reductions import reduction
from catenary._src.nn.hooks import LinkCall, LinkHook
from catenary._src.nn.initializers.fixed import Constant
from catenary._src.nn.layers.deconvolution import DeconvolutionND
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter


class SpectralNormalization(LinkHook, tracing.StateOwner):
    """Spectral normalisation (Miyato et al. 2018): divides a weight by its largest singular value.

    Pass the hook to `add_hook` of one link. Each call of the link then uses the normalised weight,
    and the parameter itself is unchanged.

    The weight is reshaped to a matrix `W` with one row for each output channel. Power iteration
    estimates the leading singular vectors `u` and `v`. The singular value is `u @ W @ v`, which is
    differentiated with `u` and `v` held constant. The link stores `u` as the persistent value
    `<weight_name>_u`, which is updated only in training mode.

    The result does not depend on the weight's scale. An all-zero weight is used unchanged, and the
    iteration resumes once the weight is nonzero.

    Args:
        n_power_iteration: The number of power iterations in each call, at least 1.
        eps: The iteration restarts from a fixed vector if the norm of `u @ W` is at most `eps`
            times the weight's largest magnitude.
        use_gamma: Multiply the normalised weight by a new scalar parameter of the link, `gamma`. It
            starts at the weight's largest singular value, or at 1 for an all-zero weight.
        factor: The largest singular value of the normalised weight. The default is 1.
        weight_name: The name of the link's parameter to normalise.
        name: The name of the hook, for a link that needs several. The default is
            "SpectralNormalization".

    Example:
        >>> layer = L.Linear(2, 2, initialW=numpy.diag([4.0, 2.0]))
        >>> layer = layer.add_hook(SpectralNormalization(n_power_iteration=20))
        >>> layer(numpy.ones((1, 2), "f")).array.round(4)
        array([[1. , 0.5]], dtype=float32)
    """

    name = "SpectralNormalization"
    _compiles = True

    def __init__(
        self,
        n_power_iteration: int = 1,
        eps: float = 1e-6,
        use_gamma: bool = False,
        factor: float | None = None,
        weight_name: str = "W",
        name: str | None = None,
    ) -> None:
        if n_power_iteration < 1:
            raise ValueError(f"n_power_iteration must be at least 1, not {n_power_iteration}")
        self.n_power_iteration, self.eps = n_power_iteration, eps
        self.use_gamma, self.factor = use_gamma, factor
        self.weight_name, self.vector_name = weight_name, f"{weight_name}_u"
        if name is not None:
            self.name = name

    def __enter__(self) -> NoReturn:
        raise NotImplementedError("SpectralNormalization is for one link: pass it to `add_hook`")

    def added(self, link: Any) -> None:
        """Register `u` on `link`, and `gamma` if it is used. `add_hook` calls this."""
        weight = getattr(link, self.weight_name, None)
        if not isinstance(weight, Parameter):
            kind = type(link).__name__
            raise ValueError(f"this {kind} has no parameter {self.weight_name!r}: pass weight_name")
        if self.use_gamma:
            link._require_unused("gamma")
        # Register `u` and `gamma` now, so that an optimizer's `setup` and loading find them.
        link.add_persistent(self.vector_name, None)
        if self.use_gamma:
            with link.init_scope():
                link.gamma = Parameter()
            link.gamma.to_device(link.device)
        if weight.array is not None:
            self._initialize(link)

    def deleted(self, link: Any) -> None:
        """Remove from `link` what `added` registered. `delete_hook` calls this."""
        delattr(link, self.vector_name)
        if self.use_gamma:
            del link.gamma

    def forward_preprocess(self, args: LinkCall) -> None:
        link = args.link
        weight = getattr(link, self.weight_name)
        if weight.array is None:
            with no_backprop_mode():  # run once, so that the link infers the weight's shape
                link.forward(*args.args, **args.kwargs)
        self._initialize(link)
        setattr(link, self.weight_name, self.normalize_weight(link))
        args._cleanup.callback(setattr, link, self.weight_name, weight)

    def normalize_weight(self, link: Any) -> Variable:
        """Compute the normalised weight. In training mode, also update the stored `u`.

        Args:
            link: The link that this hook was added to.

        Returns:
            The weight that a call of `link` would use, with the parameter's shape and dtype.
        """
        weight, kept = getattr(link, self.weight_name), getattr(link, self.vector_name)
        wide = at_least_single(weight.dtype)
        # The result is the same at any scale, so the divisor counts as a constant.
        scaled = cast(weight, wide)
        scaled = scaled / Fixed(_scale_of)(scaled)
        matrix = _as_matrix(link, scaled)
        u, v = self._singular_vectors(matrix.array, replay_value(kept.astype(wide)))
        largest = reduction.sum(matmul(matrix, v[:, None]) * u[:, None])
        if config.train and not config.in_recomputing:
            kept[...] = matrix.xp.where(largest.array > 0, u, kept)
        largest = where(Fixed(lambda largest: largest == 0)(largest), 1, largest)
        gain = (1.0 if self.factor is None else self.factor) / largest
        if self.use_gamma:
            gain = gain * cast(link.gamma, wide)
        return cast(scaled * gain, weight.dtype)

    def _singular_vectors(self, matrix: Array, u: Array) -> tuple[Array, Array]:
        """Return `(u, v)` by power iteration from `u`. The matrix's largest magnitude is 1."""
        xp = get_array_module(matrix)
        # Barring coincidence, `fresh` has a component along every singular vector. Adding a
        # rounding error's worth of it frees a `u` that an earlier weight left exactly on a
        # non-leading singular vector.
        fresh = xp.sin(xp.arange(1, len(u) + 1)).astype(u.dtype)
        u = u + fresh * float(numpy.finfo(u.dtype).eps)
        v, afresh = (matrix_product(row[None], matrix)[0] for row in (u, fresh))
        v = _unit(xp.where(_length(v) > self.eps, v, afresh))
        u = _unit(matrix_product(matrix, v[:, None])[:, 0])
        for _ in range(self.n_power_iteration - 1):
            v = _unit(matrix_product(u[None], matrix)[0])
            u = _unit(matrix_product(matrix, v[:, None])[:, 0])
        return u, v

    def _initialize(self, link: Any) -> None:
        """Initialise `u` and `gamma`, unless an earlier call or a load already has."""
        weight = getattr(link, self.weight_name)
        dtype = weight.dtype
        if getattr(link, self.vector_name) is None:
            tracing.abandon()
            u = numpy.random.standard_normal(len(_as_matrix(link, weight))).astype(dtype)
            setattr(link, self.vector_name, link.device.send(u))
        if self.use_gamma and link.gamma.array is None:
            tracing.abandon()
            matrix = numpy.asarray(gpu.to_host(_as_matrix(link, weight).array), numpy.float64)
            link.gamma.initializer = Constant(numpy.linalg.norm(matrix, 2) or 1.0, dtype)
            link.gamma.initialize(())


def _as_matrix(link: Link, weight: Variable) -> Variable:
    """Reshape the weight to a matrix with one row for each output channel."""
    if isinstance(link, DeconvolutionND):
        weight = swapaxes(weight, 0, 1)
    return reshape(weight, (len(weight), -1))


def _scale_of(weight: Array) -> Array:
    """Return the largest magnitude in `weight`, or 1 if all elements are zero."""
    largest = numpy.maximum(weight.max(), -weight.min())
    return get_array_module(weight).where(largest == 0, 1, largest)


def _length(vector: Array) -> Array:
    return (vector * vector).sum() ** 0.5


def _unit(vector: Array) -> Array:
    """Scale `vector` to unit length. A zero vector stays zero."""
    length = _length(vector)
    return vector / (length + (length == 0))
