"""Rank 0's workspaces as they are once every peer's data has arrived, one for each timed call.

The multicast address is the rank's own memory, so one store serves all, and its echo is waited for.
What is sent to single peers goes to a scratch buffer.
"""

import torch
from torch import Tensor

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
from fiar.bench.launches import PatternCall, bind_call
from fiar.capacity import CudaLayout, Launch, Strategy
from fiar.capacity.units import round_up
from fiar.errors import UsageError
from fiar.patterns.pattern import Pattern

_GRANULE_BYTES = 512


def require_multicast_stores(device: torch.device) -> None:
    """Without them the kernel would send nothing, and wait out its deadline for the echo."""
    if torch.cuda.get_device_capability(device) < (9, 0):
        raise UsageError("to be timed alone, a GPU needs capability 9.0 (Hopper) or later")


class SoloWorkspaces:
    """`launches` may each run once after every `refill()`."""

    name: str
    strategy: Strategy
    launches: list[PatternCall]
    buffers_bytes: int  # of one workspace

    def fuses(self, pattern: Pattern) -> bool:
        return True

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
        (ranks, tokens, hidden), device = case.inputs.shape, case.inputs.device
        layout, dtype = CudaLayout(ranks), case.inputs.dtype
        needed_bytes = layout.required_bytes(strategy, tokens, layout.row_bytes(hidden, dtype))
        self.buffer_bytes = size = round_up(needed_bytes, layout.buffer_alignment_bytes)
        self.strategy, self.buffers_bytes = strategy, layout.buffers * size
        stride = round_up(workspace_bytes(size), _GRANULE_BYTES)
        self._memory = torch.empty((calls + 1, stride), dtype=torch.uint8, device=device)
        initialise(self._memory, size)
        self._arrived = fiar_arrivals(case, strategy, size)
        tag = tag_words(Tag.of(pattern, Launch(slice(0, tokens), strategy)))
        tags = torch.tensor(tag * (ranks - 1), dtype=torch.int32, device=device).view(torch.uint8)
        self._control = torch.zeros_like(self._memory[0, 2 * size :])  # back to the first buffer
        self._control[load_launcher().tags_offset_bytes() + 4 * len(tag) :][: len(tags)] = tags
        self.launches = []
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
            self.launches.append(bind_call(launcher, pattern, strategy))

    def refill(self) -> None:
        self._memory[:-1, 2 * self.buffer_bytes :] = self._control
        self._memory[:-1, : self.buffer_bytes] = self._arrived


def fiar_arrivals(case: Case, strategy: Strategy, buffer_bytes: int) -> Tensor:
    ranks = len(case.inputs)
    inputs = case.inputs.reshape(ranks, -1).contiguous().view(torch.uint8)
    size = inputs.shape[1]
    buffer = inputs.new_full((buffer_bytes,), 0xFF)
    if strategy == "oneshot":
        buffer[size : ranks * size] = inputs[1:].flatten()
        return buffer
    # [round, owner or sender, granule]
    padded = inputs.new_full((ranks, buffer_bytes // 2), 0xFF)
    padded[:, :size] = inputs
    scattered, sums = buffer.view(2, -1, ranks, _GRANULE_BYTES)
    scattered[:, 1:] = padded.view(ranks, -1, ranks, _GRANULE_BYTES)[1:, :, 0].transpose(0, 1)
    sums.view(-1)[:size] = case.total().view(-1).view(torch.uint8)
    sums[:, 0] = 0xFF
    return buffer
