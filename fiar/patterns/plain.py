"""The steps that do nothing: a tensor as it is, and the sum as it is."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from fiar.errors import UsageError
from fiar.patterns.operand import Operand, Shape, require_tensor
from fiar.patterns.step import Draw, Epilogue, Prologue


@dataclass(frozen=True)
class Input(Prologue):
    x: Tensor

    name = "input"

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        return cls(draw(*shape.size).to(shape.dtype))

    @property
    def shape(self) -> Shape:
        x = require_tensor("x", self.x)
        if x.ndim == 0 or x.shape[-1] == 0:
            raise UsageError(f"x has shape {list(x.shape)}; it must be [..., hidden], hidden > 0")
        return Shape(x.shape, x.dtype)

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        return (shape.like_x("x"),)

    def reference(self) -> Tensor:
        return self.x


@dataclass(frozen=True)
class Product(Input):
    """An input that a GEMM sends from its epilogue, on `cuda`. `x` has only its shape."""

    send: Callable[..., None]  # launches the GEMM

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        return (Operand("send"),)

    @property
    def variant(self) -> Hashable:
        return Product


@dataclass(frozen=True)
class Sum(Epilogue):
    name = "sum"

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        return (shape.like_x("out", is_output=True),)

    def reference(self, total: Tensor, invariant: bool) -> tuple[Tensor, ...]:
        return (total,)
