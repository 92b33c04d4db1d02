"""The GPUs that a server can be planned for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuModel:
    capability: str
    memory_gib: int
    per_node: int = 8
    has_fabric: bool = False  # NVLink between hosts
    has_peer_access: bool = True  # NVIDIA's driver denies it to GeForce cards

    @property
    def has_nvlink(self) -> bool:
        return self.has_multicast or self.capability == "8.0"

    @property
    def has_multicast(self) -> bool:
        return self.capability in ("9.0", "10.0", "10.3")


GPUS = {
    "a100": GpuModel("8.0", 80),
    "l40s": GpuModel("8.9", 45),
    "h100": GpuModel("9.0", 80),
    "h200": GpuModel("9.0", 140),
    "b200": GpuModel("10.0", 179),
    "b300": GpuModel("10.3", 268),
    "gb200": GpuModel("10.0", 184, per_node=4, has_fabric=True),
    "gb300": GpuModel("10.3", 276, per_node=4, has_fabric=True),
    "rtx3090": GpuModel("8.6", 24, has_peer_access=False),
    "rtx4090": GpuModel("8.9", 24, has_peer_access=False),
    "rtx5090": GpuModel("12.0", 32, has_peer_access=False),
    "rtxa6000": GpuModel("8.6", 48),
    "rtx6000ada": GpuModel("8.9", 48),
    "rtxpro6000": GpuModel("12.0", 96),
}
