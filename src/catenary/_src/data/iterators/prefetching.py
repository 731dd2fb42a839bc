"""Iterators that prefetch the next batches while the current one is in use.

They yield the same batches as a `SerialIterator`. Prefetched batches are only a cache, keyed by
task, and are not part of the saved state. An epoch's order is never drawn early, since that would
change the random numbers of the training steps in between.
"""

import concurrent.futures
import hashlib
import os
import pickle
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import numpy

from catenary._src.base.checks import checked_count
from catenary._src.base.processors import usable_cpus
from catenary._src.data.iterators.serial import BatchIterator, Cursor, Sampler, epoch_size
from catenary._src.data.iterators.workers import ProcessWorker, Task, ThreadWorker, WorkerDied
from catenary._src.io.protocol.base import AbstractSerializer
from catenary._src.io.protocol.entries import optional

Futures = list[concurrent.futures.Future[list[Any]]]


class _WorkerPool:
    """One iterator's workers in one process, and the batches that have been submitted to them."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.workers: list[ThreadWorker] = []
        self.retired: list[ThreadWorker] = []
        self.pending: list[tuple[Task, Futures]] = []
        self.last_worker = 0

    def cancel(self) -> None:
        for _, futures in self.pending:
            for future in futures:
                future.cancel()
        self.pending = []

    def stop(self) -> None:
        if self.process == os.getpid():  # a forked copy must not stop its parent's workers
            self.cancel()
            for worker in self.workers + self.retired:
                worker.stop()
            self.workers, self.retired = [], []


class _Prefetching(BatchIterator):
    _outside_loading = ("dataset", "_crew")
    _crew: _WorkerPool | None = None
    _worker_count: int
    _depth = 1
    _tasks_per_worker: int | None = None

    def _new_worker(self) -> ThreadWorker:
        return ThreadWorker(self.dataset)

    def _task(self, start: Cursor, indices: list[int]) -> Task:
        return Task(indices, [])

    def _wait(self, futures: Futures) -> list[Any]:
        return [example for future in futures for example in future.result()]

    def reset(self) -> None:
        super().reset()
        if self._crew is not None and self._crew.process == os.getpid():
            self._crew.cancel()

    def finalize(self) -> None:
        """Stop the workers. They restart if another batch is requested."""
        if self._crew is not None:
            self._crew.stop()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the workers, so that a copy starts its own."""
        return {**vars(self), "_crew": None}

    def _fetch(self, start: Cursor, indices: list[int]) -> list[Any]:
        if self._crew is None or self._crew.process != os.getpid():
            self._crew = _WorkerPool()
            weakref.finalize(self, self._crew.stop)
        pool = self._crew
        while len(pool.workers) < self._worker_count:
            pool.workers.append(self._new_worker())
        tasks = [self._task(start, indices), *self._upcoming_tasks()]
        if any(old != new for (old, _), new in zip(pool.pending, tasks, strict=False)):
            pool.cancel()
        for task in tasks[len(pool.pending) :]:
            pool.pending.append((task, self._submit(pool, task)))
        return self._wait(pool.pending.pop(0)[1])

    def _upcoming_tasks(self) -> Iterator[Task]:
        """Yield the tasks of the next batches, as far as the current order determines them."""
        cursor = self._cursor
        needs_new_order = cursor.order is not None and self._repeat
        for _ in range(self._depth):
            room = epoch_size(self) - cursor.position
            if self._is_over(cursor) or (needs_new_order and room < self.batch_size):
                return
            indices, end = self._step(cursor, lambda order, _: order)
            yield self._task(cursor, indices)
            if needs_new_order and end.epoch > cursor.epoch:
                return
            cursor = end

    def _submit(self, pool: _WorkerPool, task: Task) -> Futures:
        """Split a batch among the workers, round-robin."""
        share = -(-len(task.indices) // len(pool.workers))
        futures = []
        for start in range(0, len(task.indices), share):
            pool.last_worker = (pool.last_worker + 1) % len(pool.workers)
            worker = pool.workers[pool.last_worker]
            if worker.task_count == self._tasks_per_worker:
                pool.retired = [old for old in pool.retired if old.thread.is_alive()] + [worker]
                worker.retire()
                worker = pool.workers[pool.last_worker] = self._new_worker()
            part = slice(start, start + share)
            futures.append(worker.submit(Task(task.indices[part], task.seeds[part])))
        return futures


class MultithreadIterator(_Prefetching):
    """A `SerialIterator` that prefetches the next batch in threads.

    Threads help when reading waits for files, or releases the GIL. If the data set draws from a
    global random generator, it races with the training step and the run cannot be repeated: use a
    `MultiprocessIterator` instead.

    Args:
        dataset: Anything with a length and indexing.
        batch_size: The number of examples in a batch.
        repeat: Continue for ever, filling an epoch's last batch from the next epoch. Otherwise
            there is one epoch, whose last batch may be short.
        shuffle: Draw a new order for each epoch from NumPy's global generator. This is the default,
            unless there is an `order_sampler`.
        n_threads: The number of threads that share each batch.
        order_sampler: Gives each epoch's order. See `OrderSampler`.
    """

    _order_keys = ("_order", "order")

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_threads: int = 1,
        order_sampler: Sampler | None = None,
    ) -> None:
        self.n_threads = self._worker_count = checked_count("n_threads", n_threads)
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler)


