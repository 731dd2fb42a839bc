"""Define-by-run deep learning for work that is about gradients."""

import sys as _sys
import typing as _typing

from catenary import (
    backend,
    backends,
    cuda,
    functions,
    initializer,
    initializers,
    links,
    optimizer,
    optimizers,
    random,
    reporter,
    utils,
)
from catenary._src import wiring as _wiring
from catenary._src.autograd.dlpack import from_dlpack
from catenary._src.autograd.function import Function
from catenary._src.autograd.function_node import FunctionNode
from catenary._src.autograd.hooks import FunctionHook
from catenary._src.autograd.reverse.backward import backward, grad
from catenary._src.autograd.variable import Variable, as_array, as_variable
from catenary._src.base.config import (
    config,
    force_backprop_mode,
    get_dtype,
    global_config,
    is_debug,
    mixed16,
    no_backprop_mode,
    set_debug,
    using_config,
)
from catenary._src.base.devices import get_device, using_device
from catenary._src.base.provenance import publish as _publish
from catenary._src.base.version import __version__ as __version__
from catenary._src.compiler.api import (
    CompileError,
    CompileWarning,
    aligned_memory,
    compile,
    opaque,
    print_runtime_info,
    profile,
)
from catenary._src.distributed.launcher import launched_size as _launched_size
from catenary._src.exports import lazy as _lazy
from catenary._src.exports import old_pickles as _old_pickles
from catenary._src.exports import unsupported_names as _unsupported_names
from catenary._src.functions.clipping.trees import clip_gradient, full_norm, normalize_gradient
from catenary._src.io.protocol.base import AbstractSerializer, Deserializer, Serializer
from catenary._src.nn.containers import Chain, ChainList, Sequential
from catenary._src.nn.hooks import LinkHook
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter
from catenary.backends.cuda import should_use_cudnn
from catenary.initializer import Initializer
from catenary.optimizer import GradientMethod, Optimizer, UpdateRule
from catenary.reporter import (
    DictSummary,
    Reporter,
    Summary,
    get_current_reporter,
    report,
    report_scope,
)

if _typing.TYPE_CHECKING:
    from catenary import (
        computational_graph,
        dataset,
        datasets,
        distributed,
        func,
        function_hooks,
        gradient_check,
        iterators,
        link_hooks,
        optimizer_hooks,
        privacy,
        serializers,
        training,
    )
elif _launched_size():  # it ends the whole job if this process fails, even before it has joined
    from catenary import distributed

_wiring.connect()
_sys.meta_path.append(_old_pickles.OldModules())
_lazy.load_on_first_use(_sys.modules[__name__])
for _module in functions, links, _sys.modules[__name__]:
    _unsupported_names.explain_missing_names(_module)

__all__ = [
    "AbstractSerializer",
    "Chain",
    "ChainList",
    "CompileError",
    "CompileWarning",
    "Deserializer",
    "DictSummary",
    "Function",
    "FunctionHook",
    "FunctionNode",
    "GradientMethod",
    "Initializer",
    "Link",
    "LinkHook",
    "Optimizer",
    "Parameter",
    "Reporter",
    "Sequential",
    "Serializer",
    "Summary",
    "UpdateRule",
    "Variable",
    "aligned_memory",
    "as_array",
    "as_variable",
    "backend",
    "backends",
    "backward",
    "clip_gradient",
    "compile",
    "computational_graph",
    "config",
    "cuda",
    "dataset",
    "datasets",
    "distributed",
    "force_backprop_mode",
    "from_dlpack",
    "full_norm",
    "func",
    "function_hooks",
    "functions",
    "get_current_reporter",
    "get_device",
    "get_dtype",
    "global_config",
    "grad",
    "gradient_check",
    "initializer",
    "initializers",
    "is_debug",
    "iterators",
    "link_hooks",
    "links",
    "mixed16",
    "no_backprop_mode",
    "normalize_gradient",
    "opaque",
    "optimizer",
    "optimizer_hooks",
    "optimizers",
    "print_runtime_info",
    "privacy",
    "profile",
    "random",
    "report",
    "report_scope",
    "reporter",
    "serializers",
    "set_debug",
    "should_use_cudnn",
    "training",
    "using_config",
    "using_device",
    "utils",
]

_publish(globals())
