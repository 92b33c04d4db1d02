"""FP8 with one scale, which is given."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from fiar.patterns.operand import Operand, Shape, one_float
from fiar.patterns.scaling import fp8_values, to_fp8
from fiar.patterns.step import Draw, Quantiser


@dataclass(frozen=True)
class FP8Static(Quantiser):
    """value = norm / scale, as a product with the reciprocal."""

    scale: Tensor

    name = "fp8"

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls(draw(1).fill_(0.03))

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        return one_float("scale", self.scale), fp8_values(shape)

    def reference(self, normed: Tensor) -> tuple[Tensor, ...]:
        return (to_fp8(normed.float() * self.scale.reciprocal().view(())),)

    def dequantise(self, values: Tensor, scales: Tensor) -> Tensor:
        return values.float() * scales.view(())
