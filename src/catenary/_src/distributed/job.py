"""Starting MPI, and ending the whole job when one rank ends."""

import atexit
import contextlib
import functools
import importlib
import os
import signal
import stat
import sys
import time
from types import TracebackType
from typing import Any

from catenary._src.base.optional import require
from catenary._src.distributed.channel import Channel, OutOfStep, wait
from catenary._src.distributed.launcher import launched_size

_LIBRARY = "an MPI library: run `pip install mpich`, or load your cluster's own"
#: The pause before an abort, since the launcher then drops any output that it has not forwarded.
_SECONDS_FOR_OUTPUT = 0.3

_channels: list[Channel] = []


def load_mpi() -> Any:
    """Import and return `mpi4py.MPI`. The import initialises MPI."""
    try:
        mpi = require("mpi4py.MPI", "mpi")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}. It also needs {_LIBRARY}", name=error.name) from None
    except (ImportError, RuntimeError) as error:
        raise ImportError(f"mpi4py needs {_LIBRARY}", name="mpi4py.MPI") from error
    return mpi


def check_launcher(mpi: Any) -> None:
    """Raise if the launcher and this MPI are incompatible, making each process rank 0 of 1."""
    if mpi.COMM_WORLD.size == 1 and (launched := launched_size()):
        raise RuntimeError(
            f"{launched}, but MPI sees one process: start the job with the mpiexec of the library "
            f"that mpi4py loaded, which is {mpi.get_vendor()[0]}, or give srun the --mpi option "
            "that suits it. For processes that are meant to train apart, pass "
            "mpi_comm=MPI.COMM_SELF to create_communicator"
        )


def open_channel(mpi: Any, comm: Any) -> Channel:
    """Open a channel among the ranks of `comm`, on which this process will announce its exit."""
    if mpi.COMM_WORLD.size > 1:
        _watch_for_the_end(mpi)
    # Unlike mpi4py's default class, this one sends objects of more than 2 GiB.
    channel = Channel(mpi, importlib.import_module("mpi4py.util.pkl5").Intracomm(comm.Dup()))
    _channels.append(channel)
    return channel


def watch_if_launched() -> None:
    """Under a launcher, make an uncaught exception end the job even before MPI is initialised.

    MPICH's launcher would otherwise let the other ranks wait for ever.
    """
    if launched_size():
        _watch_for_exceptions()


def _watch_for_exceptions() -> None:
    """Wrap `sys.excepthook`, so that an uncaught exception is printed and then ends the job."""
    process, show = os.getpid(), sys.excepthook

    def on_exception(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            show(kind, error, traceback)
        finally:
            if os.getpid() == process:
                _end_job(f"{kind.__name__}: {error}")

    sys.excepthook = on_exception


@functools.cache
def _watch_for_the_end(mpi: Any) -> None:
    """Install, once, the hooks that end the job if this rank fails or exits before the others."""
    process = os.getpid()

    def on_exit() -> None:
        if os.getpid() == process and not mpi.Is_finalized():
            try:
                _leave()
            except (OutOfStep, KeyboardInterrupt) as error:
                _end_job(str(error) or "interrupted")

    _watch_for_exceptions()  # the program may have replaced an earlier hook
    atexit.register(on_exit)


def _leave() -> None:
    """Wait for all ranks to exit. Raise `OutOfStep` if one is in a collective on any channel."""
    pending = [channel.announce_exit() for channel in _channels]

    def all_have_ended() -> bool:
        for rendezvous in [each for each in pending if each.is_complete()]:
            rendezvous.numbers()
            pending.remove(rendezvous)
        return not pending

    wait(all_have_ended)


def _has_launcher_socket() -> bool:
    """Whether MPICH's launcher started this process. A child inherits `PMI_FD` but no socket."""
    try:
        return stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (KeyError, ValueError, OSError):
        return False


def _end_job(cause: str) -> None:
    """Print `cause` and abort all ranks, unless MPI is finalised or this process is no rank."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_finalized():
        return
    world = mpi.COMM_WORLD if mpi is not None and mpi.Is_initialized() else None
    if world is None and not _has_launcher_socket():
        return  # other launchers go by the exit status, and a rank's child is no part of the job
    try:
        who = "a rank" if world is None else f"rank {world.rank} of {world.size}"
        sys.stderr.write(f"{who} ends the job: {cause}\n")
        for stream in sys.stderr, sys.stdout:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        time.sleep(_SECONDS_FOR_OUTPUT)
    finally:
        if world is not None:
            world.Abort(1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)  # a launcher ends the job when a rank dies of a signal
