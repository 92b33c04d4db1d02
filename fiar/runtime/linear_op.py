"""`all_reduce_rmsnorm_linear` as one operator, so that no kernel comes between its GEMMs."""

from typing import Any

import torch
from torch import Tensor

from fiar.gemm.linear import Gemm
from fiar.gemm.operands import quantiser_for, read_operands, require_fit
from fiar.patterns.pattern import Pattern
from fiar.patterns.rmsnorm import RmsNorm
from fiar.quant import FP8Weight, Quantised
from fiar.runtime import ops as library
from fiar.runtime.ops import rebuild, take_apart
from fiar.runtime.signature import refuse_gradients
from fiar.runtime.tracing import prepare


def trace(name: str, x: Any, norm: RmsNorm, weight: Any, bias: Any) -> tuple[Tensor, Tensor]:
    """A Gemm's `x` stands in the pattern as its input."""
    before: list[Any] = [None] * 4
    constant, dtype = False, None
    if isinstance(x, Gemm):
        operands = read_operands(x.x, x.weight, x.bias, x.dtype)
        before, dtype = [*operands[1:5]], operands.dtype
        # Inductor copies a strided weight, and may do so in the kernel just before the GEMM.
        constant = bool(x.constant) and operands.weight.is_contiguous()
        x, shape = operands.x, (operands.result_size, dtype)
    quantiser = quantiser_for("linear_weight", weight)
    pattern = Pattern.of(x, norm, quantiser)
    shape = pattern.shape if dtype is None else shape
    (first, *others), numbers, recipe = take_apart(pattern)
    require_fit("linear_weight", weight, bias, *shape, first.device)
    refuse_gradients("residual", norm.residual)
    after = [weight, None, bias] if quantiser is None else [weight.values, weight.scales, bias]
    tensors = [prepare(first), *[tensor.detach() for tensor in others]]
    weights = [None if tensor is None else tensor.detach() for tensor in before + after]
    return NORM_THEN_LINEAR(tensors, numbers, recipe, *weights, constant, dtype, name)


def _arguments(
    tensors: list[Tensor], numbers: list[float], recipe: str, *others: Any
) -> tuple[Any, Any, Any, Any]:
    before, bias, x_scales, scales, after, after_scales, after_bias, constant, dtype = others
    prologue, norm, quantiser, *_ = rebuild(tensors, numbers, recipe)
    x: Any = prologue
    if before is not None and scales is None:
        x = Gemm(tensors[0], before, bias, constant)
    elif before is not None:
        x = Gemm(Quantised(tensors[0], x_scales), FP8Weight(before, scales), bias, constant, dtype)
    weight = after if quantiser is None else FP8Weight(after, after_scales, quantiser)  # type: ignore[arg-type]
    return x, norm, weight, after_bias


def _real(*arguments: Any) -> tuple[Tensor, Tensor]:
    return library.find(arguments[-1]).gemms.norm_then_linear(*_arguments(*arguments[:-1]))


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, _, weight, _ = _arguments(*arguments[:-1])
    if isinstance(x, Gemm):
        operands = read_operands(x.x, x.weight, x.bias, x.dtype)
        size, dtype = operands.result_size, operands.dtype
    else:
        size, dtype = x.shape
    values = weight.values if isinstance(weight, FP8Weight) else weight
    y = torch.empty((*size[:-1], values.shape[0]), dtype=dtype, device=values.device)
    return y, y.new_empty(size)


NORM_THEN_LINEAR = library.define(
    "all_reduce_rmsnorm_linear",
    "(Tensor[] tensors, float[] numbers, str recipe, "
    "Tensor? weight, Tensor? bias, Tensor? x_scales, Tensor? weight_scales, "
    "Tensor linear_weight, Tensor? linear_scales, Tensor? linear_bias, "
    "bool constant, ScalarType? dtype, str name) -> (Tensor, Tensor)",
    _real,
    _fake,
)
