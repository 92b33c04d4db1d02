"""NVFP4: e2m1 values, two to a byte, with an e4m3 scale for each 16 and one global scale."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fiar.patterns import scaling
from fiar.patterns.operand import Operand, Shape, one_float
from fiar.patterns.step import Draw, Quantiser

_GROUP_SIZE = 16
_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the codes 0 to 7; 8 is the sign bit


@dataclass(frozen=True)
class NVFP4(Quantiser):
    """norm = value * scale / global_scale. Values are uint8, the even element in the low half."""

    global_scale: Tensor
    layout: str = "swizzled"

    name = "nvfp4"

    def __post_init__(self) -> None:
        scaling.require_layout(self.layout, ("linear", "swizzled"))

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls(draw(1).fill_(150))

    def _scales(self, shape: Shape) -> scaling.Scales:
        return scaling.Scales(shape, _GROUP_SIZE, self.layout, scaling.FP8)

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        row = (shape.hidden // 2,)
        return (
            one_float("global_scale", self.global_scale),
            shape.per_token("values", row, torch.uint8, by_vector=True, is_output=True),
            self._scales(shape).operand,
        )

    def constants(self, shape: Shape) -> tuple[int, ...]:
        return self._scales(shape).constants

    def reference(self, normed: Tensor) -> tuple[Tensor, ...]:
        groups, global_scale = scaling.in_groups(normed, _GROUP_SIZE), self.global_scale.view(())
        scales = scaling.to_fp8(groups.abs().amax(-1) * (1 / _SIZES[-1]) * global_scale)
        gains = (global_scale / scales.float()).where(scales.float() > 0, 0)
        codes = _encode((groups * gains[..., None]).flatten(-2))
        values = codes[..., 0::2] | codes[..., 1::2] << 4
        return values, self._scales(Shape(normed.shape, normed.dtype)).arrange(scales)

    def dequantise(self, values: Tensor, scales: Tensor) -> Tensor:
        codes = torch.stack([values & 15, values >> 4], -1).flatten(-2)
        sizes = torch.tensor(_SIZES, dtype=torch.float32, device=values.device)
        groups = scaling.in_groups(torch.cat([sizes, -sizes])[codes.int()], _GROUP_SIZE)
        scales = self._scales(Shape(codes.shape, codes.dtype)).linear(scales).float()
        return (groups * (scales / self.global_scale.view(()))[..., None]).flatten(-2)


def _encode(values: Tensor) -> Tensor:
    """As Blackwell converts: to the nearest code, to the even one at a tie, and NaN to 6.

    The codes step by 0.5, then 1, then 2, so the nearest is the least of three roundings.
    """
    sizes = values.abs().nan_to_num(_SIZES[-1]).clamp(max=_SIZES[-1])
    codes = (2 * sizes).round().minimum(sizes.round() + 2).minimum((sizes / 2).round() + 4)
    return (codes + 8 * (values.signbit() & ~values.isnan())).to(torch.uint8)
