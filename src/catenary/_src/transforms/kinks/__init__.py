"""Exact derivatives at zero for smooth functions of `absolute` and of 2-norms.

Where a norm `r` is zero, the graph treats it as a constant. That loses the derivatives of `r**2`,
which is a smooth sum of squares. Near such a point every later value is `a + b * r`, with `a` and
`b` smooth, and the convention drops only `b * r`. So this package carries `b` forward through the
graph, and wherever a function makes an even power of `r`, it adds that to `a` as a *correction*:
a term whose value and first derivative are zero.

First derivatives need none of this. It runs when a pass that records a graph meets a kink.

Start with `splicing.py`. `rules.py` has the rule for each family of nodes, `terms.py` the algebra
of the `b * r`, and `nodes.py` the nodes that corrections are built from. The import rule of
`transforms` applies.
"""
