"""`fiar.init()`: from a launcher's environment to a process group."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from fiar.cluster.council import Council
from fiar.cluster.topology import locate, most_ranks_on_a_gpu
from fiar.errors import UsageError


def init(*, device: str | None = None, timeout_s: float = 600) -> dist.ProcessGroup:
    """The group of all ranks of this job. A default process group that exists is reused.

    `device` is "cuda" or "cpu"; by default a GPU is used where there is one.
    """
    if dist.is_initialized():
        assert dist.group.WORLD is not None
        return dist.group.WORLD
    local = pick_device(device, int(os.environ.get("LOCAL_RANK", "0")))
    if not is_launched():
        return join(dist.HashStore(), 0, 1, local, timeout_s)
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_s)))
    return join(store, rank, size, local, timeout_s)


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def join(
    store: dist.Store, rank: int, size: int, local: torch.device, timeout_s: float
) -> dist.ProcessGroup:
    """Makes the default process group: gloo, with NCCL beside it where that can work."""
    places = Council(store, rank, size, timeout_s).gather(locate(local), "fiar.init()")
    # NCCL refuses ranks that share a GPU.
    own_gpus = all(place.gpu for place in places) and most_ranks_on_a_gpu(places) == 1
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if own_gpus else "gloo",
        store=dist.PrefixStore("default_pg", store),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout_s),
    )
    assert dist.group.WORLD is not None
    return dist.group.WORLD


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
