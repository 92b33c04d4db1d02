"""The vendors' GEMMs: cuBLAS through torch, and vLLM's own where it is installed."""

import importlib
from functools import partial

import torch
from torch import Tensor

from fiar.gemm.operands import Operands
from fiar.gemm.tuning import Chain, Vendor, time_us
from fiar.gemm.vendor import vendor_gemm

UNTIMED = dict.fromkeys(["deepgemm", "vllm-cutedsl"], "it is not set up by fiar bench")
_DEEPSEEK_WEIGHT, _DEEPSEEK_TOKENS = (2112, 7168), 16


def fastest_vendor(operands: Operands, skipped: dict[str, str]) -> tuple[str, Vendor]:
    """One that cannot run, or is wrong, leaves its reason in `skipped`."""
    vendors: dict[str, Vendor] = {"cublas": vendor_gemm}
    expected = vendor_gemm(operands).float()
    for name, vendor in _vllm_gemms(operands).items():
        try:
            importlib.import_module("vllm._C_stable_libtorch")
            if not (vendor(operands) - expected).abs().amax() <= expected.abs().amax() / 32:
                raise ValueError("its result is wrong")
        except Exception as error:  # its import or its checks: anything
            skipped[name] = f"{type(error).__name__}: {error}"
        else:
            vendors[name] = vendor
    times_us = time_us(operands, Chain(), [partial(gemm, operands) for gemm in vendors.values()])
    return list(vendors.items())[times_us.index(min(times_us))]


def _vllm_gemms(operands: Operands) -> dict[str, Vendor]:
    if operands.weight_scales is not None:
        return {"vllm-cutlass": _cutlass}
    fits = operands.weight.shape == _DEEPSEEK_WEIGHT and operands.tokens <= _DEEPSEEK_TOKENS
    return {"vllm-skinny": _skinny} if fits and operands.dtype == torch.bfloat16 else {}


def _cutlass(operands: Operands) -> Tensor:
    x, weight, bias, x_scales, weight_scales, dtype = operands
    assert x_scales is not None and weight_scales is not None
    out = x.new_empty(operands.result_size, dtype=dtype)
    torch.ops._C.cutlass_scaled_mm(
        out, x, weight.T, x_scales.T.contiguous().T, weight_scales.T, bias
    )
    return out


def _skinny(operands: Operands) -> Tensor:
    out = operands.x.new_empty(operands.result_size)
    torch.ops._C.dsv3_fused_a_gemm(out, operands.x, operands.weight.T, True)
    return out