class MultiprocessIterator(_Prefetching):
    """A `SerialIterator` that prefetches the next batches in worker processes.

    The workers start with the first batch, each with its own copy of the data set. They end on
    `finalize`, when the iterator is collected, or when the program exits. An error in a worker is
    raised by the `next` that requests its batch. On Windows, on macOS and from Python 3.14 on,
    `multiprocessing` does not fork by default: the data set must pickle, and the script needs
    `if __name__ == "__main__":`.

    Before each example, a worker seeds `numpy.random` and `random` from the example's position in
    the run. So random transforms differ from example to example, but follow `numpy.random.seed` and
    resume exactly, with any number of workers.

    The same holds for each `Generator`, `RandomState` and `random.Random` that the data set draws
    from, if it exists before the workers start. A worker reads an example twice when it first finds
    such a generator in use. If the program holds more than 64 generators, they are seeded once in
    each worker: their draws differ, but do not resume exactly.

    Args:
        dataset: Anything with a length and indexing.
        batch_size: The number of examples in a batch.
        repeat: Continue for ever, filling an epoch's last batch from the next epoch. Otherwise
            there is one epoch, whose last batch may be short.
        shuffle: Draw a new order for each epoch from NumPy's global generator. This is the default,
            unless there is an `order_sampler`.
        n_processes: The number of workers. The default is one for each usable CPU.
        n_prefetch: The number of batches to read ahead.
        shared_mem: The bytes of shared memory for each example's arrays. Arrays that do not fit,
            and by default all arrays, come through a pipe.
        order_sampler: Gives each epoch's order. See `OrderSampler`.
        dataset_timeout: The seconds that a batch may take before a `TimeoutWarning`, or None.
        maxtasksperchild: Replace a worker once it has read its part of this many batches.
    """

    class TimeoutWarning(RuntimeWarning):
        """A batch takes longer than `dataset_timeout`. As an error, it also stops the workers."""

    _seed = 0

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_processes: int | None = None,
        n_prefetch: int = 1,
        shared_mem: int | None = None,
        order_sampler: Sampler | None = None,
        dataset_timeout: float | None = 30.0,
        maxtasksperchild: int | None = None,
    ) -> None:
        count = checked_count("n_processes", n_processes or usable_cpus())
        self.n_processes = self._worker_count = count
        self.n_prefetch = self._depth = max(n_prefetch, 1)
        if shared_mem is not None and shared_mem < 0:
            raise ValueError(f"shared_mem must be a number of bytes, not {shared_mem}")
        self.shared_mem, self.dataset_timeout = shared_mem, dataset_timeout
        if maxtasksperchild is not None:
            self._tasks_per_worker = checked_count("maxtasksperchild", maxtasksperchild)
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler)

    def reset(self) -> None:
        super().reset()
        # Hash the global state instead of drawing, so later draws match a SerialIterator's run.
        state = pickle.dumps((self._seed, numpy.random.get_state(legacy=False)), protocol=5)
        self._seed = int.from_bytes(hashlib.sha256(state).digest()[:4])

    def serialize(self, serializer: AbstractSerializer) -> None:
        super().serialize(serializer)
        self._seed = optional(serializer, "_seed", self._seed)

    def _new_worker(self) -> ThreadWorker:
        share = -(-self.batch_size // self._worker_count)
        return ProcessWorker(self.dataset, int(self.shared_mem or 0) * share)

    def _task(self, start: Cursor, indices: list[int]) -> Task:
        run = self._seed, start.epoch, start.position
        return Task(indices, [(*run, i) for i in range(len(indices))])

    def _wait(self, futures: Futures) -> list[Any]:
        try:
            done, running = concurrent.futures.wait(
                futures, self.dataset_timeout, concurrent.futures.FIRST_EXCEPTION
            )
            for future in done:
                future.result()
            if running:
                message = (
                    f"a batch has taken over {self.dataset_timeout} s. If the data set is just "
                    "slow, raise dataset_timeout. If it is stuck, a library in it may not survive "
                    "a fork: call multiprocessing.set_start_method('forkserver') first"
                )
                warnings.warn(message, self.TimeoutWarning, stacklevel=4)
            return super()._wait(futures)
        except (WorkerDied, self.TimeoutWarning):
            self.finalize()
            raise
