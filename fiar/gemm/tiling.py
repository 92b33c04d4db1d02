"""The ways to spread one GEMM over a GPU's blocks and warps. Only arithmetic."""

from collections.abc import Iterator
from typing import NamedTuple

from fiar.capacity.units import KIB, round_up

CHUNK_BYTES = 128  # of k
_MAX_ROWS, _MAX_MATH_WARPS, _MAX_STAGES, _WARP, _TILE_ROWS = 256, 8, 32, 32, 16
# The rest of an SM's 227 KiB is for the kernel's static part, and for an all-reduce's blocks.
_SHARED_BYTES = 214 * KIB
# Measured on Hopper: the weights in one stage, and those that one SM has in flight.
_STAGE_BYTES, _IN_FLIGHT_BYTES = 16 * KIB, 64 * KIB
# A cluster lies within one GPC, so larger ones leave SMs unused: (blocks, the share of SMs used).
_CLUSTERS = (1, 1.0), (2, 1.0), (4, 0.97), (4, 0.85), (8, 0.85)


class Tiling(NamedTuple):
    """The fields of Tiling in gemm.cuh, and then which main loop runs."""

    rows: int
    split: int
    row_warps: int
    k_warps: int
    stage_chunks: int
    stages: int
    stages_in_flight: int
    ring_bytes: int
    shared_bytes: int
    uses_wgmma: bool


def padded_tokens(tokens: int) -> int:
    """The token counts that kernels are built for: 8, 16, 32 and 64."""
    return max(8, 1 << (tokens - 1).bit_length())


def tilings(
    tokens: int, n: int, k_bytes: int, scales_chunks: bool, sms: int, has_wgmma: bool
) -> Iterator[Tiling]:
    """Those worth timing. Each gives an SM one block, unless n is too large for that."""
    tokens, all_chunks = padded_tokens(tokens), -(-k_bytes // CHUNK_BYTES)
    for split, share in _CLUSTERS:
        clusters = max(int(sms * share) // split, 1)
        rows = round_up(-(-n // clusters), _TILE_ROWS if scales_chunks else 8)
        if split > all_chunks or (split > 1 and rows > _MAX_ROWS):
            continue
        rows, chunks = min(rows, _MAX_ROWS), -(-all_chunks // split)
        for uses_wgmma in (False, True) if has_wgmma and tokens > 8 else (False,):
            row_warps = round_up(rows, 64) // _TILE_ROWS if uses_wgmma else -(-rows // 32)
            # Fewer warps leave more registers to an all-reduce on the same SM.
            for k_warps in {warps // row_warps for warps in (4, 6, _MAX_MATH_WARPS)} - {0}:
                if k_warps <= chunks and row_warps * k_warps * _WARP >= tokens:
                    warps = row_warps, k_warps, uses_wgmma
                    yield from _with_ring(tokens, rows, split, chunks, scales_chunks, *warps)


def _with_ring(
    tokens: int,
    rows: int,
    split: int,
    chunks: int,
    scales_chunks: bool,
    row_warps: int,
    k_warps: int,
    uses_wgmma: bool,
) -> Iterator[Tiling]:
    """Nothing if two stages do not fit."""
    warp_rows = row_warps * (_TILE_ROWS if uses_wgmma else 2 * _TILE_ROWS)
    stage_chunks = max(round(_STAGE_BYTES / (rows * CHUNK_BYTES * k_warps)), 1) * k_warps
    stage_chunks = min(stage_chunks, chunks)
    stage_bytes = stage_chunks * (rows + tokens) * CHUNK_BYTES
    scales_bytes = scales_chunks * chunks * (tokens + _MAX_ROWS // _TILE_ROWS) * 4
    overhang_bytes = max(warp_rows - rows - tokens, 0) * CHUNK_BYTES  # that the last warp reads
    needed = -(-chunks // stage_chunks)
    stages = min(
        (_SHARED_BYTES - scales_bytes - overhang_bytes) // stage_bytes, needed, _MAX_STAGES
    )
    in_flight = min(max(round(_IN_FLIGHT_BYTES / (stage_chunks * rows * CHUNK_BYTES)), 2), stages)
    partial_sums_bytes = k_warps * tokens * (warp_rows + 4) * 4
    ring_bytes = max(stages * stage_bytes + overhang_bytes, partial_sums_bytes)
    if stages >= min(2, needed) and ring_bytes + scales_bytes <= _SHARED_BYTES:
        ring = stage_chunks, stages, in_flight, ring_bytes, ring_bytes + scales_bytes
        yield Tiling(rows, split, row_warps, k_warps, *ring, uses_wgmma)
