"""Where each rank runs, and which backends that rules out. Only set-up shows that one works."""

import ctypes
import os
import socket
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pynvml
import torch
from cuda.bindings import driver as cuda

from fiar.capacity.profile import Profile
from fiar.distributed.deadline import STEP_GRACE_S, call_with_deadline
from fiar.distributed.store import Process, describe_by_rank
from fiar.errors import SetupError, UsageError

IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")


@dataclass(frozen=True)
class GpuInfo:
    uuid: str  # device numbers say nothing: each worker may see only its own "device 0"
    name: str
    capability: tuple[int, int]
    multicast: bool
    nvlink_domain: str | None = None  # "cluster UUID/clique", if the fabric is up
    imex_channel: bool = False
    unreachable: tuple[str, ...] = ()  # UUIDs of this host's GPUs that it cannot write to
    fabric_fault: str | None = None  # why a GPU that supports a fabric is in none


@dataclass(frozen=True)
class RankTopology:
    host: str
    boot_id: str
    pid_namespace: str
    gpu: GpuInfo | None

    @property
    def machine(self) -> tuple[str, str]:
        return self.host, self.boot_id


def read_topology(device: torch.device, timeout_s: float = 600) -> RankTopology:
    host, (boot_id, namespace, _) = socket.gethostname(), Process.current()
    deadline_s = timeout_s + STEP_GRACE_S
    try:
        gpu = call_with_deadline(lambda: find_gpu(device), deadline_s)
    except TimeoutError:
        raise SetupError(
            f"the query of {device} on {host} did not end within {deadline_s:g} s",
            remedy="Check that `nvidia-smi` answers there, and restart every rank",
        ) from None
    return RankTopology(host, boot_id, namespace, gpu)


def find_gpu(device: torch.device) -> GpuInfo | None:
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    capability, multicast = (properties.major, properties.minor), _has_multicast(device.index)
    return add_links(GpuInfo(f"GPU-{properties.uuid}", properties.name, capability, multicast))


def _has_multicast(index: int) -> bool:
    """Asks the driver. Asking torch would fix its choice of symmetric memory for the process."""
    attribute = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED
    status, value = cuda.cuDeviceGetAttribute(attribute, index)
    return not status and bool(value)  # an old driver does not know the attribute


