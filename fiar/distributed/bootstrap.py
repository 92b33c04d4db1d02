"""`fiar.init()`: from a launcher's environment, or an MPI communicator, to a process group."""

import functools
import os
import secrets
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from fiar.capacity.units import require_timeout
from fiar.distributed import launchers, mpi, network
from fiar.distributed.launchers import Address, LaunchedRank
from fiar.distributed.store import StoreGroup
from fiar.distributed.topology import most_ranks_on_a_gpu, read_topology
from fiar.errors import SetupError, UsageError

# Groups made for a communicator of only some of the job's ranks. One may be the default group.
_partial_groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def init(
    comm: Any = None, *, device: str | None = None, timeout_s: float = 600
) -> dist.ProcessGroup:
    """Joins this job's ranks, under torchrun, mpirun or srun, or alone.

    Arguments:
        comm: an mpi4py communicator, to join only its ranks.
        device: "cuda" or "cpu". By default this rank's GPU, if there is one, is made current.

    Returns:
        The default group if it has those ranks, else a new one, which becomes it if there is none.
    """
    require_timeout(timeout_s)
    if comm is not None:
        mpi.require_communicator(comm)
    launch, default = launchers.detect(), dist.group.WORLD
    local = pick_device(device, _gpu_number(launch, default, comm))
    if comm is not None:
        return _join_communicator(comm, launch, local, timeout_s)
    if default is not None and default not in _partial_groups:
        return default
    if launch is None or launch.size == 1:
        return join(dist.HashStore(), 0, 1, local, timeout_s)
    address = launchers.store_address(launch)
    if address is None:
        return _join_communicator(mpi.world(launch, timeout_s), launch, local, timeout_s)
    store = dist.PrefixStore(launchers.attempt_name(launch), _store_at(address, launch, timeout_s))
    return join(store, launch.rank, launch.size, local, timeout_s)


def is_launched() -> bool:
    """Whether a launcher started this process as one of several ranks."""
    launch = launchers.detect()
    return launch is not None and launch.size > 1


def pick_device(kind: str | None, local_rank: int) -> torch.device:
    """Makes this rank's GPU the current one. With fewer GPUs than ranks, ranks share them."""
    if kind not in (None, "cpu", "cuda"):
        raise UsageError(f"device must be 'cuda' or 'cpu', not {kind!r}")
    if kind == "cpu" or (kind is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UsageError("device is 'cuda', but torch finds no GPU")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _gpu_number(launch: LaunchedRank | None, default: dist.ProcessGroup | None, comm: Any) -> int:
    # A caller that has made its own group, or runs alone, may have chosen already.
    if torch.cuda.is_initialized() and (default is not None or launch is None):
        return torch.cuda.current_device()
    if launch:
        return launch.local_rank
    if default is not None:
        return default.rank()
    return 0 if comm is None else comm.rank


def join(
    store: dist.Store, rank: int, size: int, local: torch.device, timeout_s: float
) -> dist.ProcessGroup:
    """Makes a process group: gloo, with NCCL beside it where that can work.

    It is the default group, unless some rank has one already.
    """
    store_group = StoreGroup(store, rank, size, timeout_s)
    with store_group.propagating_errors("fiar.init()"):
        default_rank = dist.get_rank() if dist.is_initialized() else None
        own = read_topology(local, timeout_s), default_rank, secrets.token_hex(8)
        everyone = store_group.all_gather(own, "fiar.init()")
        topologies, default_ranks, names = zip(*everyone, strict=True)
        if len({topology.machine for topology in topologies}) > 1:
            network.choose_gloo_interface()
    # NCCL refuses ranks that share a GPU.
    own_gpus = all(topology.gpu for topology in topologies) and most_ranks_on_a_gpu(topologies) == 1
    libraries = "cpu:gloo,cuda:nccl" if own_gpus else "gloo"
    options: dict[str, Any] = {
        # A store can outlive a group, as torchrun's does, and gloo would read the old addresses.
        "store": dist.PrefixStore(names[0], store),
        "timeout": timedelta(seconds=timeout_s),
    }
    is_default = all(number is None for number in default_ranks)
    group = None
    try:
        with store_group.propagating_errors("the creation of the process group"):
            if is_default:
                group = _make_default_group(libraries, rank, size, options)
            else:
                group = _make_further_group(libraries, rank, default_ranks, names[0], options)
    except SetupError:
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)
        raise
    assert group is not None
    return group


def _make_default_group(
    libraries: str, rank: int, size: int, options: dict[str, Any]
) -> dist.ProcessGroup | None:
    try:
        dist.init_process_group(libraries, rank=rank, world_size=size, **options)
    except RuntimeError as error:
        raise SetupError(
            f"gloo cannot connect the ranks ({str(error).strip()})",
            remedy="Set GLOO_SOCKET_IFNAME to an interface that all hosts reach",
        ) from error
    return dist.group.WORLD


def _make_further_group(
    libraries: str, rank: int, default_ranks: tuple[Any, ...], name: str, options: dict[str, Any]
) -> Any:
    """dist.new_group takes only ranks of the default group, and a communicator may have others."""
    make: Any = distributed_c10d._new_process_group_helper
    group, _ = make(len(default_ranks), rank, [], libraries, group_name=f"fiar-{name}", **options)
    ranks = {number: index for index, number in enumerate(default_ranks) if number is not None}
    if default_ranks[rank] is not None:
        ranks[default_ranks[rank]] = rank
    distributed_c10d._world.pg_group_ranks[group] = ranks
    return group


def _join_communicator(
    comm: Any, launch: LaunchedRank | None, local: torch.device, timeout_s: float
) -> dist.ProcessGroup:
    store: dist.Store = dist.HashStore()
    if comm.size > 1:
        store = mpi.meet(comm, bool(launch and launch.on_one_host), timeout_s)
    if _is_default_group(StoreGroup(store, comm.rank, comm.size, timeout_s)):
        assert dist.group.WORLD is not None
        return dist.group.WORLD
    group = join(store, comm.rank, comm.size, local, timeout_s)
    if launch and comm.size < launch.size:
        _partial_groups.add(group)
    return group


def _is_default_group(store_group: StoreGroup) -> bool:
    """Whether these ranks are those of one default group, in the same order."""
    default, mark = dist.group.WORLD, None
    if default is not None and (default.rank(), default.size()) == (
        store_group.rank,
        store_group.size,
    ):
        mark = default.get_group_store().compare_set("fiar/identity", "", secrets.token_hex(8))
    marks = store_group.all_gather(mark, "fiar.init()")
    return mark is not None and len(set(marks)) == 1


def _store_at(address: Address, launch: LaunchedRank, timeout_s: float) -> dist.Store:
    has_host = (
        launch.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    )
    if launch.rank == 0 and not has_host:
        return _lasting_store(address, timeout_s)
    return network.reach_store(address, timeout_s)


# Kept until exit, or after destroy_process_group() a quick rank could reach a store about to close.
_lasting_store = functools.cache(network.host_store)
