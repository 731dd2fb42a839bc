"""The transforms of `catenary.func`.

`reverse.py` builds `grad` and its relatives on reverse mode, and `forward.py` builds `jvp` and
`derivatives` on the Taylor mode of `taylor.py`. `vmap` and `loops` trace a function once, in one of
the compiler's subtraces, and `repeated.py` has what their nodes share. `ode.py` builds `odeint` on
the loops, and `kinks` makes higher derivatives of norms exact at zero. Start with `reverse.py`.

This package may import `compiler/api.py`, `nn` and the layers below `nn`.
"""
