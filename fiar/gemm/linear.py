"""`fiar.linear` and `fiar.Gemm`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from fiar.gemm import kernel
from fiar.gemm.operands import Operands, read_operands
from fiar.gemm.tuning import Chain, choose
from fiar.gemm.vendor import vendor_gemm
from fiar.quant import FP8Weight, Quantised


class Gemm(NamedTuple):
    """This rank's `x @ weight.T + bias`, in place of `x` in any all-reduce.

    The arguments are those of `linear`. Where fiar's GEMM is the faster, it sends each tile to
    the peers as it finishes it, and the product is never stored.
    """

    x: Tensor | Quantised
    weight: Tensor | FP8Weight
    bias: Tensor | None = None
    constant: bool = False
    dtype: torch.dtype | None = None


def linear(
    x: Tensor | Quantised,
    weight: Tensor | FP8Weight,
    bias: Tensor | None = None,
    *,
    constant: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, as torch.nn.functional.linear.

    For 1 to 64 tokens on Hopper and Blackwell, the first call at a shape checks fiar's GEMM against
    the vendor's and times both. The faster then serves that shape.

    Arguments:
        x: [..., k] in bfloat16, float16 or float32, or a `quant.Quantised` in FP8.
        weight: [n, k] in the dtype of `x`, or a `quant.FP8Weight`.
        bias: [n] in the dtype of the result.
        constant: promises that no kernel which may still be running writes `weight`. It is then
            loaded while the all-reduce before it runs.
        dtype: of the result, if `x` is quantised. By default that of its residual or of `bias`,
            or else bfloat16.

    Returns:
        [..., n].
    """
    operands = read_operands(x, weight, bias, dtype)
    return multiply(operands, Chain(bool(constant), follows_call=bool(constant)))


def multiply(operands: Operands, chain: Chain) -> Tensor:
    if _needs_torch(operands):
        return vendor_gemm(operands)
    if is_dynamo_compiling():
        return _linear_op(*operands, chain.loads_early, chain.follows_call)
    tiling = choose(operands, chain)
    return kernel.product(operands, tiling, chain.loads_early) if tiling else chain.vendor(operands)


def may_launch(operands: Operands) -> bool:
    """Whether `multiply` would choose between fiar's GEMM and the vendor's here and now."""
    return not (_needs_torch(operands) or is_dynamo_compiling())


def _needs_torch(operands: Operands) -> bool:
    """Gradients, autocast and tensor subclasses all get torch's own treatment."""
    tensors = [tensor for tensor in operands[:-1] if tensor is not None]
    return (
        not operands.weight.is_cuda
        or torch.is_autocast_enabled("cuda")
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or not all(_is_plain(tensor) for tensor in tensors)
    )


def _is_plain(tensor: Any) -> bool:
    """A subclass that intercepts no operator, as an engine's parameters are, holds its own data."""
    if type(tensor) in (Tensor, Parameter):
        return tensor.layout is torch.strided
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


@torch.library.custom_op("fiar::linear", mutates_args=(), tags=[torch.Tag.needs_exact_strides])
def _linear_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_scales: Tensor | None,
    weight_scales: Tensor | None,
    dtype: torch.dtype,
    loads_early: bool,
    follows_call: bool,
) -> Tensor:
    operands = Operands(x, weight, bias, x_scales, weight_scales, dtype)
    return multiply(operands, Chain(loads_early, follows_call)).contiguous()


@_linear_op.register_fake
def _(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=others[3])
