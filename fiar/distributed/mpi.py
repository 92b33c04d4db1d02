"""Uses MPI for one thing: to tell the other ranks where rank 0's store is."""

import atexit
import ctypes
import importlib
import os
import sys
import threading
from typing import Any

import torch.distributed as dist

from fiar.distributed import network
from fiar.distributed.deadline import poll
from fiar.distributed.launchers import LOOPBACK, Address, LaunchedRank
from fiar.distributed.store import RanksMissing, StoreGroup
from fiar.errors import FiarError, SetupError, UsageError

# Point to point, since a broadcast's tree would let one absent rank hold up others.
_TAG = 0x7F1A
_INSTEAD = "or set MASTER_ADDR and MASTER_PORT to do without mpi4py"


def require_communicator(comm: Any) -> None:
    api = sys.modules.get("mpi4py.MPI")
    if api and isinstance(comm, api.Comm) and comm == api.COMM_NULL:
        raise UsageError("comm is MPI.COMM_NULL: this rank is not in that communicator")
    if not (api and isinstance(comm, api.Intracomm)):
        raise UsageError(f"comm must be an mpi4py intracommunicator, not {comm!r:.60}")
    if not api.Is_initialized() or api.Is_finalized():
        raise UsageError("comm cannot be used: MPI is not initialised, or is finalised")


def world(launch: LaunchedRank, timeout_s: float) -> Any:
    """MPI.COMM_WORLD, initialised if need be, and known to be the launcher's."""
    try:
        package = importlib.import_module("mpi4py")
        if "mpi4py.MPI" not in sys.modules:
            package.rc(initialize=False, finalize=True)
        api = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(
            f"under mpirun, ranks meet through mpi4py, which does not load ({cause})",
            remedy=f"Install fiar's mpi extra and this launcher's MPI library, {_INSTEAD}",
        ) from error
    if not api.Is_initialized():
        _initialise(api, launch, timeout_s)
    require_communicator(api.COMM_WORLD)
    if api.COMM_WORLD.size != launch.size:
        raise SetupError(
            f"{launch.launcher} started {launch.size} ranks, but mpi4py has loaded "
            f"{api.get_vendor()[0]}, which sees {api.COMM_WORLD.size}",
            remedy=f"Set MPI4PY_LIBMPI to the launcher's own library, {_INSTEAD}",
        )
    return api.COMM_WORLD


def _initialise(api: Any, launch: LaunchedRank, timeout_s: float) -> None:
    """MPI_Init waits for all ranks and cannot be cancelled, so missing the deadline is fatal."""

    def give_up() -> None:
        message = (
            f"fiar: rank {launch.rank} waited {timeout_s:g} s in MPI_Init for ranks that have not "
            "called fiar.init(). Set MASTER_ADDR and MASTER_PORT to have them named\n"
        )
        os.write(2, message.encode())
        os._exit(1)

    timer = threading.Timer(timeout_s, give_up)
    timer.start()
    try:
        # mpi4py's own Init_thread keeps the GIL, which the timer needs.
        provided = ctypes.c_int()
        library = ctypes.CDLL(api.__file__)
        library.MPI_Init_thread(None, None, api.THREAD_MULTIPLE, ctypes.byref(provided))
    finally:
        timer.cancel()
    for comm in api.COMM_WORLD, api.COMM_SELF:
        comm.Set_errhandler(api.ERRORS_RETURN)  # as mpi4py would
    atexit.register(lambda: abort_at_exit() if hasattr(sys, "last_value") else None)


def abort_at_exit() -> None:
    """After an error. MPI_Finalize would wait for ranks that may never get there."""
    if "mpi4py.MPI" in sys.modules:
        importlib.import_module("mpi4py.run").set_abort_status(1)


def meet(comm: Any, on_one_host: bool, timeout_s: float) -> dist.Store:
    """A new store that every rank of `comm` has reached."""
    store: dist.Store
    sends = []
    if comm.rank == 0:
        try:
            address = Address(LOOPBACK if on_one_host else network.own_address(), 0)
            store = server = network.host_store(address, timeout_s)
        except FiarError as error:
            _finish(_tell_others(comm, f"rank 0: {error}"))
            raise SetupError(f"rank 0: {error}") from error
        sends = _tell_others(comm, address._replace(port=server.port))
    else:
        store = network.reach_store(_hear_from_rank_0(comm, timeout_s), timeout_s)
    store_group = StoreGroup(store, comm.rank, comm.size, timeout_s)
    # MPI moves a message only while its sender is inside an MPI call.
    store_group.all_gather(None, "fiar.init()", meanwhile=lambda: _are_done(sends))
    _finish(sends)
    return store


def _tell_others(comm: Any, news: Address | str) -> list[Any]:
    return [comm.isend(news, rank, _TAG) for rank in range(1, comm.size)]


def _are_done(sends: list[Any]) -> bool:
    return not sends or sends[0].Testall(sends)


def _finish(sends: list[Any]) -> None:
    any(_are_done(sends) for _ in poll(5))


def _hear_from_rank_0(comm: Any, timeout_s: float) -> Address:
    if not any(comm.iprobe(0, _TAG) for _ in poll(timeout_s)):
        problem = f"rank 0 did not reach fiar.init() within {timeout_s:g} s"
        raise RanksMissing(
            problem, [0], remedy="Read its log, or raise timeout_s if it is only slow"
        )
    news = comm.recv(source=0, tag=_TAG)
    if isinstance(news, str):
        raise SetupError(news)
    return news
