"""The quantisers that can follow the norm, and quantised tensors. See docs/patterns.md."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from fiar.capacity.layouts import VECTOR_BYTES
from fiar.capacity.units import round_up, whole_number
from fiar.errors import UsageError
from fiar.patterns.operand import Operand, Shape, require_one_float
from fiar.patterns.step import Draw, Quantiser

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
_NAN_EXPONENT = 255
_MIN_TOKEN_SCALE = 1 / (FP8_MAX * 512)  # as in vLLM
_GROUP_FLOOR = 1e-10  # as in vLLM: for a group's amax, and for a scale before it is rounded up
_MX_GROUP_SIZE, _FP4_GROUP_SIZE = 32, 16
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the codes 0 to 7; 8 is the sign bit


class Quantised(NamedTuple):
    """Quantised activations. As `out=`, any of these may be None, and is then allocated."""

    values: Tensor
    scales: Tensor  # for FP8Static, the scale that it was given
    residual: Tensor | None = None
    norm: Tensor | None = None


@dataclass(frozen=True)
class FP8Static(Quantiser):
    """Values are [..., hidden] in e4m3: the norm times the reciprocal of `scale`, one float32."""

    scale: Tensor

    name = "fp8"

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls(draw(1).fill_(0.03))

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        scale = require_one_float("scale", self.scale)
        return Operand("scale", (1,) * scale.ndim), _fp8_values(shape)

    def reference(self, normed: Tensor) -> tuple[Tensor, ...]:
        return (_to_fp8(normed.float() * self.scale.reciprocal().view(())),)

    def dequantise(self, values: Tensor, scales: Tensor) -> Tensor:
        return values.float() * scales.view(())


@dataclass(frozen=True)
class FP8PerToken(Quantiser):
    """Values are [..., hidden] in e4m3, and scales [..., 1] in float32."""

    name = "fp8-token"
    reduces_rows = True

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        return _fp8_values(shape), shape.per_token("scales", (1,), torch.float32, is_output=True)

    def reference(self, normed: Tensor) -> tuple[Tensor, ...]:
        rows = normed.float()
        scales = _over_fp8_max(rows.abs().amax(-1, keepdim=True)).clamp(min=_MIN_TOKEN_SCALE)
        return _to_fp8(rows / scales), scales

    def dequantise(self, values: Tensor, scales: Tensor) -> Tensor:
        return values.float() * scales


@dataclass(frozen=True)
class _Scales:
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
        tokens, columns = self.shape.tokens, round_up(self.groups, 4)
        if self.layout == "packed":
            scales = scales.new_empty(scales.shape).copy_(scales).view(torch.uint8)
        elif self.layout == "swizzled":
            height = round_up(tokens, 128)
            tiles = scales.view(height // 128, columns // 4, 32, 4, 4)
            scales = tiles.transpose(1, 3).reshape(height, columns)[:tokens]
        return scales[..., : self.groups].reshape(*self.shape.leading, self.groups)


@dataclass(frozen=True)
class FP8Group(Quantiser):
    """Values are [..., hidden] in e4m3, and scales [..., hidden / size] in float32.

    Layouts other than `linear` are column-major, and `packed` holds four exponents per int32.
    """

    size: int = 128
    power_of_two: bool = False
    layout: str = "linear"

    name = "fp8-group"

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():
            object.__setattr__(self, "size", whole_number("size", self.size))
        _require_layout(self.layout, ("linear", "column", "tma", "packed"))
        if self.layout == "packed" and not self.power_of_two:
            raise UsageError("layout packed holds only exponents, so it needs power_of_two=True")

    def _scales(self, shape: Shape) -> _Scales:
        return _Scales(shape, self.size, self.layout, torch.float32)

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        return _fp8_values(shape), self._scales(shape).operand

    def constants(self, shape: Shape) -> tuple[int, ...]:
        lanes = self.size * shape.dtype.itemsize // VECTOR_BYTES
        is_packed = self.layout == "packed"
        return lanes.bit_length() - 1, self.power_of_two, is_packed, *self._scales(shape).constants

    def has_functor(self, shape: Shape) -> bool:
        """A group must be whole lanes of one warp."""
        return self.size * shape.dtype.itemsize / VECTOR_BYTES in (1, 2, 4, 8, 16, 32)

    def reference(self, normed: Tensor) -> tuple[Tensor, ...]:
        groups = _in_groups(normed, self.size)
        stored = scales = _over_fp8_max(groups.abs().amax(-1).clamp(min=_GROUP_FLOOR))
        if self.power_of_two:
            exponents = _to_exponents(scales.clamp(min=_GROUP_FLOOR))
            scales = _from_exponents(exponents)
            # Infinity for NaN, which a graph's padding may hold: DeepGEMM traps on a mantissa.
            powers = (exponents.int() << 23).view(torch.float32)
            stored = exponents if self.layout == "packed" else powers
        values = _to_fp8(groups / scales[..., None]).flatten(-2)
        return values, self._scales(Shape(normed.shape, normed.dtype)).arrange(stored)

    def dequantise(self, values: Tensor, scales: Tensor) -> Tensor:
        scales = self._scales(Shape(values.shape, values.dtype)).linear(scales)
        if self.layout == "packed":
            scales = _from_exponents(scales)
        return (_in_groups(values, self.size) * scales[..., None]).flatten(-2)


@dataclass(frozen=True)
class MXFP8(Quantiser):
    """Values are [..., hidden] in e4m3, and linear scales [..., hidden / 32] in uint8 (UE8M0)."""

    layout: str = "linear"

    name = "mxfp8"

    def __post_init__(self) -> None:
        _require_layout(self.layout, ("linear", "swizzled"))

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls("swizzled")

    def _scales(self, shape: Shape) -> _Scales:
        return _Scales(shape, _MX_GROUP_SIZE, self.layout, torch.uint8)

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        return _fp8_values(shape), self._scales(shape).operand

    def constants(self, shape: Shape) -> tuple[int, ...]:
        return self._scales(shape).constants

    def reference(self, normed: Tensor) -> tuple[Tensor, ...]:
        groups = _in_groups(normed, _MX_GROUP_SIZE)
        exponents = _to_exponents(_over_fp8_max(groups.abs().amax(-1)))
        values = _to_fp8(groups / _from_exponents(exponents)[..., None]).flatten(-2)
        return values, self._scales(Shape(normed.shape, normed.dtype)).arrange(exponents)

    def dequantise(self, values: Tensor, scales: Tensor) -> Tensor:
        exponents = self._scales(Shape(values.shape, values.dtype)).linear(scales)
        groups = _in_groups(values, _MX_GROUP_SIZE)
        return (groups * _from_exponents(exponents)[..., None]).flatten(-2)


@dataclass(frozen=True)
class NVFP4(Quantiser):
    """Values are [..., hidden / 2] in uint8: two e2m1, with the even element in the low half.

    Linear scales are [..., hidden / 16] in e4m3, and norm = value * scale / global_scale.
    """

    global_scale: Tensor
    layout: str = "swizzled"

    name = "nvfp4"

    def __post_init__(self) -> None:
        _require_layout(self.layout, ("linear", "swizzled"))

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls(draw(1).fill_(150))

    def _scales(self, shape: Shape) -> _Scales:
        return _Scales(shape, _FP4_GROUP_SIZE, self.layout, FP8)

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        scale, row = require_one_float("global_scale", self.global_scale), (shape.hidden // 2,)
        return (
            Operand("global_scale", (1,) * scale.ndim),
            shape.per_token("values", row, torch.uint8, by_vector=True, is_output=True),
            self._scales(shape).operand,
        )

    def constants(self, shape: Shape) -> tuple[int, ...]:
        return self._scales(shape).constants

    def reference(self, normed: Tensor) -> tuple[Tensor, ...]:
        groups, global_scale = _in_groups(normed, _FP4_GROUP_SIZE), self.global_scale.view(())
        scales = _to_fp8(groups.abs().amax(-1) * (1 / _E2M1_VALUES[-1]) * global_scale)
        gains = (global_scale / scales.float()).where(scales.float() > 0, 0)
        codes = _to_e2m1((groups * gains[..., None]).flatten(-2))
        values = codes[..., 0::2] | codes[..., 1::2] << 4
        return values, self._scales(Shape(normed.shape, normed.dtype)).arrange(scales)

    def dequantise(self, values: Tensor, scales: Tensor) -> Tensor:
        codes = torch.stack([values & 15, values >> 4], -1).flatten(-2)
        sizes = torch.tensor(_E2M1_VALUES, dtype=torch.float32, device=values.device)
        groups = _in_groups(torch.cat([sizes, -sizes])[codes.int()], _FP4_GROUP_SIZE)
        scales = self._scales(Shape(codes.shape, codes.dtype)).linear(scales).float()
        return (groups * (scales / self.global_scale.view(()))[..., None]).flatten(-2)


def _to_e2m1(values: Tensor) -> Tensor:
    """As Blackwell converts: to the nearest code, to the even one at a tie, and NaN to 6.

    The codes step by 0.5, then 1, then 2, so the nearest is the least of three roundings.
    """
    sizes = values.abs().nan_to_num(_E2M1_VALUES[-1]).clamp(max=_E2M1_VALUES[-1])
    codes = (2 * sizes).round().minimum(sizes.round() + 2).minimum((sizes / 2).round() + 4)
    return (codes + 8 * (values.signbit() & ~values.isnan())).to(torch.uint8)


FP8Quantiser = FP8Static | FP8PerToken | FP8Group


class FP8Weight(NamedTuple):
    """A linear layer's weight in FP8, which stands for `values * scales`.

    Arguments:
        values: [n, k] in float8_e4m3fn.
        scales: float32. One for the tensor; [n] or [n, 1] for each output channel; or
            [ceil(n / 128), ceil(k / 128)] for blocks of 128 x 128.
        quantiser: what quantises activations that are not yet in FP8. By default FP8Group(128)
            under block scales, and FP8PerToken() under the others.
    """

    values: Tensor
    scales: Tensor
    quantiser: FP8Quantiser | None = None


def _fp8_values(shape: Shape) -> Operand:
    return shape.per_token("values", (shape.hidden,), FP8, by_vector=True, is_output=True)


def _to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def _over_fp8_max(values: Tensor) -> Tensor:
    """By a tensor: on a GPU, torch would multiply by a plain number's rounded reciprocal."""
    return values / values.new_full((), FP8_MAX)


def _in_groups(rows: Tensor, size: int) -> Tensor:
    return rows.float().unflatten(-1, (rows.shape[-1] // size, size))


def _to_exponents(scales: Tensor) -> Tensor:
    """UE8M0, rounded up. NaN and infinity give its NaN."""
    exponents = (scales.view(torch.int32) + 0x7FFFFF) >> 23
    return exponents.where(scales.isfinite(), _NAN_EXPONENT).to(torch.uint8)


def _from_exponents(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def _require_layout(layout: object, known: tuple[str, ...]) -> None:
    if layout not in known:
        raise UsageError(f"layout must be one of {', '.join(known)}, not {layout!r:.60}")
