"""FP8 with a scale for each token."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fiar.patterns.operand import Operand, Shape
from fiar.patterns.scaling import FP8_MAX, fp8_values, over_fp8_max, to_fp8
from fiar.patterns.step import Draw, Quantiser

_LEAST_SCALE = 1 / (FP8_MAX * 512)  # as in vLLM


@dataclass(frozen=True)
class FP8PerToken(Quantiser):
    """The scales are [..., 1] in fp32."""

    name = "fp8-token"
    reduces_rows = True

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls()

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        return fp8_values(shape), shape.per_token("scales", (1,), torch.float32, is_output=True)

    def reference(self, normed: Tensor) -> tuple[Tensor, ...]:
        rows = normed.float()
        scales = over_fp8_max(rows.abs().amax(-1, keepdim=True)).clamp(min=_LEAST_SCALE)
        return to_fp8(rows / scales), scales

    def dequantise(self, values: Tensor, scales: Tensor) -> Tensor:
        return values.float() * scales
