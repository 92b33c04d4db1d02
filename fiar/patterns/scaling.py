"""What the quantisers share: e4m3, groups of a row, and the layouts of their scales."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fiar.capacity.units import round_up
from fiar.errors import UsageError
from fiar.patterns.operand import Operand, Shape

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
_NAN_EXPONENT = 255


def fp8_values(shape: Shape) -> Operand:
    return shape.per_token("values", (shape.hidden,), FP8, by_vector=True, is_output=True)


def to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def over_fp8_max(values: Tensor) -> Tensor:
    """By a tensor: on a GPU, torch would multiply by a plain number's rounded reciprocal."""
    return values / values.new_full((), FP8_MAX)


def in_groups(rows: Tensor, size: int) -> Tensor:
    return rows.float().unflatten(-1, (rows.shape[-1] // size, size))


def to_exponents(scales: Tensor) -> Tensor:
    """UE8M0, rounded up. NaN and infinity give its NaN."""
    exponents = (scales.view(torch.int32) + 0x7FFFFF) >> 23
    return exponents.where(scales.isfinite(), _NAN_EXPONENT).to(torch.uint8)


def from_exponents(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def require_layout(layout: object, known: tuple[str, ...]) -> None:
    if layout not in known:
        raise UsageError(f"layout must be one of {', '.join(known)}, not {layout!r:.60}")


@dataclass(frozen=True)
class Scales:
    """Where the scale of each `group_size` elements lies. docs/patterns.md lists the layouts."""

    shape: Shape
    group_size: int
    layout: str
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if self.shape.hidden % self.group_size:
            raise UsageError(
                f"the hidden size {self.shape.hidden} is no multiple of the quantiser's group "
                f"size, {self.group_size}"
            )

    @property
    def groups(self) -> int:
        return self.shape.hidden // self.group_size

    @property
    def _column_stride(self) -> int:
        return self.shape.tokens if self.layout == "column" else round_up(self.shape.tokens, 4)

    @property
    def operand(self) -> Operand:
        """Not by token: the functor finds a scale from the token's number in the whole call."""
        tokens, groups, dtype = self.shape.tokens, self.groups, self.dtype
        if self.layout == "linear":
            return Operand("scales", (*self.shape.leading, groups), dtype, is_output=True)
        if self.layout == "swizzled":
            size = round_up(tokens, 128), round_up(groups, 4)
            return Operand("scales", size, dtype, is_output=True, is_padded=True)
        strides, is_padded = (1, self._column_stride), self.layout == "packed" and groups % 4 > 0
        if self.layout == "packed":
            groups, dtype = round_up(groups, 4) // 4, torch.int32
        return Operand(
            "scales", (tokens, groups), dtype, is_output=True, strides=strides, is_padded=is_padded
        )

    @property
    def constants(self) -> tuple[int, ...]:
        """The functor's ScaleLayout."""
        column = self._column_stride
        return {
            "linear": (False, self.groups, 4, 1),
            "swizzled": (True, 128 * round_up(self.groups, 4), 512, 1),
            "packed": (False, 4, 4 * column, 1),
        }.get(self.layout, (False, 1, 4 * column, column))

    def arrange(self, linear: Tensor) -> Tensor:
        if self.layout == "linear":
            return linear
        rows = linear.reshape(self.shape.tokens, self.groups)
        if self.layout in ("column", "tma"):
            return rows
        padded = functional.pad(rows.view(torch.uint8), (0, -self.groups % 4))
        if self.layout == "packed":
            return padded.view(torch.int32)
        padded = functional.pad(padded, (0, 0, 0, -len(rows) % 128))
        tiles = padded.view(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4)
        return tiles.transpose(1, 3).reshape(padded.shape).view(self.dtype)

    def linear(self, scales: Tensor) -> Tensor:
        """Undoes `arrange`."""
        tokens, width = self.shape.tokens, round_up(self.groups, 4)
        if self.layout == "packed":
            scales = scales.new_empty(scales.shape).copy_(scales).view(torch.uint8)
        elif self.layout == "swizzled":
            height = round_up(tokens, 128)
            tiles = scales.view(height // 128, width // 4, 32, 4, 4)
            scales = tiles.transpose(1, 3).reshape(height, width)[:tokens]
        return scales[..., : self.groups].reshape(*self.shape.leading, self.groups)
