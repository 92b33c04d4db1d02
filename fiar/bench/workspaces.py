"""fiar's kernel on one GPU, with no AllReduce: as one rank alone, or as several on streams."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fiar.backends.base import Kernel
from fiar.backends.cuda_launcher import (
    CudaLauncher,
    Mapping,
    initialise,
    tag_words,
    workspace_bytes,
)
from fiar.backends.cuda_variants import load_launcher
from fiar.backends.tags import Tag
from fiar.bench.cases import Case
from fiar.capacity import CudaLayout, Launch, Strategy
from fiar.capacity.layouts import GRANULE_BYTES
from fiar.capacity.units import round_up
from fiar.errors import UsageError
from fiar.patterns.pattern import Pattern
from fiar.runtime.signature import Signature

# (pattern, outputs), and for fiar's kernel any tensor to prefetch.
PatternCall = Callable[..., object]


def bind_call(launcher: CudaLauncher, pattern: Pattern, strategy: Strategy) -> PatternCall:
    """Binds `pattern` now, and any other at its first call."""
    bound: dict[Hashable, tuple[Kernel, Signature]] = {}

    def bind(pattern: Pattern) -> tuple[Kernel, Signature]:
        if pattern.variant not in bound:
            kernel = launcher.bind(pattern, _one_launch(pattern, strategy))
            bound[pattern.variant] = kernel, Signature(pattern, launcher.device)
        return bound[pattern.variant]

    bind(pattern)

    def call(pattern: Pattern, outputs: Sequence[Any], prefetch: Any = None) -> None:
        kernel, signature = bind(pattern)
        if not kernel.launch(*signature.inputs_of(pattern), *outputs, prefetch):
            raise ValueError("the kernel takes only dense tensors of the shapes it was bound to")

    return call


def _one_launch(pattern: Pattern, strategy: Strategy) -> Launch:
    """An all-gather's rows are granules."""
    if pattern.collective == "all_gather":
        return Launch(slice(0, -(-pattern.prologue.reference().nbytes // GRANULE_BYTES)), strategy)
    return Launch(slice(0, pattern.shape.tokens), strategy)


def buffer_bytes_for(ranks: int, pattern: Pattern, strategy: Strategy) -> int:
    layout, shape, rows = CudaLayout(ranks), pattern.shape, _one_launch(pattern, strategy).rows.stop
    if pattern.collective == "all_gather":
        return layout.gather_slots * rows * GRANULE_BYTES
    size_bytes = layout.required_bytes(strategy, rows, layout.row_bytes(shape.hidden, shape.dtype))
    return round_up(size_bytes, layout.buffer_alignment_bytes)


def require_multicast_stores(device: torch.device) -> None:
    """Without them the kernel would send nothing, and wait out its deadline for the echo."""
    if torch.cuda.get_device_capability(device) < (9, 0):
        raise UsageError("to be timed alone, a GPU needs capability 9.0 (Hopper) or later")


class SoloWorkspaces:
    """Rank 0's workspaces as they are once every peer's data has arrived, one per timed call.

    The multicast address is the rank's own memory, so one store serves all, and its echo is waited
    for. What is sent to single peers goes to a scratch buffer. Each of `launches` may run once
    after every `refill()`.
    """

    name: str
    strategy: Strategy
    launches: list[PatternCall]
    buffers_bytes: int  # of one workspace

    def refill(self) -> None:
        raise NotImplementedError


class FiarSolo(SoloWorkspaces):
    name = "fiar-cuda"

    def __init__(
        self,
        case: Case,
        pattern: Pattern,
        strategy: Strategy,
        calls: int,
        pdl: bool,
        multicast: bool = True,
        simulated_wire_ns: int = 0,
    ) -> None:
        ranks, device = len(case.inputs), case.inputs.device
        self.buffer_bytes = size = buffer_bytes_for(ranks, pattern, strategy)
        self.strategy, self.buffers_bytes = strategy, CudaLayout.buffers * size
        stride = round_up(workspace_bytes(size), GRANULE_BYTES)
        self._memory = torch.empty((calls + 1, stride), dtype=torch.uint8, device=device)
        initialise(self._memory, size)
        self._arrived = arrivals(case, pattern.collective, strategy, size)
        tag = tag_words(Tag.of(pattern, _one_launch(pattern, strategy)))
        tags = torch.tensor(tag * (ranks - 1), dtype=torch.int32, device=device).view(torch.uint8)
        self._control = torch.zeros_like(self._memory[0, 2 * size :])  # back to the first buffer
        self._control[load_launcher().tags_offset_bytes() + 4 * len(tag) :][: len(tags)] = tags
        self.launchers: list[CudaLauncher] = []
        *spaces, scratch = (row.data_ptr() for row in self._memory)
        for own in spaces:
            mapping = Mapping(0, [own] + [scratch] * (ranks - 1), own if multicast else 0, size)
            launcher = CudaLauncher(
                device,
                mapping,
                timeout_s=2,
                pdl=pdl,
                release_early=pdl,
                simulated_wire_ns=simulated_wire_ns,
            )
            self.launchers.append(launcher)
        self.launches = [bind_call(launcher, pattern, strategy) for launcher in self.launchers]

    def refill(self) -> None:
        self._memory[:-1, 2 * self.buffer_bytes :] = self._control
        self._memory[:-1, : self.buffer_bytes] = self._arrived


def arrivals(case: Case, collective: str, strategy: Strategy, buffer_bytes: int) -> Tensor:
    """Rank 0's first buffer, as bytes. What rank 0 sends to itself is still missing."""
    ranks = len(case.inputs)
    inputs = case.inputs.reshape(ranks, -1).contiguous().view(torch.uint8)
    size = inputs.shape[1]
    buffer = inputs.new_full((buffer_bytes,), 0xFF)
    if collective == "all_gather":  # the second half is [granule, sender, byte]
        padded = torch.nn.functional.pad(inputs[1:], (0, -size % GRANULE_BYTES))
        granules = padded.view(ranks - 1, -1, GRANULE_BYTES).transpose(0, 1)
        buffer.view(2, -1, ranks, GRANULE_BYTES)[1, :, 1:] = granules
        return buffer
    if strategy == "oneshot":
        buffer[size : ranks * size] = inputs[1:].flatten()
        return buffer
    # [round, owner or sender, granule]
    padded = inputs.new_full((ranks, buffer_bytes // 2), 0xFF)
    padded[:, :size] = inputs
    scattered, sums = buffer.view(2, -1, ranks, GRANULE_BYTES)
    scattered[:, 1:] = padded.view(ranks, -1, ranks, GRANULE_BYTES)[1:, :, 0].transpose(0, 1)
    sums.view(-1)[:size] = case.total().view(-1).view(torch.uint8)
    sums[:, 0] = 0xFF
    return buffer


class LocalRanks:
    """fiar's GPU workspaces for several ranks of this process, each with a stream of its own.

    The GPU is divided into `shares_a_rank` parts per rank, and a grid takes one. Grids of different
    shapes do not pack tightly, and those that start early under PDL hold their SMs too.
    """

    def __init__(
        self,
        streams: Sequence[torch.cuda.Stream],
        buffer_bytes: int,
        *,
        timeout_s: float,
        multicast: Sequence[int] | None = None,
        pdl: bool = False,
        shares_a_rank: int = 1,
        earlier_claims: int = 0,
    ) -> None:
        device, size = streams[0].device, len(streams)
        stride = round_up(workspace_bytes(buffer_bytes), GRANULE_BYTES)
        self.memory = torch.empty((size, stride), dtype=torch.uint8, device=device)
        initialise(self.memory, buffer_bytes)
        torch.cuda.synchronize(device)
        peers = [row.data_ptr() for row in self.memory]
        self.launchers = []
        for rank, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                self.launchers.append(
                    CudaLauncher(
                        device,
                        Mapping(rank, peers, multicast[rank] if multicast else 0, buffer_bytes),
                        timeout_s=timeout_s,
                        pdl=pdl,
                        release_early=pdl,
                        gpu_share=size * shares_a_rank,
                        earlier_claims=earlier_claims,
                    )
                )
