"""The three kinds of step: prologue -> sum over the ranks -> epilogue -> quantiser."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import ClassVar, Self

from torch import Tensor

from fiar.patterns.operand import Operand, Shape

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather")
# Normally distributed fp32 values of the given size.
Draw = Callable[..., Tensor]


class Step(ABC):
    """A frozen dataclass that holds its inputs and options.

    Its CUDA functor, in kernels/gpu/steps, has the class's name. The functor's fields are
    `operands`, and then `constants`, 8 bytes each.
    """

    name: ClassVar[str]
    collective: ClassVar[str] = "all_reduce"  # a call's is that of its prologue
    reduces_rows: ClassVar[bool] = False  # its functor needs a whole row in one cluster

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        """A typical one, for checks, timing and builds ahead of time."""
        return cls()

    @abstractmethod
    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        """Inputs, named as the attributes that hold them, and outputs. May raise UsageError."""

    def constants(self, shape: Shape) -> tuple[int, ...]:
        return ()

    def has_functor(self, shape: Shape) -> bool:
        return True

    @property
    def variant(self) -> Hashable:
        """Equal for two steps whose operands and constants are the same at any one shape."""
        return type(self), *(
            (value.dtype, value.ndim, value.shape[1:])
            if isinstance(value, Tensor)
            else (float if type(value) is float else value)
            for value in vars(self).values()
        )


class Prologue(Step):
    """Makes this rank's part of the sum."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """Raises UsageError if its tensors give none."""

    @abstractmethod
    def reference(self) -> Tensor: ...


class Epilogue(Step):
    """Follows the sum."""

    @abstractmethod
    def reference(self, total: Tensor, invariant: bool) -> tuple[Tensor, ...]:
        """The outputs. With `invariant`, a row's bits must not depend on the other rows."""


class Quantiser(Step):
    """Follows the norm, and takes it as rounded to its dtype."""

    @abstractmethod
    def reference(self, normed: Tensor) -> tuple[Tensor, ...]:
        """The values, and the scales if it makes any."""

    @abstractmethod
    def dequantise(self, values: Tensor, scales: Tensor) -> Tensor:
        """In fp32, shaped like x."""
