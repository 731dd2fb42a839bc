"""The compiler, which turns a training step into native code.

The folders follow the pipeline: `capture` finds the step's state, `trace` records a graph in `ir`,
`passes` rewrite the graph, `schedule` fuses it into kernels, and `cpu` or `cuda` generates and runs
the code. Outside code imports only `api.py`. Start with `capture/step.py`, and
docs/architecture.md.

This package may import `nn` and the layers below it. Each folder states its own rule.
"""

__role__ = "compiler"  # see `base.provenance.Role`
