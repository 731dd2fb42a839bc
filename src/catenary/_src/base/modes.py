"""The library's own thread-local modes, in one list. Users' settings are in `config.py`.

Read a mode as `modes.trace`, and set modes for a block with `using_modes`. A context that runs on
every step assigns them directly, which is faster, and restores them itself.

A compiled step guards `config`, but no mode. Code that must not run natively under a mode therefore
tests that mode before the call.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from catenary._src.base.tracing_hooks.absorption import Absorption
    from catenary._src.base.tracing_hooks.tracing import Trace


class _Modes(threading.local):
    """Each thread starts with these defaults. They are shared, so none of them may be mutable."""

    # Hooks (`autograd/hooks.py`)
    #: The hooks whose `with` blocks are open.
    function_hooks: tuple[Any, ...] = ()
    link_hooks: tuple[Any, ...] = ()

    # Derivative passes (`autograd/passes.py`)
    #: Whether a pass is running, in reverse or in Taylor mode.
    is_differentiating = False
    #: The loss scale that the gradients of the pass are multiplied by.
    loss_scale: float | None = None
    #: The `structural_zeros.Absorber` of a pass that is being repeated because of a NaN.
    absorber: Any = None
    #: Whether the repeated pass records a graph only because the absorber reads it.
    discards_graph = False
    #: In a pass that may be repeated, the `SavedState` of each user's node that it has reached.
    saved_states: dict[Any, Any] | None = None
    #: How many passes have been repeated. A trace with a repeated pass is not compiled.
    repeated_passes = 0
    #: Whether a trace may leave out the check that a pass has no NaN, since its caller checks.
    caller_checks_nan = False
    #: The level of NaN absorption of each compiled step that is running, the innermost last.
    absorptions: tuple[Absorption, ...] = ()

    # Error messages
    #: In debug mode, the name and the user's line of the function that is being differentiated.
    debug_origin: tuple[str, str] | None = None
    #: In debug mode, whether the pass is being repeated to find the function behind a NaN.
    is_locating_nan = False
    #: Whether a failed type check is being repeated with named values, for its message.
    is_explaining_types = False

    # Transforms
    #: Whether the running code is a function that a transform will differentiate.
    is_in_transform = False
    #: The `autograd.vmap_scope.Scope` of the innermost `vmap` call.
    vmap_scope: Any = None
    #: Whether the batch is one example, whose gradient will be clipped by itself.
    is_single_example = False

    # Gradient checkpointing (`functions/forget.py`)
    #: The checkpoint whose function is running, and its number of calls to `replay_value` so far.
    checkpoint: Any = None
    replayed_values = 0
    #: While a checkpoint runs, a function that substitutes each node's input arrays.
    replay_inputs: Any = None
    #: The only checkpoint whose recomputed arrays are in memory.
    filled_checkpoint: weakref.ref[Any] | None = None

    # Compiled steps
    #: The trace that is being recorded.
    trace: Trace | None = None
    #: Maps the number of nodes in the trace so far to a low estimate of its final number.
    projected_nodes: Callable[[int], float] | None = None
    #: How often `tracing.abandon` has been called, with a trace or without.
    abandon_count = 0
    #: Whether compiled steps run eagerly, so that their results have graphs.
    needs_graph = False
    #: Whether every call that can run natively does, from the first on, even in a variant that is
    #: used once. Rounding then does not depend on call counts, so a resumed run repeats to the bit.
    is_repeatable = False
    #: Under `is_repeatable`, the `SavedShapes` that snapshots hold, if any. With it, steps compile
    #: only their frequent shapes, and a resumed run still makes the same choices.
    saved_shapes: Any = None
    #: Whether a compiled step is running, so that any other step is inlined.
    is_in_step = False
    #: Whether the running step has entered `compiling_separately`, and so stays plain Python.
    step_stays_eager = False
    #: The random keys that were drawn for a native call, and that its eager fallback uses again.
    replayed_keys: Iterator[int] = iter(())
    #: The `Attempt` that makes the opaque calls of the running trace or native call, and the
    #: outcomes of earlier attempts at the same call of the step (`capture/opaque/journal.py`).
    opaque_attempt: Any = None
    opaque_outcomes: list[Any] | None = None
    #: The `interrupts.DeferInterrupts` that is deferring Ctrl-C.
    interrupt_hold: Any = None
    #: The counters of the innermost open `profile` block. Each program that runs adds an entry.
    profile_counters: Any = None

    # Several processes (`tracing_hooks/exchanges.py`)
    #: Each exchange that a native call has made, with its results or its error.
    exchange_outcomes: tuple[tuple[Callable[..., Any], Any], ...] = ()
    #: The number of nested calls of compiled steps, and the calls to make after the outermost.
    step_depth = 0
    after_step_tasks: tuple[tuple[Callable[..., object], tuple[object, ...]], ...] = ()
    #: Whether a data set's `Shard` has given an example that it borrowed from another rank.
    has_read_borrowed = False

    # Reports (`reporting/reporter.py`)
    #: The reporters whose `with` blocks are open, the innermost last.
    reporters: tuple[Any, ...] = ()
    #: The list that `collecting` fills, with the number of reporters and the trace that it is for.
    report_collector: tuple[list[Any], int, Trace | None] | None = None

    # Optimizers
    #: The callbacks that roll the running update back (`optim/rollback.py`).
    update_rollback: contextlib.ExitStack | None = None
    #: For the monitors, whether each hook of the running update has clipped a gradient.
    clippings: list[Any] | None = None

    # Saving and loading
    #: The transactions of the loads that are under way, the innermost last.
    transactions: tuple[Any, ...] = ()
    #: Whether a link is being saved as a part of another link.
    is_saving_child = False
    #: The path and the parameter of the update rule that is being serialized. A rule has no
    #: reference to its parameter, and `UpdateRule.serialize` has no argument for one.
    serialized_parameter: tuple[str, Any] | None = None


modes = _Modes()


class using_modes:  # a class, because a generator would cost several times as much to enter
    """A context that sets modes of this thread, as in `with using_modes(needs_graph=True):`."""

    __slots__ = ("_outer", "_values")

    def __init__(self, **values: Any) -> None:
        self._values = values

    def __enter__(self) -> None:
        self._outer = {name: getattr(modes, name) for name in self._values}
        modes.__dict__.update(self._values)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        modes.__dict__.update(self._outer)
