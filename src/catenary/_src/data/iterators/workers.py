"""Threads and processes that read examples in the background."""

from __future__ import annotations

import contextlib
import functools
import pickle
import queue
import signal
import threading
import traceback
from concurrent.futures import Future
from typing import Any, NamedTuple

from catenary._src.data.iterators.seeding import GeneratorSeeder, Seed
from catenary._src.data.iterators.serial import read_examples

_POLL_SECONDS = 0.5


class Task(NamedTuple):
    """All or part of a batch: the indices of its examples, and a random seed for each."""

    indices: list[int]
    seeds: list[Seed]


class ThreadWorker:
    """A daemon thread that runs tasks in order. A hung data set cannot block the exit."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._queue: queue.SimpleQueue[tuple[Task, Future[list[Any]]] | None] = queue.SimpleQueue()
        self._stopped = False
        self.task_count = 0
        self.thread = threading.Thread(target=self._serve, name="catenary prefetch", daemon=True)

    def submit(self, task: Task) -> Future[list[Any]]:
        """Queue a task. The thread starts at the first task, when all workers have forked."""
        if not self.task_count:
            self.thread.start()
        self.task_count += 1
        future: Future[list[Any]] = Future()
        self._queue.put((task, future))
        return future

    def retire(self) -> None:
        """End after the tasks that are queued."""
        self._queue.put(None)

    def stop(self) -> None:
        """End as soon as possible."""
        self._stopped = True
        self.retire()

    def _serve(self) -> None:
        while (entry := self._queue.get()) is not None and not self._stopped:
            task, future = entry
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._do(task))
                except BaseException as error:
                    future.set_exception(error)

    def _do(self, task: Task) -> list[Any]:
        return read_examples(self._dataset, task.indices)


class WorkerDied(RuntimeError):
    """A worker process ended in the middle of its work."""


class ProcessWorker(ThreadWorker):
    """A worker process, with a thread that sends it tasks and receives its examples.

    Each worker has its own pipe and no lock, so a killed worker cannot block the others.
    """

    def __init__(self, dataset: Any, shared_bytes: int) -> None:
        import multiprocessing

        super().__init__(None)
        self._shared = multiprocessing.RawArray("B", shared_bytes) if shared_bytes else None
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.Process(
            target=_work, args=(dataset, theirs, self._pipe, self._shared), daemon=True
        )
        with theirs:
            try:
                self._process.start()
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                error.add_note(
                    "Worker processes get the data set by pickle here, as they do by default on "
                    "Windows, on macOS and from Python 3.14 on. Define its functions and classes "
                    "at the top level of a module, or use a MultithreadIterator."
                )
                raise

    def stop(self) -> None:
        super().stop()
        self._end_process()
        if self.task_count and self.thread is not threading.current_thread():
            self.thread.join(2 * _POLL_SECONDS)

    def _end_process(self) -> None:
        self._process.kill()
        self._process.join(2 * _POLL_SECONDS)

    def _serve(self) -> None:
        with self._pipe:
            super()._serve()
            self._end_process()

    def _do(self, task: Task) -> list[Any]:
        try:
            # If `send` fails, its traceback holds a buffer that Python 3.13 cannot collect quietly.
            self._pipe.send_bytes(pickle.dumps(task))
            while not self._pipe.poll(_POLL_SECONDS):
                if not self._process.is_alive():  # the worker's child may hold the pipe open
                    raise EOFError
            spans, data = self._pipe.recv(), self._pipe.recv_bytes()
        except (EOFError, OSError):
            self._process.join(_POLL_SECONDS)
            raise WorkerDied(
                f"a worker process ended with exit code {self._process.exitcode} while it read "
                "examples. A negative code is a signal: -9 often means that memory ran out"
            ) from None
        shared = _bytes_of(self._shared)
        result = pickle.loads(data, buffers=[bytearray(shared[span]) for span in spans])
        if isinstance(result, BaseException):
            raise result
        return result


def _bytes_of(shared: Any) -> memoryview:
    return memoryview(b"" if shared is None else shared).cast("B")


def _work(dataset: Any, pipe: Any, parents_end: Any, shared: Any) -> None:
    """Run a worker process's loop, until the parent's end of the pipe closes."""
    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    generators = GeneratorSeeder()
    with contextlib.suppress(EOFError, OSError):
        while True:
            task = pipe.recv()
            try:
                spans, data = _pack(_read_seeded(dataset, task, generators), _bytes_of(shared))
            except Exception as error:
                spans, data = [], _pack_error(error)
            pipe.send(spans)
            pipe.send_bytes(data)


def _read_seeded(dataset: Any, task: Task, generators: GeneratorSeeder) -> list[Any]:
    examples = []
    for index, seed in zip(*task, strict=True):
        examples += generators.call_seeded(functools.partial(read_examples, dataset, [index]), seed)
    return examples


def _pack(examples: list[Any], shared: memoryview) -> tuple[list[slice], bytes]:
    """Pickle `examples`, leaving the arrays that fit in `shared`. Return their spans too."""
    spans: list[slice] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        start, raw = spans[-1].stop if spans else 0, buffer.raw()
        if not 0 < len(raw) <= len(shared) - start:
            return True
        spans.append(slice(start, start + len(raw)))
        shared[spans[-1]] = raw
        return False

    return spans, pickle.dumps(examples, protocol=5, buffer_callback=stays_in_pickle)


def _pack_error(error: Exception) -> bytes:
    note = "In a worker process:\n" + "".join(traceback.format_exception(error))
    try:
        error.add_note(note)
        data = pickle.dumps(error)
        pickle.loads(data)
    except Exception:
        return pickle.dumps(RuntimeError(note))
    return data
