"""torch's symmetric memory, with the conditions that its rendezvous sets."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed._symmetric_memory as symmetric_memory

from fiar.backends.base import BackendContext
from fiar.distributed.deadline import STEP_GRACE_S
from fiar.distributed.gil_watchdog import watched
from fiar.distributed.topology import most_ranks_on_a_gpu
from fiar.errors import SetupError

_ALLOW_OVERLAP = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
# Before this release torch numbers its exchanges by process, and waits for equal numbers.
_FIRST_TO_COUNT_BY_GROUP = (2, 16)
_LONGEST_EXCHANGE_S = 60.0
_FOLDER_VARIABLES = "TMPDIR", "TMP", "TEMP", "TEMPDIR"  # as torch reads them
_NO_DESCRIPTOR = "Failed to receive fd"
_rendezvous_count = 0


def require_own_allocator(device: torch.device) -> None:
    """NVSHMEM's and NCCL's need set-up of their own, and need not map every peer."""
    if (name := symmetric_memory.get_backend(device)) != "CUDA":
        raise SetupError(
            f"torch's symmetric memory is set to {name or 'an unknown backend'}, not CUDA",
            remedy="Set TORCH_SYMMMEM=CUDA or unset it, and leave out any set_backend() call",
        )


def allocate(size_bytes: int, device: torch.device) -> torch.Tensor:
    """Not symmetric_memory.empty: its pool rounds the size up, and keeps memory that is freed."""
    allocator = symmetric_memory._SymmetricMemory
    return allocator.empty_strided_p2p((size_bytes,), (1,), torch.uint8, device)


def rendezvous(memory: torch.Tensor, context: BackendContext) -> Any:
    with exchanging(context, "cuda"):
        return symmetric_memory.rendezvous(memory, context.group)


@contextmanager
def exchanging(context: BackendContext, backend: str, count: int = 1) -> Iterator[None]:
    """For `count` of torch's rendezvous. A barrier comes first, as torch's has no error path."""
    global _rendezvous_count  # noqa: PLW0603
    device_name = context.topologies[context.store_group.rank].host, context.device.index
    everyone = context.store_group.all_gather((_rendezvous_count, device_name), "the allocation")
    counts, device_names = zip(*everyone, strict=True)
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if len(set(counts)) > 1 and release < _FIRST_TO_COUNT_BY_GROUP:
        raise SetupError(
            "some of these ranks have opened an AllReduce on another group, and torch's symmetric "
            "memory would hang. Create the AllReduce of the larger group first"
        )
    _rendezvous_count += count
    # torch tells GPUs apart by their numbers, and each worker may see only its own "device 0".
    overlap = (
        len(set(device_names)) < len(device_names) or most_ranks_on_a_gpu(context.topologies) > 1
    )
    with _allowing_overlap() if overlap else nullcontext(), _with_deadline(context, backend):
        yield


@contextmanager
def _with_deadline(context: BackendContext, backend: str) -> Iterator[None]:
    """Ranks wait for one that fails inside the exchange, and hold Python's lock meanwhile: on the
    store, or for a file descriptor. They must give up while that one awaits their status."""
    wait_s = min(context.store_group.timeout_s / 2, _LONGEST_EXCHANGE_S)
    kill_s, rank = context.store_group.timeout_s + STEP_GRACE_S, context.store_group.rank
    kill_message = (
        f"fiar.errors.SetupError: the allocation of {backend} did not end within {kill_s:g} s: "
        f"rank {rank} on {context.topologies[rank].host} is frozen in torch's exchange of "
        "handles, and is killed. "
        "Restart every rank, and name another backend if it happens again"
    )
    store = context.group.get_group_store()
    usual, start_s = store.timeout, time.monotonic()  # type: ignore[attr-defined]
    store.set_timeout(timedelta(seconds=wait_s))
    try:
        with watched(_socket_path(), wait_s, kill_s, kill_message):
            yield
    except RuntimeError as error:
        if _NO_DESCRIPTOR not in str(error) or time.monotonic() - start_s < wait_s:
            raise
        raise SetupError(
            f"no file descriptor came within {wait_s:g} s in torch's exchange of handles",
            remedy="Fix the other ranks' errors, and give a host's ranks one TMPDIR",
        ) from error
    finally:
        store.set_timeout(usual)


def _socket_path() -> str:
    """Where torch waits for descriptors. It takes an empty message for an error."""
    folder = next((os.environ[name] for name in _FOLDER_VARIABLES if name in os.environ), "/tmp")
    return f"{folder}/symm_mem-{os.getpid()}"


@contextmanager
def _allowing_overlap() -> Iterator[None]:
    """Only for the moment: torch sets up no multicast while this is on."""
    was_set = _ALLOW_OVERLAP in os.environ
    os.environ.setdefault(_ALLOW_OVERLAP, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_ALLOW_OVERLAP, None)
