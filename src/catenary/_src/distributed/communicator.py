"""`Communicator`: the group of processes in a job, and the collective calls that users make."""

import functools
import operator
from typing import Any

import numpy

from catenary._src.base.arrays import Array, force_array
from catenary._src.base.dtypes import is_arithmetic, is_half
from catenary._src.distributed import cores, job, replicas, sums
from catenary._src.nn.link import Link

#: ChainerMN's communicator names. MPI picks its own algorithm, so all are equivalent.
_NAMES = "naive flat pure_nccl non_cuda_aware hierarchical two_dimensional single_node".split()


class Communicator:
    """A group of processes, called ranks. Make one with `create_communicator`.

    The methods are collective: every rank must call them, in the same order. Otherwise all ranks
    raise a `RuntimeError` that says what each rank was doing.

    Args:
        mpi_comm: An mpi4py `Intracomm` of the processes. The default is `MPI.COMM_WORLD`.

    Attributes:
        rank: This process's index, from 0.
        size: The number of processes.
        intra_rank: This process's index among the processes on its machine.
        intra_size: The number of processes on this machine.
        inter_rank: The index of this machine.
        inter_size: The number of machines.
        mpi_comm: The mpi4py communicator, for other MPI calls. Mismatched calls on it are not
            detected.
    """

    def __init__(self, mpi_comm: Any = None) -> None:
        mpi = job.load_mpi()
        if mpi_comm is None or mpi_comm is not mpi.COMM_SELF:
            job.check_launcher(mpi)
        self.mpi_comm = comm = mpi.COMM_WORLD if mpi_comm is None else mpi_comm
        if not isinstance(comm, mpi.Intracomm):
            raise TypeError(f"mpi_comm must be an mpi4py Intracomm, not {type(comm).__name__}")
        self._channel = job.open_channel(mpi, comm)
        self.rank, self.size = self._channel.rank, self._channel.size
        machine = comm.Split_type(mpi.COMM_TYPE_SHARED, self.rank)
        self.intra_rank: int = machine.rank
        self.intra_size: int = machine.size
        first_here = machine.bcast(self.rank)
        firsts = sorted(set(comm.allgather(first_here)))
        self.inter_rank, self.inter_size = firsts.index(first_here), len(firsts)
        cores.share_cores(machine)
        machine.Free()

    def allreduce(self, data: Array) -> Array:
        """Sum an array over the ranks, element by element. A compiled step may call this method.

        Args:
            data: An integer or floating-point array, with the same shape and dtype on every rank. A
                float16 array is summed in float32.

        Returns:
            A new array with the shape and dtype of `data`, on every rank.
        """
        with self._channel.sharing_errors():
            data = force_array(data)
            if not is_arithmetic(data.dtype):
                raise TypeError(f"allreduce adds integers and real numbers, not {data.dtype}")
        wide = numpy.float32 if is_half(data.dtype) else data.dtype  # MPI has no float16
        operation = f"adding up an array of {data.dtype}{list(data.shape)}"
        (total,) = sums.sum_over_ranks(self._channel, operation, [data.astype(wide, copy=False)])
        return total.astype(data.dtype, copy=False)

    def bcast_obj(self, obj: Any, max_buf_len: int | None = None, root: int = 0) -> Any:
        """Send a Python object from one rank to all the others.

        Args:
            obj: Any picklable object. Only the value on rank `root` is used.
            max_buf_len: Ignored, and accepted for compatibility with ChainerMN.
            root: The rank that sends. The default is rank 0.

        Returns:
            `obj` itself on rank `root`, and a copy of that object on the other ranks.
        """
        return self._channel.broadcast("broadcasting an object", lambda: obj, root)

    def gather_obj(self, obj: Any, root: int = 0) -> list[Any] | None:
        """Collect a Python object from every rank on one rank.

        Args:
            obj: This rank's object, which must be picklable.
            root: The rank that receives. The default is rank 0.

        Returns:
            On rank `root`, a list of the `size` objects in rank order. On the other ranks, None.
        """
        return self._channel.gather("gathering objects", lambda: obj, root)

    def allreduce_obj(self, obj: Any) -> Any:
        """Add up a Python object from every rank.

        Args:
            obj: This rank's object, which must be picklable and support `+`.

        Returns:
            The objects joined by `+` in rank order, on every rank.
        """
        objects = self._channel.gather("adding up objects", lambda: obj)
        return functools.reduce(operator.add, objects)

    def bcast_data(self, model: Link) -> None:
        """Copy the parameters and persistent values of rank 0's model to all other ranks.

        Args:
            model: This rank's copy of the model, which is overwritten in place.

        Raises:
            ValueError: The ranks' models differ in structure, shapes, dtypes or frozen parameters.
        """
        replicas.require_same_models(self._channel, model)
        replicas.broadcast_state(self._channel, model)

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size}>"


def create_communicator(communicator_name: str = "naive", mpi_comm: Any = None) -> Communicator:
    """Connect the processes that `mpiexec` or `srun` started. With no launcher there is one rank.

    Every process must call this function. Afterwards, an uncaught exception on one rank ends all
    ranks, and the ranks on each machine divide its cores between them.

    Args:
        communicator_name: Any of ChainerMN's communicator names, such as the default "naive" or
            "pure_nccl". All behave the same.
        mpi_comm: An mpi4py `Intracomm`, to use only its processes. The default is `MPI.COMM_WORLD`.

    Returns:
        The `Communicator` of the processes.

    Raises:
        ImportError: mpi4py or an MPI library is missing.
        RuntimeError: The launcher started several processes, but MPI sees only this one.
    """
    if communicator_name not in _NAMES:
        raise ValueError(f"communicator_name is one of {_NAMES}, not {communicator_name!r}")
    return Communicator(mpi_comm)


def checked_communicator(value: object) -> Communicator:
    if not isinstance(value, Communicator):
        raise TypeError(f"expected what create_communicator gives, not a {type(value).__name__}")
    return value
