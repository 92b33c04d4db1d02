"""Launches fiar's GPU kernel on memory that somebody else has mapped."""

import struct
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch

from fiar.backends.base import Kernel, functor_words, operand_rules
from fiar.backends.cuda_geometry import MAX_CLUSTER_BLOCKS, WARP, SmBudget
from fiar.backends.cuda_variants import load_kernels, load_launcher, variant_of
from fiar.backends.streams import StreamOrder, is_capturing
from fiar.backends.tags import Tag, different_call
from fiar.capacity import CudaLayout, Launch
from fiar.capacity.layouts import GEMM_MAX_TOKENS, VECTOR_BYTES
from fiar.distributed.deadline import call_with_deadline, start_thread
from fiar.errors import PeerError, name_ranks
from fiar.patterns.pattern import Pattern
from fiar.patterns.plain import Product

_CURRENT_STREAM = -1
_NAMING_S = 1.0  # for the failed launch to name every absent rank
_CUT_ANYWHERE = ("sum", "scatter+sum", "shard+gather")  # no step of these knows of rows
_POLL_S = 0.05
_BLOCK_VECTORS = 16 * WARP  # what a block of either strategy can hold


@dataclass(frozen=True)
class Mapping:
    """The workspace as one rank sees it: addresses of every rank's copy, and the multicast one."""

    rank: int
    peers: Sequence[int]
    multicast: int  # 0 where there is none
    buffer_bytes: int


def workspace_bytes(buffer_bytes: int) -> int:
    return CudaLayout.buffers * buffer_bytes + load_launcher().control_bytes()


def initialise(memory: torch.Tensor, buffer_bytes: int) -> None:
    """Sentinels in the buffers, zeros in the control block. `memory` is uint8, one row per rank."""
    memory[..., : CudaLayout.buffers * buffer_bytes] = 0xFF
    memory[..., CudaLayout.buffers * buffer_bytes :] = 0


def tag_words(tag: Tag) -> list[int]:
    """As the kernel sends it: zero means that a word has not arrived."""
    return [field % 0xFFFFFFFF + 1 for field in tag]


