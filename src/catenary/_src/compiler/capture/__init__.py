"""`compile` itself: finding the state of a step, guarding it, and replaying its effects.

Start with `step.py`, then `variants.py`, which chooses how each call runs, and `tracing.py`. The
folders are the parts of a trace: `discovery` finds the state, `guards` tests it before each call,
`observation` confirms that nothing else was read, and `effects` replays the changes. `opaque`
handles functions that are called back instead of traced.

This package may import any compiler folder but `per_example`, and `nn` and the layers below it.
"""
