"""Collective operations that raise an error, instead of hanging, when the ranks disagree.

Each operation starts with a *rendezvous*: an all-gather of short headers that say what each rank is
about to do. A rank that has failed or is exiting joins the others' next rendezvous to report that.
Blocking MPI calls are made only after all ranks have arrived at a rendezvous.
"""

import collections
import contextlib
import itertools
import os
import pickle
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.tracing_hooks import exchanges, tracing
from catenary._src.compiler.api import TRACING_FAILURES

#: A waiting rank spins for `_POLL_SECONDS`. Between later polls it sleeps for a fraction of its
#: wait so far, up to a limit in seconds.
_POLL_SECONDS, _SLEEP_SHARE, _LONGEST_SLEEP = 1e-3, 1 / 32, 0.02
#: MPI counts elements in a C int.
_MOST_ELEMENTS = 2**30
_FAILED = "failed with "
#: A rank's header: a CRC of the description of its operation, and one number of payload.
_HEADER = struct.Struct("dd")


class OutOfStep(RuntimeError):
    """Raised on all ranks when one has failed, has exited, or is in a different collective call."""


class Channel:
    """Checked collective operations on a private duplicate of an MPI communicator.

    Each `operation` argument is a description that must be equal on all ranks. Error messages
    use it to complete the sentence "rank 1 is ...".

    Args:
        mpi: The module `mpi4py.MPI`.
        objects: The duplicate communicator, of a class that can send large pickled objects.
    """

    def __init__(self, mpi: Any, objects: Any) -> None:
        self._in_place, self._comm = mpi.IN_PLACE, objects
        self.rank: int = objects.rank
        self.size: int = objects.size
        self.object_ids = itertools.count()  # IDs for objects that all ranks create in one order

    def rendezvous(self, operation: str, number: float = 0.0) -> list[float]:
        """Wait for all ranks, and return each rank's `number`. Raise if `operation` differs."""
        exchanges.leave_trace()
        rendezvous = Rendezvous(self._comm, f"is {operation}", number)
        wait(rendezvous.is_complete)
        return rendezvous.numbers()

    def announce_exit(self) -> "Rendezvous":
        """Start the rendezvous that announces this rank's exit, without waiting for the others."""
        return Rendezvous(self._comm, "has ended")

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Wrap local work before a rendezvous. If the block raises, other ranks get `OutOfStep`."""
        try:
            yield
        except OutOfStep:
            raise
        except Exception as error:
            if tracing.current() is not None and isinstance(error, TRACING_FAILURES):
                raise  # the step may still succeed eagerly, so tell no other rank
            exchanges.leave_trace()
            rendezvous = Rendezvous(self._comm, f"{_FAILED}{type(error).__name__}: {error}")
            wait(rendezvous.is_complete)
            with contextlib.suppress(OutOfStep):
                rendezvous.numbers()
            raise

    def allreduce(self, array: Array) -> None:
        """Sum a contiguous array over the ranks, in place. A rendezvous must come first."""
        flat = array.reshape(-1)
        for start in range(0, flat.size, _MOST_ELEMENTS):
            self._comm.Allreduce(self._in_place, flat[start : start + _MOST_ELEMENTS])

    def broadcast(self, operation: str, make: Callable[[], Any], root: int = 0) -> Any:
        """Call `make` on rank `root` only, and return its result on every rank."""
        with self.sharing_errors():
            own = make() if self.rank == self._checked_root(root) else None
            data = pickle.dumps(own, pickle.HIGHEST_PROTOCOL)
        self.rendezvous(f"{operation} from rank {root}")
        data = self._comm.bcast(data, root)
        return own if self.rank == root else pickle.loads(data)

    def scatter(self, operation: str, make: Callable[[], Sequence[Any]], root: int) -> Any:
        """Call `make` on rank `root` only, and return item i of its result on rank i."""
        with self.sharing_errors():
            shares = make() if self.rank == self._checked_root(root) else [None] * self.size
            data = [
                pickle.dumps(None if rank == root else share, pickle.HIGHEST_PROTOCOL)
                for rank, share in enumerate(shares)
            ]
        self.rendezvous(f"{operation} from rank {root}")
        received = self._comm.scatter(data, root)
        return shares[root] if self.rank == root else pickle.loads(received)

    def gather(self, operation: str, make: Callable[[], Any], root: int | None = None) -> Any:
        """Call `make` on every rank, and return the list of results.

        If `root` is given, only that rank gets the list, and the others get None.
        """
        with self.sharing_errors():
            where = "" if root is None else f" on rank {self._checked_root(root)}"
            data = pickle.dumps(make(), pickle.HIGHEST_PROTOCOL)
        self.rendezvous(operation + where)
        gathered = self._comm.allgather(data) if root is None else self._comm.gather(data, root)
        return None if gathered is None else [*map(pickle.loads, gathered)]

    def _checked_root(self, root: int) -> int:
        """Return `root`, or raise a ValueError if it is not a valid rank."""
        if not isinstance(root, int | numpy.integer) or not 0 <= root < self.size:
            raise ValueError(f"root must be a rank, from 0 to {self.size - 1}, not {root!r}")
        return root

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a communicator cannot be copied or pickled, nor can what holds one")


class Rendezvous:
    """One rank's non-blocking all-gather of headers, which starts on construction."""

    def __init__(self, comm: Any, state: str, number: float = 0.0) -> None:
        self._comm, self._state = comm, state
        self._own = _HEADER.pack(zlib.crc32(state.encode(errors="replace")), number)
        self._headers = bytearray(_HEADER.size * comm.size)
        self.is_complete: Callable[[], bool] = comm.Iallgather(self._own, self._headers).Test

    def numbers(self) -> list[Any]:
        """Return each rank's number, once `is_complete()`. Raise `OutOfStep` if states differ."""
        headers = memoryview(self._headers).cast("d").tolist()
        if len(set(headers[::2])) > 1:
            raise OutOfStep(_mismatch_message(self._comm.allgather(self._state)))
        return headers[1::2]


def _mismatch_message(states: list[str]) -> str:
    """Build the message of an `OutOfStep` error from each rank's state."""
    ranks = collections.defaultdict(list)
    for rank, state in enumerate(states):
        ranks[state].append(rank)
    clauses = {
        state: f"rank {first}{f' (like {len(others)} more)' if others else ''} {state}"
        for state, (first, *others) in ranks.items()
    }
    if failures := [clause for state, clause in clauses.items() if state.startswith(_FAILED)]:
        return "; ".join(failures)
    return (
        f"the ranks are out of step: {', but '.join(clauses.values())}. "
        "Every rank must make the same collective calls, in the same order."
    )


def wait(is_over: Callable[[], bool]) -> None:
    """Poll until `is_over()`. Unlike an MPI wait, this frees the core and handles signals."""
    began = time.perf_counter()
    while not is_over():
        waited = time.perf_counter() - began
        if waited > _POLL_SECONDS:
            time.sleep(min(waited * _SLEEP_SHARE, _LONGEST_SLEEP))
        elif hasattr(os, "sched_yield"):
            os.sched_yield()
