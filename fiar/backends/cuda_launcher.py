"""Launches fiar's GPU kernel on memory that somebody else has mapped."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from fiar.backends.base import NO_NORM, Kernel, Norm, Shortcut
from fiar.backends.streams import StreamOrder, is_capturing
from fiar.capacity import CudaLayout, Strategy, dtype_name
from fiar.capacity.layouts import VECTOR_BYTES
from fiar.errors import PeerError, name_ranks

_CURRENT_STREAM = -1
_WARP = 32
_MAX_WARPS = {"oneshot": 16, "twoshot": 32}  # the kernels' launch bounds
_MAX_CLUSTER_BLOCKS = 8
# Measured on Hopper. One-shot moves a vector a rank through each thread, so it wants more SMs.
_BEST_WARPS = {"oneshot": 4, "twoshot": 8}


class Geometry(NamedTuple):
    cluster_blocks: int
    clusters: int
    threads: int


@dataclass(frozen=True)
class Mapping:
    """The workspace as one rank sees it: addresses of every rank's copy, and the multicast one."""

    rank: int
    peers: Sequence[int]
    multicast: int  # 0 where there is none
    buffer_bytes: int


def workspace_bytes(module: Any, buffer_bytes: int) -> int:
    return CudaLayout.buffers * buffer_bytes + module.control_bytes()


def initialise(memory: torch.Tensor, buffer_bytes: int) -> None:
    """Sentinels in the buffers, zeros in the control block. `memory` is uint8, one rank a row."""
    memory[..., : CudaLayout.buffers * buffer_bytes] = 0xFF
    memory[..., CudaLayout.buffers * buffer_bytes :] = 0


class CudaLauncher:
    """`gpu_share` ranks run on this GPU, so a grid takes no more than that share of it."""

    def __init__(
        self,
        module: Any,
        device: torch.device,
        mapping: Mapping,
        *,
        timeout_s: float,
        pdl: bool = False,
        release_early: bool = False,
        gpu_share: int = 1,
    ) -> None:
        self._module, self._device, self._mapping = module, device, mapping
        self._timeout_s, self._pdl, self._release_early = float(timeout_s), pdl, release_early
        self._gpu_share = gpu_share
        self._layout = CudaLayout(len(mapping.peers))
        properties = torch.cuda.get_device_properties(device)
        self._max_cluster_blocks = _MAX_CLUSTER_BLOCKS if properties.major >= 9 else 1
        self._pdl = pdl and properties.major >= 9
        self._status_memory = torch.zeros(
            1 + len(mapping.peers), dtype=torch.int32, device="cpu", pin_memory=True
        )
        self._status = memoryview(self._status_memory.numpy().data)  # failed, then absent[rank]
        self._streams = StreamOrder(device)

    def fuses(self, hidden: int, dtype: torch.dtype) -> bool:
        row_vectors = self._layout.row_bytes(hidden, dtype) // VECTOR_BYTES
        return row_vectors <= self._max_cluster_blocks * _MAX_WARPS["oneshot"] * _WARP

    def bind(self, strategy: Strategy, tokens: int, hidden: int, dtype: torch.dtype) -> Kernel:
        launch = self._bind(strategy, tokens, hidden, dtype)

        def kernel(x: torch.Tensor, out: torch.Tensor, norm: Norm | None) -> bool:
            self.check()
            return launch(self._streams.enter(), x, out, *(norm or NO_NORM))

        return kernel

    def bind_shortcut(
        self, strategy: Strategy, tokens: int, hidden: int, dtype: torch.dtype
    ) -> Shortcut:
        return partial(self._bind(strategy, tokens, hidden, dtype), _CURRENT_STREAM)

    def _bind(self, strategy: Strategy, tokens: int, hidden: int, dtype: torch.dtype) -> Any:
        mapping = self._mapping
        row_vectors = self._layout.row_bytes(hidden, dtype) // VECTOR_BYTES
        vectors = tokens * row_vectors
        if not self.fuses(hidden, dtype):
            row_vectors = _MAX_WARPS[strategy] * _WARP  # a plain sum can be cut anywhere
        rows = -(-vectors // row_vectors)
        return self._module.bind(
            self._device.index,
            mapping.rank,
            list(mapping.peers),
            mapping.multicast,
            mapping.buffer_bytes,
            self._status_memory.data_ptr(),
            self._streams.last_handle_address,
            self._timeout_s,
            self._pdl,
            self._release_early,
            dtype_name(dtype),
            strategy == "twoshot",
            vectors,
            row_vectors,
            hidden,
            *self._geometry(strategy, rows, row_vectors, dtype),
        )

    def check(self) -> None:
        if not self._status[0]:
            return
        if not is_capturing():
            torch.cuda.synchronize(self._device)  # failed launches end at once; let them finish
        absent = [rank for rank, flag in enumerate(self._status[1:]) if flag]
        raise PeerError(
            f"{name_ranks(absent)} did not join a call within {self._timeout_s:g} s. "
            "The outputs of that call and of later ones hold NaN",
            absent,
        )

    def _geometry(
        self, strategy: Strategy, rows: int, row_vectors: int, dtype: torch.dtype
    ) -> Geometry:
        """Small blocks if every row can have its own cluster, else large ones that take turns."""
        warps = -(-row_vectors // _WARP)

        def resident(block_warps: int, many_rows: bool) -> Geometry:
            blocks = min(-(-warps // block_warps), self._max_cluster_blocks)
            threads = -(-warps // blocks) * _WARP
            kernel = (dtype_name(dtype), strategy == "twoshot", many_rows)
            count = self._module.resident_clusters(self._device.index, *kernel, blocks, threads)
            return Geometry(blocks, max(count // self._gpu_share, 1), threads)

        for block_warps in _BEST_WARPS[strategy], _MAX_WARPS[strategy]:
            geometry = resident(block_warps, many_rows=False)
            if rows <= geometry.clusters:
                return geometry._replace(clusters=rows)
        geometry = resident(_MAX_WARPS[strategy], many_rows=True)
        turns = max(-(-rows // geometry.clusters), 2)
        return geometry._replace(clusters=-(-rows // turns))
