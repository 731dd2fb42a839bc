"""`Trainer`: the training loop, its extensions, and resuming after a snapshot or an error."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from catenary._src.base.modes import using_modes
from catenary._src.io.protocol.entries import as_json, is_loading, optional_json, serialize_child
from catenary._src.reporting.reporter import Reporter
from catenary._src.training import private_reports, resume_state
from catenary._src.training.coordinator import Coordinator, coordinator_for
from catenary._src.training.extension import Extension, Registration
from catenary._src.training.interrupts import Interrupts, never
from catenary._src.training.resume_state import OpenIteration
from catenary._src.training.rollback import Rollback
from catenary._src.training.triggers.schedule import TriggerLike, get_trigger, is_past


class Trainer:
    """Updates a model until the stop trigger fires, and runs extensions after registered update.

    A run resumed from a snapshot continues exactly as the original run would have. See
    docs/training.md.

    Args:
        updater: The object that performs one update, usually a `StandardUpdater`.
        stop_trigger: A trigger, or a pair such as `(20, "epoch")`. With the default, None, the run
            never ends.
        out: The output folder for logs, plots and snapshots. `run` creates it.
        extensions: Extensions to add with their default settings.

    Attributes:
        observation: A dict of the values reported in the current iteration, by name.
        reporter: The `ct.Reporter` that is current during an iteration.

    Example:
        >>> import tempfile
        >>> data = ct.datasets.TupleDataset(numpy.eye(4, dtype="f"), numpy.arange(4, dtype="i"))
        >>> optimizer = ct.optimizers.SGD().setup(L.Classifier(L.Linear(4, 4)))
        >>> updater = ct.training.StandardUpdater(ct.iterators.SerialIterator(data, 2), optimizer)
        >>> with tempfile.TemporaryDirectory() as out:
        ...     trainer = Trainer(updater, (2, "epoch"), out)
        ...     trainer.extend(ct.training.extensions.LogReport())
        ...     trainer.run()
        >>> [entry["iteration"] for entry in trainer.get_extension("LogReport").log]
        [2, 4]
    """

    def __init__(
        self,
        updater: Any,
        stop_trigger: TriggerLike = None,
        out: str | os.PathLike[str] = "result",
        extensions: Iterable[Callable[[Trainer], Any]] | None = None,
    ) -> None:
        self.updater = updater
        self.stop_trigger = get_trigger(stop_trigger)
        self.out = out
        self.observation: dict[str, Any] = {}
        self.reporter = Reporter()
        for name, optimizer in updater.get_all_optimizers().items():
            target = optimizer.target
            if target is None:
                raise ValueError(f"the optimizer {name!r} has no target: call setup(model) first")
            self.reporter.add_observer(name, target)
            self.reporter.add_observers(name, target.namedlinks(skipself=True))
        self._team = coordinator_for(updater)
        self._extensions: dict[str, Registration] = {}
        self._open_iteration: OpenIteration | None = None
        self._called_before_training: list[str] = []
        #: By optimizer name, the steps that a failed update completed. The retry skips them.
        self._steps_taken: dict[str, int] = {}
        #: The iteration of the snapshot that `autoload` has loaded for this call of `run`.
        self._autoloaded: int | None = None
        self._start_at: float | None = None
        self._snapshot_elapsed_time = 0.0
        self._final_elapsed_time: float | None = None
        updater.connect_trainer(self)
        for extension in extensions or ():
            self.extend(extension)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from version 0.1 has `_waiting`, and none of the three attributes set here.
        waiting = state.get("_waiting")
        self._open_iteration = None if waiting is None else OpenIteration(list(waiting))
        self._called_before_training, self._steps_taken = [], {}
        vars(self).update({name: value for name, value in state.items() if name != "_waiting"})

    @property
    def _coordinator(self) -> Coordinator:
        return self._team  # the attribute's name in users' pickles

    @property
    def is_before_training(self) -> bool:
        """Whether no update has been made yet, in this run or in the run that it resumes."""
        return self.updater.iteration == 0

    @property
    def elapsed_time(self) -> float:
        """The training time in seconds, including the time before a loaded snapshot.

        Raises:
            RuntimeError: `run` has not been called yet.
        """
        if self._final_elapsed_time is not None:
            return self._final_elapsed_time
        if self._start_at is None:
            raise RuntimeError("there is no elapsed time: the run has not started")
        return time.perf_counter() - self._start_at + self._snapshot_elapsed_time

    def extend(
        self,
        extension: Any,
        name: str | None = None,
        trigger: TriggerLike = None,
        priority: float | None = None,
        *,
        call_before_training: bool = False,
    ) -> None:
        """Register an extension. Arguments left as None are read from the extension's attributes.

        Args:
            extension: An `Extension`, or any callable that takes the trainer.
            name: The name for `get_extension` and in snapshots. The default is the extension's
                `name`, `default_name` or `__name__`. A name already in use gets the suffix '_1',
                '_2' and so on. 'training' is reserved.
            trigger: When the extension runs: a trigger, or a pair such as `(1, "epoch")`. The
                default is the extension's `trigger`, or else every iteration.
            priority: Higher priorities run first, and equal ones in the order added. The default is
                the extension's `priority`, or else `PRIORITY_READER`.
            call_before_training: Also run the extension once before the first update.
        """
        if not callable(extension):
            raise TypeError(f"an extension must be callable, and {extension!r} is not")
        if name is None:
            names = (getattr(extension, key, None) for key in ("name", "default_name", "__name__"))
            name = next((found for found in names if found is not None), None)
            if name is None:
                raise TypeError(f"this {type(extension).__name__} has no name: pass `name`")
        if name == "training":
            raise ValueError("an extension may not be named 'training'")
        if trigger is None:
            trigger = getattr(extension, "trigger", Extension.trigger)
        if priority is None:
            priority = getattr(extension, "priority", Extension.priority)
        trigger, stem, count = get_trigger(trigger), name, 0
        while name in self._extensions:
            count += 1
            name = f"{stem}_{count}"
        with contextlib.suppress(AttributeError):  # a bound method takes no attributes
            extension.name = name
        self._extensions[name] = Registration(
            name, extension, trigger, priority, call_before_training
        )

    def get_extension(self, name: str) -> Any:
        """Return the extension registered as `name`. Raise ValueError if there is none."""
        if name not in self._extensions:
            raise ValueError(f"there is no extension {name!r} among {list(self._extensions)}")
        return self._extensions[name].extension

    def run(self, show_loop_exception_msg: bool = True) -> None:
        """Train until the stop trigger fires.

        An exception in the loop is passed to each extension's `on_error`, and is raised again after
        all extensions are finalised. After an exception or Ctrl-C, calling `run` again continues
        from where training stopped, and skips no batch.

        Args:
            show_loop_exception_msg: Print an exception at once, in case finalising hangs.

        Raises:
            RuntimeError: An earlier call already ran until the stop trigger fired.
        """
        if self._final_elapsed_time is not None:
            raise RuntimeError("this trainer has finished its run: make a new one")
        os.makedirs(self.out, exist_ok=True)
        extensions = self._in_order()
        if self._start_at is not None:  # continuing an interrupted run
            self._snapshot_elapsed_time = self.elapsed_time
        self._start_at, self._autoloaded = time.perf_counter(), None
        with using_modes(is_repeatable=True), contextlib.ExitStack() as finalizers:
            finalizers.callback(self.updater.finalize)
            for registered in reversed(extensions):
                if finalize := self._coordinator.lifecycle_method(registered.extension, "finalize"):
                    finalizers.callback(finalize)
            self._initialize(extensions)
            self._open_iteration = self._coordinator.start_run(
                self, extensions, self._open_iteration
            )
            try:
                with Interrupts() as interrupts:
                    self._loop(extensions, interrupts)
            except Exception as error:
                self._report_error(error, extensions, show_loop_exception_msg)
                raise
        self._final_elapsed_time = self.elapsed_time

    def _in_order(self) -> list[Registration]:
        return sorted(self._extensions.values(), key=lambda each: -each.priority)

    def _initialize(self, extensions: Iterable[Registration]) -> None:
        for registered in extensions:
            if initialize := self._coordinator.lifecycle_method(registered.extension, "initialize"):
                # When resuming, discard the random draws of `initialize`: the original run made
                # them before its snapshot.
                is_resumed = not self.is_before_training
                with resume_state.keep_random_state() if is_resumed else contextlib.nullcontext():
                    initialize(self)

    def _resume_from(self, load: Callable[[], object], iteration: int | None) -> None:
        """Load a snapshot during `initialize`, unless another extension has loaded a later one."""
        if iteration is not None and iteration < (self._autoloaded or 0):
            return
        load()
        self._autoloaded = iteration
        stale = (e for e in self._in_order() if getattr(e.extension, "_initializes_from_state", 0))
        self._initialize(stale)

    def _loop(self, extensions: list[Registration], interrupts: Interrupts) -> None:
        coordinator, stop_trigger = self._coordinator, self.stop_trigger
        names, rollback = [each.name for each in extensions], Rollback(self.updater)
        was_open = self._open_iteration is not None
        if not was_open:
            self.observation = {}  # already seen by the stop trigger, or from a rolled-back update
        with self.reporter.scope(self.observation):
            if self.is_before_training:
                self._call_before_training(extensions)
            self._finish_iteration(interrupts)
        stops = is_past(stop_trigger, self)
        if was_open or not stops:
            stops |= coordinator.evaluate_trigger(self, stop_trigger)
        while not coordinator.broadcast_decision(stops):
            self.observation = {}
            with self.reporter.scope(self.observation):
                self._update(names, rollback, interrupts)
                self._finish_iteration(interrupts)
            stops = coordinator.evaluate_trigger(self, stop_trigger)

    def _call_before_training(self, extensions: list[Registration]) -> None:
        for name, extension, _, _, is_wanted in extensions:
            if is_wanted and name not in self._called_before_training:
                if self._coordinator.broadcast_decision(True, name):
                    self._coordinator.run_extension(self, name, extension)
                self._called_before_training.append(name)

    def _update(self, names: list[str], rollback: Rollback, interrupts: Interrupts) -> None:
        """Run one update and open its iteration. If the update raises, commit or roll it back."""
        interrupts.deliver()
        rollback.mark(self._steps_taken)
        try:
            interrupts.is_safe = rollback.is_reversible
            self.updater.update()
            interrupts.is_safe = never
        except BaseException as error:
            interrupts.is_safe = never
            if rollback.commit_or_undo(error):
                self._open_iteration = OpenIteration(names.copy())
            raise
        rollback.release()
        self._open_iteration = OpenIteration(names.copy())

    def _finish_iteration(self, interrupts: Interrupts) -> None:
        coordinator = self._coordinator
        # An extension that loads a snapshot replaces the open iteration.
        while (iteration := self._open_iteration) is not None and iteration.waiting:
            interrupts.deliver()
            name, is_due = iteration.waiting[0], False
            if (registered := self._extensions.get(name)) is not None:
                if iteration.is_due is None:
                    iteration.is_due = coordinator.evaluate_trigger(self, registered.trigger, name)
                is_due = coordinator.broadcast_decision(bool(iteration.is_due), name)
            del iteration.waiting[0]
            iteration.is_due = None
            if is_due:
                self._call(name, iteration, interrupts)
        self._open_iteration = None

    def _call(self, name: str, iteration: OpenIteration, interrupts: Interrupts) -> None:
        """Run an extension. If a repeatable one is interrupted, queue it for the resumed run."""
        extension = self._extensions[name].extension
        if not getattr(extension, "_is_repeatable", False):
            self._coordinator.run_extension(self, name, extension)
            return
        restore_random_state = resume_state.random_state_restorer()
        try:
            interrupts.is_safe = lambda: True
            self._coordinator.run_extension(self, name, extension)
            interrupts.is_safe = never
        except BaseException:
            interrupts.is_safe = never
            iteration.waiting.insert(0, name)
            iteration.is_due = True
            restore_random_state()
            raise

    def _report_error(
        self, error: Exception, extensions: list[Registration], is_shown: bool
    ) -> None:
        if is_shown:
            print(f"Exception in main training loop: {error}", file=sys.stderr)
            print("Traceback (most recent call last):", file=sys.stderr)
            traceback.print_tb(error.__traceback__)
            print("The extensions and the updater are finalised first.", file=sys.stderr)
        with self._coordinator.handling_error(self):
            for registered in extensions:
                if on_error := self._coordinator.lifecycle_method(registered.extension, "on_error"):
                    try:
                        on_error(self, error, error.__traceback__)
                    except Exception as failure:
                        error.add_note(
                            f"on_error of {registered.name!r} then failed too: {failure!r}"
                        )

    def serialize(self, serializer: Any) -> None:
        """Save or load the updater, the triggers, the extensions, the time and the random state.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        with self._coordinator.serializing(self, serializer):
            self._serialize(serializer)

    def _serialize(self, serializer: Any) -> None:
        self.updater.serialize(serializer["updater"])
        serialize_child(serializer, "stop_trigger", self.stop_trigger)
        for name, registered in self._extensions.items():
            serialize_child(serializer["extensions"], name, registered.extension)
            serialize_child(serializer["extension_triggers"], name, registered.trigger)
        resume_state.serialize_random_state(serializer, "_random_state", self.updater)
        if is_loading(serializer):
            self._load_own_state(serializer)
            # A stored random state means that the snapshot came from a non-private run, whose exact
            # values this private run must not publish.
            if resume_state.is_confidential(self.updater) and optional_json(
                serializer, "_random_state"
            ):
                self._withhold_exact_values()
        else:
            self._save_own_state(serializer)

    def _withhold_exact_values(self) -> None:
        is_public = private_reports.public_names(self._extensions)
        self.observation = {key: x for key, x in self.observation.items() if is_public(key)}
        private_reports.withhold(self.stop_trigger, is_public)
        for registered in self._extensions.values():
            private_reports.withhold(registered.extension, is_public)
            private_reports.withhold(registered.trigger, is_public)

    def _save_own_state(self, serializer: Any) -> None:
        has_started = self._start_at is not None
        seconds = self.elapsed_time if has_started else self._snapshot_elapsed_time
        is_secret = resume_state.is_confidential(self.updater)
        serializer("_snapshot_elapsed_time", 0.0 if is_secret else seconds)
        if self.is_before_training and self._called_before_training:
            as_json(serializer, "_called_before_training", self._called_before_training)
        if self._steps_taken:
            as_json(serializer, "_steps_taken", self._steps_taken)
        if (iteration := self._open_iteration) is not None:
            scalars = resume_state.encode_scalars(self.observation)
            waiting = iteration.waiting
            # Some observed values are not saved, so drop the extensions that may need them.
            if len(scalars) < len(self.observation):
                waiting = [name for name in waiting if self._reads_only_numbers(name)]
            as_json(serializer, "_open_iteration", [waiting, scalars])
            if iteration.is_due is not None and waiting[:1] == iteration.waiting[:1]:
                as_json(serializer, "_next_extension_is_due", iteration.is_due)

    def _reads_only_numbers(self, name: str) -> bool:
        registered = self._extensions.get(name)
        return registered is not None and getattr(
            registered.extension, "_reads_only_numbers", False
        )

    def _load_own_state(self, serializer: Any) -> None:
        self._snapshot_elapsed_time = serializer("_snapshot_elapsed_time", 0.0)
        steps = optional_json(serializer, "_steps_taken") or {}
        self._steps_taken = {name: int(count) for name, count in steps.items()}
        called = optional_json(serializer, "_called_before_training")
        self._called_before_training, self._open_iteration = list(called or ()), None
        if opened := optional_json(serializer, "_open_iteration"):
            waiting, scalars = opened
            is_due = optional_json(serializer, "_next_extension_is_due")
            self._open_iteration = OpenIteration(list(waiting), is_due)
            self.observation = resume_state.decode_scalars(scalars)
