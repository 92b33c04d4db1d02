"""Where each rank runs, and what that rules out. What it allows, a real allocation must prove."""

import ctypes
import os
import socket
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pynvml
import torch

from fiar.cluster.council import describe_by_rank

IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")


@dataclass(frozen=True)
class Gpu:
    uuid: str  # device numbers say nothing: each worker may see only its own "device 0"
    name: str
    capability: tuple[int, int]
    multicast: bool
    nvlink_domain: str | None = None  # "cluster UUID/clique", if the fabric is up
    imex_channel: bool = False
    unreachable: tuple[str, ...] = ()  # UUIDs of this host's GPUs that it cannot write to


@dataclass(frozen=True)
class Place:
    host: str
    boot_id: str
    pid_namespace: str
    gpu: Gpu | None

    @property
    def machine(self) -> tuple[str, str]:
        return self.host, self.boot_id


def locate(device: torch.device) -> Place:
    boot_id = namespace = ""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.readlink("/proc/self/ns/pid")
    return Place(socket.gethostname(), boot_id, namespace, find_gpu(device))


def find_gpu(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    from torch._C._autograd import DeviceType
    from torch._C._distributed_c10d import _SymmetricMemory

    properties = torch.cuda.get_device_properties(device)
    multicast = _SymmetricMemory.has_multicast_support(DeviceType.CUDA, device.index)
    capability = (properties.major, properties.minor)
    return add_links(Gpu(f"GPU-{properties.uuid}", properties.name, capability, multicast))


def add_links(gpu: Gpu) -> Gpu:
    """`gpu` with what NVML knows of its fabric and its peers. Without NVML it is left as it is."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return gpu
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        return replace(
            gpu,
            nvlink_domain=_nvlink_domain(handle),
            imex_channel=any(os.access(path, os.R_OK) for path in IMEX_CHANNELS.glob("channel*")),
            unreachable=_unreachable_peers(handle, gpu.uuid),
        )
    except pynvml.NVMLError:
        return gpu
    finally:
        pynvml.nvmlShutdown()


def _nvlink_domain(handle: object) -> str | None:
    fabric = pynvml.c_nvmlGpuFabricInfoV_t()
    try:
        pynvml.nvmlDeviceGetGpuFabricInfoV(handle, ctypes.byref(fabric))
    except pynvml.NVMLError:
        return None
    # Read as raw bytes: where the field is declared as text, a leading zero would end it.
    field = type(fabric).clusterUuid
    cluster = ctypes.string_at(ctypes.addressof(fabric) + field.offset, field.size)
    registered = fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED
    if not registered or fabric.status != pynvml.NVML_SUCCESS or not any(cluster):
        return None
    return f"{uuid.UUID(bytes=cluster)}/{fabric.cliqueId}"


def _unreachable_peers(handle: object, own_uuid: str) -> tuple[str, ...]:
    unreachable = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):
            peer = pynvml.nvmlDeviceGetHandleByIndex(index)
            peer_uuid = pynvml.nvmlDeviceGetUUID(peer)
            if peer_uuid != own_uuid and pynvml.nvmlDeviceGetP2PStatus(
                handle, peer, pynvml.NVML_P2P_CAPS_INDEX_WRITE
            ) != pynvml.NVML_P2P_STATUS_OK:
                unreachable.append(peer_uuid)
    return tuple(unreachable)


def why_not_one_host(places: Sequence[Place]) -> str | None:
    if len({place.machine for place in places}) == 1:
        return None
    return f"the ranks are on several hosts ({_by_rank([place.host for place in places])})"


def why_no_shared_memory(places: Sequence[Place]) -> str | None:
    if reason := why_not_one_host(places):
        return reason
    if len({place.pid_namespace for place in places}) > 1:
        return "the ranks are in separate containers. Run them in one PID namespace"
    return None


def why_no_peer_mapping(places: Sequence[Place]) -> str | None:
    """Why the ranks' GPUs cannot write to each other's memory."""
    gpus = [place.gpu for place in places if place.gpu]
    if len(gpus) < len(places):
        return "it needs a GPU on every rank"
    if why_not_one_host(places) is None:
        for rank, gpu in enumerate(gpus):
            for peer, other in enumerate(gpus):
                if other.uuid in gpu.unreachable:
                    return f"the GPU of rank {rank} has no peer access to that of rank {peer}"
        return None
    domains = [gpu.nvlink_domain for gpu in gpus]
    if None in domains or len(set(domains)) > 1:
        names = _by_rank([domain or "no fabric" for domain in domains])
        return f"the ranks are on several hosts and in no one NVLink domain ({names})"
    if lacking := {
        rank: places[rank].host for rank, gpu in enumerate(gpus) if not gpu.imex_channel
    }:
        return (
            f"there is no IMEX channel in {IMEX_CHANNELS} ({describe_by_rank(lacking)}). "
            "Start nvidia-imex, create channel0 and pass it into the container"
        )
    return None


def why_no_multicast(places: Sequence[Place]) -> str | None:
    if reason := why_no_peer_mapping(places):
        return reason
    if not all(place.gpu and place.gpu.multicast for place in places):
        return "it needs NVLink multicast (NVSwitch), which these GPUs lack"
    if most_ranks_on_a_gpu(places) > 1:
        return "multicast needs a GPU for each rank, and some ranks share one"
    return None


def most_ranks_on_a_gpu(places: Sequence[Place]) -> int:
    uuids = [place.gpu.uuid for place in places if place.gpu]
    return max(map(uuids.count, uuids), default=0)


def _by_rank(texts: Sequence[str]) -> str:
    return describe_by_rank(dict(enumerate(texts)))
