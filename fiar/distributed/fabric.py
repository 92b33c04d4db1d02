"""Tries the links between GPUs for real, with no kernel that waits. NVML's word is not enough."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver as cuda

from fiar.distributed.store import StoreGroup, describe_by_rank
from fiar.distributed.topology import RankTopology, why_no_peer_mapping, why_not_one_host
from fiar.errors import SetupError, name_ranks

_FABRIC = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC
_WORD_BYTES = 4
_PURPOSE = "the test of peer access"


def why_peer_stores_fail(
    store_group: StoreGroup, topologies: Sequence[RankTopology], device: torch.device
) -> str | None:
    """Each rank writes a word to every rank of its host. All ranks get the same answer.

    Where an IOMMU or ACS breaks PCIe peer access, the driver still maps the peer, and stores are
    lost. A peer that cannot be mapped this way proves nothing, as backends map theirs in others.
    The GPU's context must be current.
    """
    if device.type != "cuda" or why_no_peer_mapping(topologies):
        return None
    own = topologies[store_group.rank]
    words = np.zeros(store_group.size, np.uint32)
    with ExitStack() as releases:
        inbox, handle, sent_to = None, None, []
        with suppress(SetupError):
            inbox = call_driver("cuMemAlloc", words.nbytes)
            releases.callback(cuda.cuMemFree, inbox)
            call_driver("cuMemsetD32", inbox, 0, store_group.size)
            call_driver("cuCtxSynchronize")
            exported = call_driver("cuIpcGetMemHandle", inbox)
            handle = ctypes.string_at(exported.getPtr(), cuda.CU_IPC_HANDLE_SIZE)
        for peer, theirs in enumerate(store_group.all_gather(handle, _PURPOSE)):
            if theirs and peer != store_group.rank and topologies[peer].machine == own.machine:
                with suppress(SetupError):
                    _store_word(theirs, store_group.rank)
                    sent_to.append(peer)
        sent = store_group.all_gather(sent_to, _PURPOSE)
        if handle:
            call_driver("cuMemcpyDtoH", words, inbox, words.nbytes)
    lost = [
        rank for rank, peers in enumerate(sent) if store_group.rank in peers and not words[rank]
    ]
    losses = store_group.all_gather(lost, _PURPOSE)
    if not any(losses):
        return None
    missing = {rank: f"none from {name_ranks(ranks)}" for rank, ranks in enumerate(losses) if ranks}
    return (
        f"peer stores do not arrive ({describe_by_rank(missing)}). "
        "Check that the IOMMU is off or in passthrough mode, and that PCIe ACS is off"
    )


def _store_word(raw_handle: bytes, index: int) -> None:
    handle = cuda.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), raw_handle, len(raw_handle))
    flags = cuda.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    address = call_driver("cuIpcOpenMemHandle", handle, flags)
    try:
        call_driver("cuMemsetD32", int(address) + index * _WORD_BYTES, 1, 1)
        call_driver("cuCtxSynchronize")
    finally:
        cuda.cuIpcCloseMemHandle(address)


def require_usable_handles(
    store_group: StoreGroup, topologies: Sequence[RankTopology], device_index: int
) -> None:
    """Tries fabric handles, by which GPUs share memory through IMEX. Raises on all ranks, or none.

    A channel can be there and still not work. torch tries only a rank's own handle, and picks its
    way of exchange by that, so a failure between ranks would leave some waiting for the others.
    The GPU's context must be current.
    """
    with ExitStack() as releases:
        try:
            own, problem = _export(device_index, releases), None
        except SetupError as error:
            own, problem = b"", str(error)
        handles, problems = zip(*store_group.all_gather((own, problem), _PURPOSE), strict=True)
        if all(problems) and not why_not_one_host(topologies):
            return  # all ranks will pass file descriptors
        if not any(problems):
            peers = {
                topology.machine: rank for rank, topology in enumerate(topologies)
            }  # one per host
            for rank in peers.values():
                try:
                    _import(handles[rank], releases)
                except SetupError as error:
                    problem = problem or f"{error} on the handle of {topologies[rank].host}"
            problems = tuple(store_group.all_gather(problem, _PURPOSE))
    if failed := {rank: text for rank, text in enumerate(problems) if text}:
        raise SetupError(
            f"fabric handles do not work ({describe_by_rank(failed)})",
            remedy="Check that nvidia-imex runs on all these hosts, with one channel in common",
        )


def _export(device_index: int, releases: ExitStack) -> bytes:
    properties = cuda.CUmemAllocationProp()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _FABRIC
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device_index
    minimum = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    size_bytes = call_driver("cuMemGetAllocationGranularity", properties, minimum)
    memory = call_driver("cuMemCreate", size_bytes, properties, 0)
    releases.callback(cuda.cuMemRelease, memory)
    handle = call_driver("cuMemExportToShareableHandle", memory, _FABRIC, 0).data
    _import(handle, releases)
    return handle


def _import(handle: bytes, releases: ExitStack) -> None:
    releases.callback(
        cuda.cuMemRelease, call_driver("cuMemImportFromShareableHandle", handle, _FABRIC)
    )


def call_driver(name: str, *arguments: Any) -> Any:
    """What that function of cuda-bindings gives besides its status: one value, or a list."""
    status, *results = getattr(cuda, name)(*arguments)
    if status:
        raise SetupError(f"{name} returned {int(status)}")
    return results[0] if len(results) == 1 else results
