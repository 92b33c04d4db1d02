"""MXFP8: FP8 with a power-of-two scale for each 32 elements."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fiar.patterns import scaling
from fiar.patterns.operand import Operand, Shape
from fiar.patterns.step import Draw, Quantiser

_GROUP_SIZE = 32


@dataclass(frozen=True)
class MXFP8(Quantiser):
    """The scales are UE8M0 exponents, as uint8."""

    layout: str = "linear"

    name = "mxfp8"

    def __post_init__(self) -> None:
        scaling.require_layout(self.layout, ("linear", "swizzled"))

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls("swizzled")

    def _scales(self, shape: Shape) -> scaling.Scales:
        return scaling.Scales(shape, _GROUP_SIZE, self.layout, torch.uint8)

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        return scaling.fp8_values(shape), self._scales(shape).operand

    def constants(self, shape: Shape) -> tuple[int, ...]:
        return self._scales(shape).constants

    def reference(self, normed: Tensor) -> tuple[Tensor, ...]:
        groups = scaling.in_groups(normed, _GROUP_SIZE)
        exponents = scaling.to_exponents(scaling.over_fp8_max(groups.abs().amax(-1)))
        values = scaling.to_fp8(groups / scaling.from_exponents(exponents)[..., None]).flatten(-2)
        return values, self._scales(Shape(normed.shape, normed.dtype)).arrange(exponents)

    def dequantise(self, values: Tensor, scales: Tensor) -> Tensor:
        exponents = self._scales(Shape(values.shape, values.dtype)).linear(scales)
        groups = scaling.in_groups(values, _GROUP_SIZE)
        return (groups * scaling.from_exponents(exponents)[..., None]).flatten(-2)
