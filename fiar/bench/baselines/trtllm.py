"""FlashInfer's TensorRT-LLM one-shot kernel, on workspaces that are all on one GPU.

A rank rotates three buffers, each with a slot for every sender, and -0.0 means "not here yet".
It stores once for each peer, and is timed only at the sizes where FlashInfer picks one-shot.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fiar.backends.flashinfer import import_flashinfer
from fiar.bench.baselines.flashinfer import flashinfer_arguments
from fiar.bench.cases import Case
from fiar.bench.workspaces import PatternCall, SoloWorkspaces
from fiar.capacity import TrtllmLayout, format_bytes
from fiar.errors import SetupError
from fiar.patterns.pattern import Pattern

_NEXT_BUFFER, _BUFFER_BYTES = 2, 3  # places among a rank's flags
_OPERANDS = [
    *("allreduce_out", "residual_in", "residual_out", "norm_out", "quant_out", "scale_out"),
    *("rms_gamma", "rms_eps", "scale_factor", "layout_code"),
]
_OWN_NAMES = {"input": "allreduce_in", "pattern": "pattern_code", "output": "allreduce_out"}


def allocate(case: Case, count: int) -> tuple[Tensor, Tensor]:
    """The empty buffers, [count, 3, sender, token, column], and the flags of `count` ranks."""
    inputs = case.inputs
    buffers = inputs.new_full((count, TrtllmLayout.buffers, *inputs.shape), -0.0)
    flags = torch.zeros((count, 32), dtype=torch.int32, device=inputs.device)
    flags[:, _BUFFER_BYTES] = inputs.nbytes
    return buffers, flags


def bind_oneshot(buffers: Sequence[Tensor], flags: Tensor, rank: int, pdl: bool) -> PatternCall:
    """`buffers` are every rank's, and `flags` this one's."""
    api, ranks = import_flashinfer("comm.trtllm_ar"), len(buffers)
    api.get_trtllm_comm_module()
    # First come the two-shot buffers and barriers, which one-shot never reads.
    addresses = [0] * 2 * ranks + [tensor.data_ptr() for tensor in (*buffers, flags)]
    table = torch.tensor(addresses, device=flags.device)

    def launch(pattern: Pattern, outputs: Sequence[Any]) -> None:
        given = flashinfer_arguments(pattern, outputs).items()
        operands = {_OWN_NAMES.get(name, name): value for name, value in given}
        api.trtllm_allreduce_fusion(
            world_size=ranks,
            world_rank=rank,
            token_num=pattern.shape.tokens,
            hidden_dim=pattern.shape.hidden,
            workspace_ptrs=table,
            launch_with_pdl=pdl,
            trigger_completion_at_end=not pdl,
            fp32_acc=False,
            use_oneshot=True,
            **dict.fromkeys(_OPERANDS) | operands,
        )

    return launch


class TrtllmSolo(SoloWorkspaces):
    name, strategy = "flashinfer-trtllm", "oneshot"

    def __init__(self, case: Case, pattern: Pattern, calls: int, pdl: bool) -> None:
        ranks = len(case.inputs)
        if pattern.name not in ("sum", "norm", "fp8"):
            raise SetupError("it is set up for the patterns sum, norm and fp8 only")
        if ranks not in TrtllmLayout.world_sizes:
            raise SetupError(f"it takes {TrtllmLayout.world_sizes_text} ranks")
        if case.inputs.nbytes > (limit_bytes := TrtllmLayout(ranks).oneshot_limit_bytes):
            limit = format_bytes(limit_bytes // ranks)
            raise SetupError(f"past an input of {limit} it is two-shot, timed on real ranks only")
        self._buffers, self._flags = allocate(case, calls + 1)
        self._arrived = case.inputs + 0.0  # senders turn -0.0 into 0.0
        self._arrived[0] = -0.0
        *spaces, scratch = self._buffers
        self.buffers_bytes = scratch.nbytes
        self.launches = [
            bind_oneshot([own] + [scratch] * (ranks - 1), self._flags[index], 0, pdl)
            for index, own in enumerate(spaces)
        ]

    def refill(self) -> None:
        """The other flags stay, so that a call clears a buffer as it would after a like call."""
        self._flags[:, _NEXT_BUFFER] = 0
        self._buffers[:-1, 0] = self._arrived