class CudaLauncher:
    """`gpu_share` ranks run on this GPU, so a grid takes no more than that share of it.

    Two workspaces may be in use on two streams, and ranks may start their kernels in either order.
    The first can fill the GPU only because the others leave it room: one with n `earlier_claims`
    touches at most 1 / 2^n of the SMs.
    """

    def __init__(
        self,
        device: torch.device,
        mapping: Mapping,
        *,
        timeout_s: float,
        pdl: bool = False,
        release_early: bool = False,
        gpu_share: int = 1,
        earlier_claims: int = 0,
        streams: StreamOrder | None = None,
        simulated_wire_ns: int = 0,
    ) -> None:
        gpu = torch.cuda.get_device_properties(device)
        self.device, self._mapping = device, mapping
        self._target = len(mapping.peers), (gpu.major, gpu.minor), simulated_wire_ns
        self._pdl, self._release_early = pdl and gpu.major >= 9, release_early
        self._sm_budget = SmBudget(
            device.index,
            gpu.multi_processor_count,
            MAX_CLUSTER_BLOCKS if gpu.major >= 9 else 1,
            gpu_share,
            gpu.multi_processor_count >> earlier_claims if earlier_claims else None,
        )
        pinned = partial(torch.zeros, device="cpu", pin_memory=True)
        self._status_memory = pinned(2 + 5 * len(mapping.peers), dtype=torch.int32)
        self._status = self._status_memory.numpy().view("uint32")  # Status, in call.h
        self._timeout_ns = pinned(1, dtype=torch.int64).numpy()
        self.timeout_s = timeout_s
        self._streams = streams or StreamOrder(device)
        # A GEMM that starts early fills the SMs while it waits. If two workspaces let one do so,
        # each could keep the other's GEMM off a different GPU.
        self._has_gpu_to_itself = gpu_share == 1 and earlier_claims == 0
        self._workspace = load_launcher().pack_workspace(
            *(mapping.rank, list(mapping.peers), mapping.multicast, mapping.buffer_bytes),
            *(self._status_memory.data_ptr(), self._timeout_ns.ctypes.data),
        )

    @property
    def timeout_s(self) -> float:
        """Calls that are already captured or waiting follow a change."""
        return self._timeout_ns[0] / 1e9

    @timeout_s.setter
    def timeout_s(self, timeout_s: float) -> None:
        self._timeout_ns[0] = timeout_s * 1e9

    def hold_failed_calls(self, hold: bool) -> None:
        self._status[1] = hold

    def fuses(self, pattern: Pattern) -> bool:
        shape = pattern.shape
        row_vectors, rest = divmod(shape.hidden * shape.dtype.itemsize, VECTOR_BYTES)
        return pattern.name in _CUT_ANYWHERE or (
            rest == 0
            and row_vectors <= self._sm_budget.max_cluster_blocks * _BLOCK_VECTORS
            and all(step.has_functor(shape) for step in pattern.steps)
        )

    def bind(self, pattern: Pattern, launch: Launch, tag: Tag | None = None) -> Kernel:
        mapping, shape, words = self._mapping, pattern.shape, functor_words(pattern)
        row_vectors = shape.hidden * shape.dtype.itemsize // VECTOR_BYTES
        strategy = launch.strategy
        if pattern.collective == "all_gather":  # its rows are granules, and spread as two-shot's
            row_vectors, strategy = WARP * len(mapping.peers), "twoshot"
        vectors = (launch.rows.stop - launch.rows.start) * row_vectors
        if pattern.name in _CUT_ANYWHERE:
            row_vectors = min(vectors, 2 * _BLOCK_VECTORS)
        geometry = self._sm_budget.geometry(
            load_kernels(variant_of(pattern, *self._target)),
            strategy,
            -(-vectors // row_vectors),
            row_vectors,
            any(step.reduces_rows for step in pattern.steps),
        )
        overlaps = pattern.feeds_gemm and self._has_gpu_to_itself
        pdl = (
            self._pdl
            or overlaps
            or (isinstance(pattern.prologue, Product) and self._has_gpu_to_itself)
        )
        release_early = self._release_early or overlaps
        native = load_launcher().bind(
            self.device.index,
            self._workspace,
            self._streams.last_handle_address,
            pdl,
            release_early,
            pdl and release_early and shape.tokens <= GEMM_MAX_TOKENS,
            operand_rules(pattern, launch.rows.start, VECTOR_BYTES),
            [word if isinstance(word, int) else 0 for step in words for word in step],
            len(words[0]),
            len(words[0]) + len(words[1]),
            vectors,
            row_vectors,
            launch.rows.start,
            shape.hidden,
            tag_words(tag or Tag.of(pattern, launch)),
            *geometry,
        )

        def in_order(*arguments: object) -> bool:
            self.check()
            return native(self._streams.enter(), *arguments)

        def after_gemm(launch_gemm: Callable[..., None], *arguments: object) -> bool:
            self.check()
            stream, (world_size, _, wire_ns) = self._streams.enter(), self._target
            call = struct.pack("II", vectors, strategy == "twoshot")  # Destination, in call.h
            launch_gemm(world_size, wire_ns, call + self._workspace)
            return native(stream, 0, *arguments)

        if isinstance(pattern.prologue, Product):
            return Kernel(after_gemm)
        return Kernel(in_order, partial(native, _CURRENT_STREAM))

    def check(self, wait: bool = False) -> None:
        if wait and self._status[1]:  # a held call never ends, so look for its failure meanwhile
            drained = start_thread(partial(torch.cuda.synchronize, self.device))
            while not (self._status[0] or futures.wait([drained], _POLL_S).done):
                pass
        elif wait:
            torch.cuda.synchronize(self.device)
        if not self._status[0]:
            return
        if not is_capturing():
            # Failed launches end at once, but NCCL may be waiting for the same rank behind them.
            with suppress(TimeoutError):
                call_with_deadline(lambda: torch.cuda.synchronize(self.device), _NAMING_S)
        ranks = self._status[2:].reshape(-1, 5).tolist()
        if all(all(words) for _, *words in ranks):
            tags = [Tag(*(word - 1 for word in words)) for _, *words in ranks]
            raise different_call(tags, ". Its outputs are wrong, and those of later calls hold NaN")
        absent = [rank for rank, (is_absent, *_) in enumerate(ranks) if is_absent]
        raise PeerError(
            f"{name_ranks(absent)} did not join a call within {self.timeout_s:g} s. "
            "The outputs of that call and of later ones hold NaN",
            absent,
        )
