"""The same product through torch, which on a GPU is cuBLAS."""

import torch
from torch import Tensor
from torch.nn import functional

from fiar.capacity.units import round_up
from fiar.gemm.operands import SCALE_BLOCK, Operands

_INVARIANT_TOKENS = 64
_BLOCK_ALIGNMENT = 4  # cuBLAS wants the tokens and the blocks of k in fours


def vendor_gemm(operands: Operands) -> Tensor:
    x, weight, bias, x_scales, weight_scales, dtype = operands
    if x_scales is None or weight_scales is None:
        return functional.linear(x, weight, bias)
    tokens, (n, k) = operands.tokens, weight.shape
    rows, block = x.reshape(tokens, k), SCALE_BLOCK if operands.has_block_scales else None
    if not _cublas_takes(operands):
        rows = _dequantise(rows, x_scales, None, k // x_scales.shape[1])
        product = functional.linear(rows, _dequantise(weight, weight_scales, block, block))
    elif block and tokens % _BLOCK_ALIGNMENT:
        return _in_batches(operands, round_up(tokens, _BLOCK_ALIGNMENT))
    else:
        if block:
            scales = x_scales.T.contiguous().T, weight_scales.contiguous().T
        elif x_scales.numel() == weight_scales.numel() == 1:
            scales = x_scales.view(()), weight_scales.view(())
        else:
            scales = (
                x_scales.expand(tokens, 1).contiguous(),
                weight_scales.T.expand(1, n).contiguous(),
            )
        product = torch._scaled_mm(rows, weight.T, *scales, out_dtype=dtype)
    return (product if bias is None else product + bias).to(dtype).view(operands.result_size)


def batch_invariant_gemm(operands: Operands) -> Tensor:
    """A library picks its kernel by the shape, so every batch here has the same size."""
    return _in_batches(operands, _INVARIANT_TOKENS)


def _in_batches(operands: Operands, batch_tokens: int) -> Tensor:
    """The last batch is filled up with its last row."""
    x, x_scales, tokens = operands.x, operands.x_scales, operands.tokens
    rows = x.reshape(tokens, x.shape[-1])
    result = x.new_empty((tokens, len(operands.weight)), dtype=operands.dtype)
    for first in range(0, tokens, batch_tokens):
        chosen = torch.arange(first, first + batch_tokens, device=x.device).clamp(max=tokens - 1)
        scales = None if x_scales is None else x_scales.expand(tokens, -1)[chosen]
        product = vendor_gemm(operands._replace(x=rows[chosen], x_scales=scales))
        result[first : first + batch_tokens] = product[: tokens - first]
    return result.view(operands.result_size)


def _cublas_takes(operands: Operands) -> bool:
    """What `torch._scaled_mm` needs of FP8 operands."""
    x, weight, _, x_scales, _, dtype = operands
    if not (weight.is_cuda and x.is_contiguous() and weight.is_contiguous()):
        return False
    (n, k), capability = weight.shape, torch.cuda.get_device_capability(weight.device)
    if capability < (8, 9) or dtype == torch.float32 or operands.tokens * n * k == 0:
        return False
    if n % 16 or k % 16 or x.data_ptr() % 16 or weight.data_ptr() % 16:
        return False
    if not operands.has_block_scales:
        return not operands.has_group_scales
    assert x_scales is not None
    groups = x_scales.shape[1]
    is_hopper = capability[0] == 9 and str(torch.version.cuda) >= "12.9"
    return is_hopper and groups * SCALE_BLOCK == k and groups % _BLOCK_ALIGNMENT == 0


def _dequantise(values: Tensor, scales: Tensor, rows: int | None, columns: int | None) -> Tensor:
    """A scale serves `rows` x `columns` values. None leaves that to broadcasting."""
    for axis, count in enumerate((rows, columns)):
        if count:
            scales = scales.repeat_interleave(count, axis).narrow(axis, 0, values.shape[axis])
    return values.float() * scales
