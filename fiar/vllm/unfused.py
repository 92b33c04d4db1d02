"""vLLM's own kernels, which its graph would have run had the pass left it alone."""

import copy
from typing import Any

import torch
from torch import Tensor

from fiar import quant
from fiar.backends.collective import Fallback
from fiar.quant import FP8_MAX
from fiar.serving.workspace import UnfusedKernels

# The arguments of vLLM's group quantisers with which they equal fiar's.
GROUP_LIMITS = {"eps": 1e-10, "fp8_min": -FP8_MAX, "fp8_max": FP8_MAX}


def own_all_reduce(communicator: Any) -> Fallback:
    stock = copy.copy(communicator)
    stock.fi_ar_comm = None  # which leads back to fiar
    return stock.all_reduce


def own_kernels(communicator: Any) -> UnfusedKernels | None:
    """None on a device that vLLM's extension was not built for."""
    key = communicator.device.type.upper()
    if not torch._C._dispatch_has_kernel_for_dispatch_key("_C::rms_norm", key):
        return None
    return UnfusedKernels(own_all_reduce(communicator), torch.ops._C.rms_norm, quantise)


def quantise(
    quantiser: quant.Quantiser, x: Tensor, values: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    ops = torch.ops._C
    match quantiser:
        case quant.FP8Static(scale):
            ops.static_scaled_fp8_quant(values, x, scale)
        case quant.FP8PerToken():
            ops.dynamic_per_token_scaled_fp8_quant(values, x, scales, None)
        case quant.FP8Group(size, _, "packed"):
            ops.per_token_group_fp8_quant_packed(x, values, scales, size, *GROUP_LIMITS.values())
        case quant.FP8Group(size, power_of_two, layout):
            options = power_of_two, layout != "linear", layout == "tma"
            ops.per_token_group_fp8_quant(x, values, scales, size, *GROUP_LIMITS.values(), *options)
        case quant.NVFP4(scale):
            words = scales.view(torch.int32)
            ops.scaled_fp4_quant.out(x, scale, True, output=values, output_scale=words)
        case quant.MXFP8(layout):
            from vllm.model_executor.layers.quantization.utils import mxfp8_utils

            return mxfp8_utils.mxfp8_e4m3_quantize(x, layout == "swizzled")
    return values, scales