def add_links(gpu: GpuInfo) -> GpuInfo:
    """`gpu` with what NVML knows of its fabric and its peers. Without NVML it is left as it is."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return gpu
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        domain, fault = _read_fabric(handle)
        return replace(
            gpu,
            nvlink_domain=domain,
            fabric_fault=fault,
            imex_channel=any(os.access(path, os.R_OK) for path in IMEX_CHANNELS.glob("channel*")),
            unreachable=_unreachable_peers(handle, gpu.uuid),
        )
    except pynvml.NVMLError:
        return gpu
    finally:
        pynvml.nvmlShutdown()


def _query_fabric(handle: object) -> Any:
    """Drivers know different versions of this query."""
    for structure, query in (
        ("c_nvmlGpuFabricInfoV_t", "nvmlDeviceGetGpuFabricInfoV"),
        ("c_nvmlGpuFabricInfo_t", "nvmlDeviceGetGpuFabricInfo"),
    ):
        with suppress(pynvml.NVMLError, AttributeError):
            fabric = getattr(pynvml, structure)()
            getattr(pynvml, query)(handle, ctypes.byref(fabric))
            return fabric
    return None


def _read_fabric(handle: object) -> tuple[str | None, str | None]:
    """The NVLink domain, or else the fault that keeps the GPU out of one, if there is any."""
    fabric = _query_fabric(handle)
    if fabric is None or fabric.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return None, None
    if fabric.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED:
        return None, "fabric registration has not started"
    if fabric.state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        return None, "fabric registration is in progress"
    if fabric.status != pynvml.NVML_SUCCESS:
        return None, f"fabric registration failed with NVML status {fabric.status}"
    # Read as raw bytes: where the field is declared as text, a leading zero would end it.
    field = type(fabric).clusterUuid
    cluster = ctypes.string_at(ctypes.addressof(fabric) + field.offset, field.size)
    return f"{uuid.UUID(bytes=cluster)}/{fabric.cliqueId}" if any(cluster) else None, None


def _unreachable_peers(handle: object, own_uuid: str) -> tuple[str, ...]:
    unreachable = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):
            peer = pynvml.nvmlDeviceGetHandleByIndex(index)
            peer_uuid = pynvml.nvmlDeviceGetUUID(peer)
            if (
                peer_uuid != own_uuid
                and pynvml.nvmlDeviceGetP2PStatus(handle, peer, pynvml.NVML_P2P_CAPS_INDEX_WRITE)
                != pynvml.NVML_P2P_STATUS_OK
            ):
                unreachable.append(peer_uuid)
    return tuple(unreachable)


def why_not_one_host(topologies: Sequence[RankTopology]) -> str | None:
    if len({topology.machine for topology in topologies}) == 1:
        return None
    return (
        f"the ranks are on several hosts ({_by_rank([topology.host for topology in topologies])})"
    )


def why_no_shared_memory(topologies: Sequence[RankTopology]) -> str | None:
    if reason := why_not_one_host(topologies):
        return reason
    if len({topology.pid_namespace for topology in topologies}) > 1:
        return "the ranks are in separate containers. Run them in one PID namespace"
    return None


def why_no_peer_mapping(topologies: Sequence[RankTopology]) -> str | None:
    """Why the ranks' GPUs cannot write to each other's memory."""
    gpus = [topology.gpu for topology in topologies if topology.gpu]
    if len(gpus) < len(topologies):
        return "it needs a GPU on every rank"
    if why_not_one_host(topologies) is None:
        for rank, gpu in enumerate(gpus):
            for peer, other in enumerate(gpus):
                if other.uuid in gpu.unreachable:
                    return f"the GPU of rank {rank} has no peer access to that of rank {peer}"
        return None
    domains = [gpu.nvlink_domain for gpu in gpus]
    if None in domains or len(set(domains)) > 1:
        names = _by_rank([gpu.nvlink_domain or gpu.fabric_fault or "no fabric" for gpu in gpus])
        remedy = "Place the group on one host, or within one NVLink domain"
        if any(gpu.fabric_fault for gpu in gpus):
            remedy = "Check the fabric manager, and the Fabric section of `nvidia-smi -q`"
        return f"the ranks are on several hosts and in no one NVLink domain ({names}). {remedy}"
    if lacking := {
        rank: topologies[rank].host for rank, gpu in enumerate(gpus) if not gpu.imex_channel
    }:
        return (
            f"there is no IMEX channel in {IMEX_CHANNELS} ({describe_by_rank(lacking)}). "
            "Start nvidia-imex, create channel0 and pass it into the container"
        )
    return None


def why_no_multicast(topologies: Sequence[RankTopology]) -> str | None:
    if reason := why_no_peer_mapping(topologies):
        return reason
    if not all(topology.gpu and topology.gpu.multicast for topology in topologies):
        return "it needs NVLink multicast (NVSwitch), which these GPUs lack"
    if most_ranks_on_a_gpu(topologies) > 1:
        return "multicast needs a GPU for each rank, and some ranks share one"
    return None


def most_ranks_on_a_gpu(topologies: Sequence[RankTopology]) -> int:
    uuids = [topology.gpu.uuid for topology in topologies if topology.gpu]
    return max(map(uuids.count, uuids), default=0)


def _by_rank(texts: Sequence[str]) -> str:
    return describe_by_rank(dict(enumerate(texts)))


def describe_topology(topologies: Sequence[RankTopology]) -> dict[str, Any]:
    """As a profile stores it: without host names, so that it serves any such set of nodes."""
    return {
        "ranks_per_host": sorted(Counter(topology.machine for topology in topologies).values()),
        "devices": sorted(
            {topology.gpu.name if topology.gpu else "cpu" for topology in topologies}
        ),
        "peer_mapped": why_no_peer_mapping(topologies) is None,
        "multicast": why_no_multicast(topologies) is None,
    }


def require_topology(profile: Profile, topologies: Sequence[RankTopology], path: object) -> None:
    differences = [
        f"{key} {profile.topology.get(key)!r} there, {value!r} here"
        for key, value in describe_topology(topologies).items()
        if profile.topology.get(key) != value
    ]
    if differences:
        raise UsageError(
            f"profile {path} is from another topology ({'; '.join(differences)})",
            remedy="Measure again with fiar bench --save-profile",
        )
