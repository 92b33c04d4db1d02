"""FP8 with a scale for each group of a row, as block-FP8 GEMMs read it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fiar.capacity.layouts import VECTOR_BYTES
from fiar.capacity.units import whole_number
from fiar.errors import UsageError
from fiar.patterns import scaling
from fiar.patterns.operand import Operand, Shape
from fiar.patterns.step import Draw, Quantiser

_FLOOR = 1e-10  # as in vLLM: for a group's largest size, and for a scale before it is rounded up


@dataclass(frozen=True)
class FP8Group(Quantiser):
    """The scales are fp32, or in the `packed` layout four exponents to an int32."""

    size: int = 128
    power_of_two: bool = False
    layout: str = "linear"

    name = "fp8-group"

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():
            object.__setattr__(self, "size", whole_number("size", self.size))
        scaling.require_layout(self.layout, ("linear", "column", "tma", "packed"))
        if self.layout == "packed" and not self.power_of_two:
            raise UsageError("layout packed holds only exponents, so it needs power_of_two=True")

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls()

    def _scales(self, shape: Shape) -> scaling.Scales:
        return scaling.Scales(shape, self.size, self.layout, torch.float32)

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        return scaling.fp8_values(shape), self._scales(shape).operand

    def constants(self, shape: Shape) -> tuple[int, ...]:
        lanes = self.size * shape.dtype.itemsize // VECTOR_BYTES
        is_packed = self.layout == "packed"
        return lanes.bit_length() - 1, self.power_of_two, is_packed, *self._scales(shape).constants

    def has_functor(self, shape: Shape) -> bool:
        """A group must be whole lanes of one warp."""
        return self.size * shape.dtype.itemsize / VECTOR_BYTES in (1, 2, 4, 8, 16, 32)

    def reference(self, normed: Tensor) -> tuple[Tensor, ...]:
        groups = scaling.in_groups(normed, self.size)
        stored = scales = scaling.over_fp8_max(groups.abs().amax(-1).clamp(min=_FLOOR))
        if self.power_of_two:
            exponents = scaling.to_exponents(scales.clamp(min=_FLOOR))
            scales = scaling.from_exponents(exponents)
            # Infinity for NaN, which a graph's padding may hold: DeepGEMM traps on a mantissa.
            powers = (exponents.int() << 23).view(torch.float32)
            stored = exponents if self.layout == "packed" else powers
        values = scaling.to_fp8(groups / scales[..., None]).flatten(-2)
        return values, self._scales(Shape(normed.shape, normed.dtype)).arrange(stored)

    def dequantise(self, values: Tensor, scales: Tensor) -> Tensor:
        scales = self._scales(Shape(values.shape, values.dtype)).linear(scales)
        if self.layout == "packed":
            scales = scaling.from_exponents(scales)
        return (scaling.in_groups(values, self.size) * scales[..., None]).flatten(-2)
