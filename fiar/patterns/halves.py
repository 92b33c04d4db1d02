"""The two halves of an all-reduce: reduce-scatter, with any epilogue, and all-gather."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fiar.capacity.layouts import VECTOR_BYTES
from fiar.errors import UsageError
from fiar.patterns.operand import DTYPES, Operand, Shape
from fiar.patterns.plain import Input
from fiar.patterns.step import Draw, Epilogue, Prologue

# Others go as bytes, since kernels take their tensors through DLPack, which lacks some.
_SENT_AS_THEY_ARE = (*DTYPES, torch.float8_e4m3fn, torch.int32, torch.int64)


@dataclass(frozen=True)
class Shares(Prologue):
    """`x`, cut along its first dimension into one share per rank. The call's shape is a share's."""

    x: Tensor
    ranks: int

    name = "scatter"
    collective = "reduce_scatter"

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls(draw(*shape.size).to(shape.dtype), 1)

    @property
    def shape(self) -> Shape:
        (rows, *others), dtype = Input(self.x).shape
        if not others or rows % self.ranks:
            raise UsageError(
                f"x has shape {list(self.x.shape)}; it must be [rows, ..., hidden], "
                f"with rows that divide among {self.ranks} ranks"
            )
        return Shape((rows // self.ranks, *others), dtype)

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        return Input(self.x).operands(Shape(tuple(self.x.shape), shape.dtype))

    def constants(self, shape: Shape) -> tuple[int, ...]:
        return (math.prod(shape.size) * shape.dtype.itemsize // VECTOR_BYTES,)

    def reference(self) -> Tensor:
        return self.x


@dataclass(frozen=True)
class Shard(Prologue):
    """This rank's part of an all-gather."""

    x: Tensor  # [rows, columns]

    name = "shard"
    collective = "all_gather"

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls(draw(*shape.size).to(shape.dtype))

    @property
    def shape(self) -> Shape:
        return Shape(self.x.shape, self.x.dtype)

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        return (Operand("x", shape.size, shape.dtype, by_vector=True),)

    def constants(self, shape: Shape) -> tuple[int, ...]:
        return (self.x.nbytes,)

    def reference(self) -> Tensor:
        return self.x


@dataclass(frozen=True)
class Joined(Epilogue):
    """Gives [rows, ranks x columns]: in each row, the ranks' rows side by side."""

    ranks: int

    name = "gather"
    collective = "all_gather"

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls(1)

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        size = shape.tokens, self.ranks * shape.hidden
        return (Operand("out", size, shape.dtype, is_output=True, by_vector=True),)

    def constants(self, shape: Shape) -> tuple[int, ...]:
        row_bytes = shape.hidden * shape.dtype.itemsize
        return shape.tokens * row_bytes, row_bytes

    def reference(self, total: Tensor, invariant: bool) -> tuple[Tensor, ...]:
        """`total` is [ranks, rows, columns]."""
        return (total.transpose(0, 1).flatten(1),)


def gather_along(x: Tensor, dim: int, ranks: int, join_rows: Callable[[Tensor], Tensor]) -> Tensor:
    """Folds `x` into rows that begin at `dim`, and unfolds what `join_rows` makes of them."""
    if not isinstance(x, Tensor) or x.is_nested or x.is_quantized or x.layout != torch.strided:
        raise UsageError(f"x must be a dense torch.Tensor, not {x!r:.60}")
    if type(dim) is not int or not -x.ndim <= dim < x.ndim:
        raise UsageError(f"dim must be one of the {x.ndim} dimensions of x, not {dim!r:.60}")
    if x.requires_grad and torch.is_grad_enabled():  # a view as bytes would hide it
        raise UsageError("x requires grad, and fiar has no backward pass. Use torch.no_grad()")
    dim %= x.ndim
    size = *x.shape[:dim], ranks * x.shape[dim], *x.shape[dim + 1 :]
    folded = (math.prod(x.shape[:dim]), -1) if x.numel() else (0, 1)
    if x.dtype in _SENT_AS_THEY_ARE:
        return join_rows(x.reshape(folded)).view(size)
    joined = join_rows(as_bytes(x).reshape(folded))
    return joined.view(*size, x.itemsize).view(x.dtype).squeeze(-1)


def as_bytes(tensor: Tensor) -> Tensor:
    """With one more dimension, of an element's bytes."""
    return tensor.resolve_conj().resolve_neg().unsqueeze(-1).view(torch.uint8)
