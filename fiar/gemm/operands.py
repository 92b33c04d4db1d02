"""The operands of a GEMM: what callers give, and the checked, flat form that the rest reads."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fiar.errors import UsageError
from fiar.patterns.operand import DTYPES, Shape, require_tensor
from fiar.quant import FP8, FP8Group, FP8PerToken, FP8Quantiser, FP8Static, FP8Weight, Quantised

SCALE_BLOCK = 128


class Operands(NamedTuple):
    """x @ weight.T + bias. Scales have two dimensions, each of which may be 1 to serve all."""

    x: Tensor  # [..., k]
    weight: Tensor  # [n, k]
    bias: Tensor | None  # [n]
    x_scales: Tensor | None  # [tokens, groups of k]
    weight_scales: Tensor | None  # [n or blocks of n, blocks of k]
    dtype: torch.dtype  # of the result

    @property
    def tokens(self) -> int:
        return math.prod(self.x.shape[:-1])

    @property
    def result_size(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.weight.shape[0]

    @property
    def has_group_scales(self) -> bool:
        return self.x_scales is not None and self.x_scales.shape[1] > 1

    @property
    def has_block_scales(self) -> bool:
        scales = self.weight_scales
        return scales is not None and scales.shape not in ((1, 1), (len(self.weight), 1))

    @property
    def scales_chunks(self) -> bool:
        """Whether a scale changes along k."""
        return self.has_group_scales or self.has_block_scales


def read_operands(x: Any, weight: Any, bias: Any = None, dtype: Any = None) -> Operands:
    """Raises UsageError, naming the argument. Quantises a plain `x` for an FP8 weight."""
    values, weight_scales = read_weight("weight", weight)
    x_values = x.values if isinstance(x, Quantised) else require_tensor("x", x)
    if isinstance(x, Quantised):
        if weight_scales is None:
            raise UsageError("x is quantised, so weight must be a fiar.quant.FP8Weight")
        require_tensor("x.values", x_values, (FP8,))
        like = bias if x.residual is None else x.residual
        dtype = dtype or (like.dtype if isinstance(like, Tensor) else torch.bfloat16)
        if dtype not in DTYPES:
            raise UsageError(f"dtype must be bfloat16, float16 or float32, not {dtype!r:.60}")
    elif dtype not in (None, x.dtype):
        raise UsageError(f"dtype is {dtype!r:.60}, but the result of a plain x has its {x.dtype}")
    else:
        dtype = x.dtype
    require_fit("weight", weight, bias, x_values.shape, dtype, x_values.device)
    if weight_scales is None:
        return Operands(x, values, bias, None, None, dtype)
    if not isinstance(x, Quantised):
        x = quantise(x, quantiser_for("weight", weight))
    return Operands(x.values, values, bias, _read_x_scales(x), weight_scales, dtype)


def read_weight(name: str, weight: Any) -> tuple[Tensor, Tensor | None]:
    """Its values, and any scales in two dimensions."""
    is_fp8 = isinstance(weight, FP8Weight)
    if isinstance(weight, Tensor) and weight.dtype == FP8:
        raise UsageError(f"{name} is in FP8, so it needs its scales: fiar.quant.FP8Weight")
    if is_fp8:
        values = require_tensor(f"{name}.values", weight.values, (FP8,))
    else:
        values = require_tensor(name, weight)
    if values.ndim != 2:
        raise UsageError(f"{name} has shape {list(values.shape)}; it must be [n, k]")
    if not is_fp8:
        return values, None
    scales = require_tensor(f"{name}.scales", weight.scales, (torch.float32,))
    _require_device(f"{name}.scales", scales, values.device)
    if not (weight.quantiser is None or isinstance(weight.quantiser, FP8Quantiser)):
        raise UsageError(f"{name}.quantiser must be FP8Static, FP8PerToken or FP8Group")
    if isinstance(weight.quantiser, FP8Group) and weight.quantiser.layout == "packed":
        raise UsageError(f"{name}.quantiser has layout packed, but a GEMM needs float32 scales")
    n, k = values.shape
    blocks = -(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK)
    if scales.numel() == 1 or scales.shape in ((n,), (n, 1)):
        return values, scales.reshape(-1, 1)
    if scales.shape != blocks:
        raise UsageError(
            f"{name}.scales has shape {list(scales.shape)}; it must be one scale, [{n}] for "
            f"channels, or {list(blocks)} for blocks"
        )
    return values, scales


def require_fit(
    name: str, weight: Any, bias: Any, size: Any, dtype: torch.dtype, device: torch.device
) -> None:
    """That `weight` and `bias` can multiply activations of this size, dtype and device."""
    values, scales = read_weight(name, weight)
    if scales is None:
        require_tensor(name, values, (dtype,))
    if len(size) == 0 or size[-1] != values.shape[1]:
        raise UsageError(
            f"{name} has shape {list(values.shape)}, which does not fit an input of {list(size)}"
        )
    _require_device(name, values, device)
    if bias is not None:
        _require_device("bias", require_tensor("bias", bias, (dtype,)), device)
        if bias.shape != values.shape[:1]:
            raise UsageError(f"bias has shape {list(bias.shape)}; it must be [{len(values)}]")


def quantiser_for(name: str, weight: Any) -> FP8Quantiser | None:
    """That of the activations which `weight` multiplies. None unless it is in FP8."""
    if read_weight(name, weight)[1] is None:
        return None
    if weight.quantiser is not None:
        return weight.quantiser
    has_groups = weight.scales.ndim == 2 and weight.scales.shape[1] > 1
    is_whole = weight.values.shape[1] % SCALE_BLOCK == 0
    return FP8Group(SCALE_BLOCK) if has_groups and is_whole else FP8PerToken()


def quantise(x: Tensor, quantiser: Any) -> Quantised:
    """In torch."""
    quantiser.operands(Shape(x.shape, x.dtype))  # refuses a scale or a group that does not fit
    values, *scales = quantiser.reference(x)
    return Quantised(values, quantiser.scale if isinstance(quantiser, FP8Static) else scales[0])


def _read_x_scales(x: Quantised) -> Tensor:
    scales = require_tensor("x.scales", x.scales, (torch.float32,))
    _require_device("x.scales", scales, x.values.device)
    if scales.numel() == 1:
        return scales.reshape(1, 1)
    *leading, k = x.values.shape
    tokens, groups = math.prod(leading), scales.shape[-1]  # Size.numel() would fix a traced size
    if list(scales.shape[:-1]) not in (leading, [tokens]) or groups == 0 or k % groups:
        raise UsageError(
            f"x.scales has shape {list(scales.shape)}; it must be one scale, or "
            f"[{tokens}, groups] for equal groups of {k}"
        )
    return scales.reshape(tokens, groups)


def _require_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise UsageError(f"{name} is on device {tensor.device}; it must be on {device}")
