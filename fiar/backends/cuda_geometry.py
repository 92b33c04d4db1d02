"""How a launch of the GPU kernel is spread over blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fiar.backends.cuda_variants import load_launcher
from fiar.capacity import Strategy

WARP = 32
MAX_CLUSTER_BLOCKS = 8
# Measured on Hopper. One-shot moves one vector per rank in each thread, so it wants more SMs.
_BEST_WARPS = {"oneshot": 4, "twoshot": 8}
# A larger block can fill its SM, and no cluster then starts on the other SM of that pair.
_SMALL_BLOCK_THREADS = 256


class Geometry(NamedTuple):
    kernel: int  # its address
    row_blocks: int
    rows: int  # at once
    threads: int
    is_cluster: bool


@dataclass(frozen=True)
class SmBudget:
    """What of a GPU one grid may take."""

    device_index: int
    sms: int
    max_cluster_blocks: int
    gpu_share: int  # ranks that run on it
    max_sms: int | None

    def geometry(
        self,
        find_kernel: Callable[[bool, bool], int],
        strategy: Strategy,
        rows: int,
        row_vectors: int,
        reduces_rows: bool,
    ) -> Geometry:
        """Small blocks if every row can have its own, else large ones that take turns."""
        launcher, warps = load_launcher(), -(-row_vectors // WARP)

        def resident(block_warps: int, many_rows: bool) -> Geometry:
            kernel = find_kernel(strategy == "twoshot", many_rows)
            block_warps = min(block_warps, launcher.max_threads(self.device_index, kernel) // WARP)
            blocks = -(-warps // block_warps)
            blocks = min(blocks, self.max_cluster_blocks) if reduces_rows else blocks
            threads, is_cluster = -(-warps // blocks) * WARP, reduces_rows and blocks > 1
            count = launcher.resident_rows(self.device_index, kernel, blocks, threads, is_cluster)
            if self.max_sms is not None:
                sms_per_block = 1 if threads <= _SMALL_BLOCK_THREADS else 2
                count = min(count, self.max_sms // (blocks * sms_per_block))
            return Geometry(kernel, blocks, max(count // self.gpu_share, 1), threads, is_cluster)

        best_warps = _BEST_WARPS[strategy]
        # Clusters are placed unevenly, so at nearly two blocks an SM some would get three.
        if strategy == "twoshot" and 1.5 < rows * -(-warps // best_warps) / self.sms <= 2:
            best_warps *= 2
        for block_warps in best_warps, WARP:
            geometry = resident(block_warps, many_rows=False)
            if rows <= geometry.rows:
                return geometry._replace(rows=rows)
        geometry = resident(WARP, many_rows=True)
        turns = max(-(-rows // geometry.rows), 2)
        return geometry._replace(rows=-(-rows // turns))
