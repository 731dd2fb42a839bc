"""Function transforms: `grad`, `jvp`, `vmap` and others, which nest in any order and compile.

The transforms take *trees*: arrays, numbers or Variables, nested in tuples, lists and dicts. They
return trees of Variables. The results have a graph that reaches everything the function closes
over, unless the transform is called in `ct.no_backprop_mode`. The derivative with respect to an
unused argument is zeros.
"""

from catenary._src.base.provenance import publish as _publish
from catenary._src.optim.solvers.minimize import minimize
from catenary._src.transforms.forward import derivatives, jvp, laplacian
from catenary._src.transforms.loops.control_flow import cond, scan, while_loop
from catenary._src.transforms.ode import odeint
from catenary._src.transforms.reverse import grad, hessian, hvp, jacobian, value_and_grad, vjp
from catenary._src.transforms.vmap.vmap import vmap

__all__ = [
    "cond",
    "derivatives",
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "jvp",
    "laplacian",
    "minimize",
    "odeint",
    "scan",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

_publish(globals())
