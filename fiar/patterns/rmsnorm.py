"""The residual add and RMSNorm."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from fiar.errors import UsageError
from fiar.patterns.operand import Operand, Shape, require_tensor
from fiar.patterns.step import Draw, Epilogue


@dataclass(frozen=True)
class RmsNorm(Epilogue):
    """Gives (the norm of the new residual times `weight + weight_bias`, the new residual)."""

    weight: Tensor
    residual: Tensor | None = None
    eps: float = 1e-6
    weight_bias: float = 0.0

    name = "norm"
    reduces_rows = True

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():
            object.__setattr__(self, "eps", _finite_number("eps", self.eps, 0))
            object.__setattr__(self, "weight_bias", _finite_number("weight_bias", self.weight_bias))

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls(draw(shape.hidden).to(shape.dtype), draw(*shape.size).to(shape.dtype))

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        weight = require_tensor("weight", self.weight)
        return (
            Operand("weight", (shape.hidden,), weight.dtype, by_vector=True),
            shape.like_x("residual", is_optional=True),
            Operand("eps"),
            Operand("weight_bias"),
            shape.like_x("out", is_output=True),
            shape.like_x("residual_out", is_output=True),
        )

    def constants(self, shape: Shape) -> tuple[int, ...]:
        return (self.weight.dtype == torch.float32,)

    def has_functor(self, shape: Shape) -> bool:
        return self.weight.dtype in (shape.dtype, torch.float32)

    def reference(self, total: Tensor, invariant: bool) -> tuple[Tensor, ...]:
        added = total if self.residual is None else total + self.residual
        values, gain = added.float(), self.weight.float() + self.weight_bias
        if invariant:
            normed = values / (_pairwise_sum(values * values) / len(gain) + self.eps).sqrt() * gain
        else:
            normed = functional.rms_norm(values, gain.shape, gain, self.eps)
        return normed.to(total.dtype), added


def _pairwise_sum(values: Tensor) -> Tensor:
    """Over the last dimension. torch's own sum picks its order by the number of rows."""
    hidden = values.shape[-1]
    values = functional.pad(values, (0, (1 << (hidden - 1).bit_length()) - hidden))
    while values.shape[-1] > 1:
        low, high = values.chunk(2, dim=-1)
        values = low + high
    return values


def _finite_number(name: str, value: Any, minimum: float = -math.inf) -> float:
    is_real = type(value) is float or (isinstance(value, numbers.Real) and type(value) is not bool)
    if not is_real or float(value) < minimum:
        raise UsageError(f"{name} must be a number of at least {minimum:g}, not {value!r:.60}")
    if not math.isfinite(value):
        raise UsageError(f"{name} must be finite, not {value!r}")
    return float(value)
