"""The `chainer` package: catenary's modules, under Chainer's paths."""

import functools
import importlib
import pkgutil
from types import ModuleType

import catenary
from catenary._src.exports import unsupported_names
from catenary.compat import _legacy_names
from catenary.compat._modules import proxy, submodule

#: Chainer's submodules, by package, where catenary has one flat module. Each submodule exposes
#: every name of that flat module.
_DEEP_PATHS = {
    "": "configuration function function_hook function_node link link_hook sequential serializer "
    "variable",
    "dataset": "convert dataset_mixin download iterator",
    "datasets": "cifar concatenated_dataset dict_dataset fashion_mnist image_dataset mnist "
    "sub_dataset text_dataset transform_dataset tuple_dataset",
    "function_hooks": "timer",
    "functions.activation": "clipped_relu crelu elu hard_sigmoid leaky_relu log_softmax lstm "
    "maxout prelu relu rrelu selu sigmoid softmax softplus swish tanh",
    "functions.array": "broadcast cast concat copy depth2space diagonal dstack expand_dims flatten "
    "flip fliplr flipud get_item hstack im2col moveaxis pad pad_sequence permutate repeat reshape "
    "resize_images rollaxis scatter_add select_item separate space2depth split_axis squeeze stack "
    "swapaxes tile transpose transpose_sequence vstack where",
    "functions.connection": "bilinear convolution_2d convolution_nd deconvolution_2d "
    "deconvolution_nd depthwise_convolution_2d dilated_convolution_2d embed_id linear n_step_gru "
    "n_step_lstm n_step_rnn",
    "functions.evaluation": "accuracy binary_accuracy classification_summary r2_score",
    "functions.loss": "absolute_error contrastive hinge huber_loss mean_absolute_error "
    "mean_squared_error sigmoid_cross_entropy softmax_cross_entropy squared_error triplet vae",
    "functions.math": "arctanh average basic_math batch_l2_norm_squared bias ceil cholesky clip "
    "cumprod cumsum det digamma einsum erf erfc erfcinv erfcx erfinv exponential exponential_m1 "
    "fix floor fmod hyperbolic identity inv lgamma linear_interpolate log_ndtr logarithm_1p "
    "logsumexp matmul maximum minimum minmax ndtr ndtri polygamma prod scale sign sqrt square "
    "squared_difference sum tensordot trigonometric",
    "functions.noise": "dropout gaussian gumbel_softmax",
    "functions.normalization": "batch_normalization group_normalization l2_normalization "
    "layer_normalization local_response_normalization",
    "functions.pooling": "average_pooling_2d average_pooling_nd max_pooling_2d max_pooling_nd "
    "unpooling_2d unpooling_nd",
    "functions.rnn": "lstm n_step_gru n_step_lstm n_step_rnn",
    "functions.util": "forget",
    "initializers": "constant normal orthogonal sampling uniform",
    "iterators": "multiprocess_iterator multithread_iterator order_samplers serial_iterator",
    "link_hooks": "spectral_normalization timer",
    "links.activation": "maxout prelu swish",
    "links.connection": "bias bilinear convolution_2d convolution_nd deconvolution_2d "
    "deconvolution_nd depthwise_convolution_2d dilated_convolution_2d embed_id gru highway linear "
    "lstm n_step_gru n_step_lstm n_step_rnn parameter scale",
    "links.model": "classifier",
    "links.normalization": "batch_normalization group_normalization layer_normalization",
    "links.rnn": "gru lstm n_step_gru n_step_lstm n_step_rnn",
    "optimizer_hooks": "gradient_clipping gradient_hard_clipping gradient_lars gradient_noise "
    "lasso weight_decay",
    "optimizers": "ada_delta ada_grad adam corrected_momentum_sgd momentum_sgd msvag nesterov_ag "
    "rmsprop rmsprop_graves sgd smorms3",
    "serializers": "hdf5 npz",
    "testing": "array parameterized",
    "training": "extension trainer trigger updater util",
    "training.extensions": "computational_graph evaluator exponential_shift fail_on_nonnumber "
    "inverse_shift linear_shift log_report micro_average multistep_shift parameter_statistics "
    "plot_report polynomial_shift print_report progress_bar step_shift value_observation "
    "warmup_shift",
    "training.triggers": "early_stopping_trigger interval_trigger manual_schedule_trigger "
    "minmax_value_trigger once_trigger time_trigger",
    "training.updaters": "standard_updater",
    "utils": "array",
}


def module_at(path: str) -> ModuleType | None:
    """Return the module for a dotted `chainer` or `chainerx` path, or None if there is none."""
    return submodule(_chainerx() if path.startswith("chainerx") else _chainer(), path)


@functools.cache
def _chainerx() -> ModuleType:
    """Build a `chainerx` stub that reports itself unavailable, as in a Chainer built without it."""
    return proxy(
        "chainerx",
        is_available=lambda: False,
        ndarray=_legacy_names.no_instances("chainerx.ndarray"),
    )


@functools.cache
def _chainer() -> ModuleType:
    for module in _public_modules(catenary):
        unsupported_names.explain_missing_names(module)
    # Report the Chainer version whose behaviour catenary follows, for programs that check it.
    chainer = proxy("chainer", catenary, __version__="7.8.1")
    for path, leaves in _DEEP_PATHS.items():
        parent = flat = chainer
        for name in filter(None, path.split(".")):
            if not hasattr(parent, name):
                setattr(parent, name, proxy(f"chainer.{path}", flat))
            parent = getattr(parent, name)
            flat = parent if parent.__name__.startswith("catenary") else flat
        for leaf in leaves.split():
            if leaf not in vars(parent):
                setattr(parent, leaf, proxy(".".join(filter(None, ["chainer", path, leaf])), flat))
    _legacy_names.add_to(chainer, _chainerx())
    return chainer


def _public_modules(package: ModuleType) -> list[ModuleType]:
    modules = []
    for found in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
        if "._" not in found.name and found.name != __package__:
            modules.append(importlib.import_module(found.name))
            modules += _public_modules(modules[-1])
    return modules
