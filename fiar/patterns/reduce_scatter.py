"""The prologue that makes a call a reduce-scatter. Any epilogue can follow it."""

import math
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from fiar.capacity.layouts import VECTOR_BYTES
from fiar.errors import UsageError
from fiar.patterns.operand import Operand, Shape
from fiar.patterns.plain import Input
from fiar.patterns.step import Draw, Prologue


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
