"""What SGLang's callers of FlashInfer get in its place.

SGLang's compiler traces the gates, with a symbolic number of tokens. There they compare it with a
bound and no more, and the route is chosen inside an op.
"""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.flashinfer_comm_fusion import resolve_fusion_group, uses_cutedsl_ar_fusion
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from fiar.patterns.moe_finalize import MoEFinalize
from fiar.serving.sglang_demands import FUSED_TOKENS
from fiar.serving.workspace import WorkspaceProxy

# SGLang has one tensor-parallel group in a process.
_group: Any = None
_workspace: Any = None


def serve(group: Any, live: WorkspaceProxy) -> None:
    global _group, _workspace
    _group, _workspace = group, live


def workspace() -> WorkspaceProxy:
    return _workspace


def workspace_of(group: Any) -> Any:
    """None for any other group, and in code that Dynamo traces: a compiled graph calls the ops."""
    return None if is_dynamo_compiling() or group is not _group else _workspace


def pre_initialize_workspaces(original: Any, *args: Any, **kwargs: Any) -> None:
    """fiar's takes their place."""


def fusion_applies(original: Any, batch_size: int) -> bool:
    if uses_cutedsl_ar_fusion():
        return original(batch_size)
    return batch_size > 0 and batch_size <= FUSED_TOKENS


def residual_rmsnorm(
    original: Any,
    input_tensor: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    use_attn_tp_group: bool = True,
    **hints: Any,
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """After (None, None), SGLang runs its own all-reduce and norm."""
    operands = input_tensor, residual, weight, eps
    # A drafter may run on a narrower group.
    group = resolve_fusion_group(use_attn_tp_group=use_attn_tp_group)[2]
    if group is not _group or residual.dtype != input_tensor.dtype:
        return None, None
    if is_compiling():
        return torch.ops.fiar.sglang_rmsnorm(*operands)
    return _normalise(*operands) if _workspace.takes(input_tensor) else (None, None)


def can_use_all_reduce(original: Any, input_: Tensor, **caller: Any) -> bool:
    if caller["expected_group_key"][1] is not _group.cpu_group:
        return False
    if is_compiling():
        return input_.ndim == 2 and input_.shape[0] <= FUSED_TOKENS
    return _workspace.takes(input_, "sum")


def all_reduce(original: Any, input_: Tensor, **caller: Any) -> Tensor:
    return _workspace.allreduce.all_reduce(input_)


def make_moe_fusion(original: Any, **sizes: Any) -> Any:
    return MoeFusion(sizes["max_m"], sizes["hidden_size"], sizes["rms_epsilon"])


@dataclass(frozen=True)
class MoeFusion:
    """In place of FlashInferMNNVLCuteDSLARFusion, which gets bfloat16 and no weight bias."""

    max_m: int
    hidden: int
    eps: float

    def supports(self, m: int) -> bool:
        if m < 1 or m > FUSED_TOKENS:
            return False
        return is_compiling() or bool(_workspace.route(m, self.hidden, torch.bfloat16).launches)

    def all_reduce_residual_rms_norm(
        self, *, local_contribution: Tensor, residual: Tensor, gamma: Tensor
    ) -> tuple[Tensor, Tensor]:
        run = torch.ops.fiar.sglang_rmsnorm if is_compiling() else _normalise
        return run(local_contribution, residual, gamma, self.eps)

    def moe_finalize_all_reduce_rms_norm(
        self,
        *,
        routed_output: Tensor,
        expert_weights: Tensor,
        permuted_indices: Tensor,
        gated_shared_output: Tensor | None,
        residual: Tensor,
        gamma: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """As in FlashInfer's kernels, indices and weights are [tokens, top_k], and -1 is absent."""
        experts = MoEFinalize(routed_output, permuted_indices, expert_weights, gated_shared_output)
        return _workspace.allreduce.all_reduce_rmsnorm(experts, gamma, residual, self.eps)


def _normalise(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Into new tensors: SGLang may still hold the residual, for a drafter."""
    return _workspace.allreduce.all_reduce_rmsnorm(x, weight, residual, eps)


torch.library.custom_op("fiar::sglang_rmsnorm", _normalise, mutates_args=()).register_fake(
    lambda x, residual, weight, eps: (x.new_empty(x.shape), x.new_empty(x.shape))
)
