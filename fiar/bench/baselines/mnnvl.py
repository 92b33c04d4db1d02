"""FlashInfer's MNNVL kernels, on one rank whose peers' data is already there.

They send with one multicast store, as fiar does. On real ranks they need multicast.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fiar.backends.flashinfer import import_flashinfer
from fiar.bench.baselines.collective import compiled_reference
from fiar.bench.baselines.flashinfer import FLASHINFER_PATTERNS, flashinfer_arguments
from fiar.bench.cases import Case
from fiar.bench.workspaces import PatternCall, SoloWorkspaces
from fiar.capacity import MnnvlLayout, Strategy
from fiar.errors import SetupError
from fiar.patterns.pattern import Pattern
from fiar.patterns.plain import Input, Sum
from fiar.patterns.rmsnorm import RmsNorm

_SENTINEL = -(1 << 31)


class FlashInferSolo(SoloWorkspaces):
    name = "flashinfer-mnnvl"

    def __init__(
        self, case: Case, pattern: Pattern, strategy: Strategy, calls: int, pdl: bool
    ) -> None:
        if pattern.collective != "all_reduce":
            raise SetupError("it is set up for the all-reduce only")
        (ranks, tokens, hidden), device = case.inputs.shape, case.inputs.device
        self._api, self._pdl = import_flashinfer("comm.allreduce"), pdl
        row_bytes = hidden * case.inputs.itemsize
        self.buffer_bytes = size = MnnvlLayout(ranks).required_bytes(strategy, tokens, row_bytes)
        self.strategy, self.buffers_bytes = strategy, MnnvlLayout.buffers * size
        self._memory = torch.empty((calls + 1, 3 * size // 4), dtype=torch.int32, device=device)
        self._arrived = _arrivals(case, strategy, size)
        # As after a like call: buffer 0 is next, and buffer 2 is to be cleared, stage by stage.
        dirty = [1, size, 0] if strategy == "oneshot" else [2, size // 2, tokens * row_bytes]
        self._first_flags = torch.tensor([0, 2, size, *dirty] + [0] * 26, dtype=torch.int32).to(
            device
        )
        self._flags = self._first_flags.repeat(calls, 1)
        *spaces, scratch = (row.data_ptr() for row in self._memory)
        self._tables = torch.tensor([[own] + [scratch] * (ranks - 1) for own in spaces]).to(device)
        self.workspaces = [self._workspace(index, own) for index, own in enumerate(spaces)]
        self.launches = [partial(self._launch, space, strategy) for space in self.workspaces]
        if not _fuses(pattern):
            self.name += "+torch"
            self.launches = [partial(_run_in_sequence, launch) for launch in self.launches]

    def _workspace(self, index: int, own: int) -> Any:
        """FlashInfer's object without its constructor, which insists on real multicast."""
        ranks = self._tables.shape[1]
        workspace = object.__new__(self._api.MNNVLAllReduceFusionWorkspace)
        vars(workspace).update(
            rank=0,
            world_size=ranks,
            tp_size=ranks,
            buffer_size_bytes=self.buffer_bytes,
            buffer_flags=self._flags[index, :9].view(torch.uint32),
            uc_ptrs_dev=self._tables[index].data_ptr(),
            uc_ptr_local=own,
            mc_ptr=own,
            handle=None,
            _destroyed=True,
        )
        return workspace

    def _launch(
        self, workspace: Any, strategy: Strategy, pattern: Pattern, outputs: Sequence[Any]
    ) -> None:
        self._api.allreduce_fusion(
            workspace=workspace,
            launch_with_pdl=self._pdl,
            use_oneshot=strategy == "oneshot",
            **flashinfer_arguments(pattern, outputs),
        )

    def refill(self) -> None:
        self._flags.copy_(self._first_flags)
        self._memory[:-1, : self.buffer_bytes // 4] = self._arrived


def _arrivals(case: Case, strategy: Strategy, buffer_bytes: int) -> Tensor:
    def words(values: Tensor) -> Tensor:
        return (values + 0.0).contiguous().view(torch.int32)  # senders turn -0.0 into 0.0

    inputs = words(case.inputs)
    ranks, tokens, row = inputs.shape
    buffer = inputs.new_full((buffer_bytes // 4,), _SENTINEL)
    if strategy == "oneshot":
        buffer.view(tokens, ranks, row)[:, 1:] = inputs[1:].transpose(0, 1)
        return buffer
    scattered, sums = buffer.view(2, -1, ranks, row)  # rank 0 owns every `ranks`th token
    scattered[:, 1:] = inputs[1:, ::ranks].transpose(0, 1)
    sums.view(-1, row)[:tokens] = words(case.total())
    sums[:, 0] = _SENTINEL
    return buffer


def _fuses(pattern: Pattern) -> bool:
    if pattern.name == "nvfp4":
        return torch.cuda.get_device_capability()[0] >= 10
    return pattern.name in FLASHINFER_PATTERNS


def _run_in_sequence(launch: PatternCall, pattern: Pattern, outputs: list[Any]) -> None:
    """The kernel, with compiled torch before or after it, which puts its tensors in `outputs`."""
    if not isinstance(pattern.prologue, Input):
        pattern = pattern._replace(
            prologue=Input(compiled_reference(pattern.prologue.name)(pattern.prologue))
        )
    prologue, epilogue, quantiser, *_ = pattern
    if _fuses(pattern):
        launch(pattern, outputs)
        return
    result = torch.empty_like(prologue.reference())
    if quantiser and isinstance(epilogue, RmsNorm):
        launch(Pattern(prologue, epilogue), [result, outputs[1]])
        outputs[2:] = compiled_reference(quantiser.name)(quantiser, result)
    else:
        launch(Pattern(prologue, Sum()), [result])
        outputs[:] = compiled_reference(epilogue.name)(epilogue, result, False)
