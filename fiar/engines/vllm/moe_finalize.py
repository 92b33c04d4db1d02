"""MiniMax M3's deferred MoE finalize, with the all-reduce, Gemma's norm and MXFP8 after it."""

from typing import Any

from torch import Tensor

from fiar import quant
from fiar.engines.vllm import worker
from fiar.engines.vllm.quant_op import Format
from fiar.epilogues.moe_finalize import MoEFinalize
from fiar.epilogues.pattern import Pattern
from fiar.epilogues.rmsnorm import RmsNorm

_FORMAT = Format("mxfp8", "swizzled", 32)


def finalize(
    original: Any, moe_output: Any, residual: Tensor, norm_weight: Tensor, norm_eps: float
) -> tuple[Any, Tensor]:
    """vLLM's own takes two launches, so it keeps each call that fiar cannot make in one."""
    from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic

    live, routed, quantiser = worker.workspace(), moe_output.routed, _FORMAT.quantiser(None)
    x = MoEFinalize(
        routed.gemm2_permuted,
        routed.expanded_idx_to_permuted_idx,
        routed.expert_weights,
        moe_output.shared_output,
    )
    pattern = Pattern.of(x, RmsNorm(norm_weight, residual, norm_eps, 1.0), quantiser, False)
    if not (
        live is not None
        and moe_output.routed_scaling_factor == 1
        and len(live.route_of(residual, pattern.name).launches) == 1
        and live.allreduce.fuses(pattern)
    ):
        return original(moe_output, residual, norm_weight, norm_eps)
    # Scales of fiar's own making would cost a launch, to clear their rows of padding.
    out = quant.Quantised(None, _FORMAT.allocate_scales(residual), None, None)  # type: ignore[arg-type]
    values, scales, added, _ = live.allreduce.all_reduce_rmsnorm_quant(
        x, norm_weight, quantiser, residual, norm_eps, weight_bias=1.0, out=out
    )
    live.count(residual, pattern.name)
    flat = scales.view(-1)
    return QuantizedActivation(values, flat, residual.dtype, values.shape, kMxfp8Dynamic), added
