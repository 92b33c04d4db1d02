"""A call's shape, and what each of its tensors must look like."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fiar.errors import UsageError

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
ANY_LENGTH = -1  # as a first dimension


@dataclass(frozen=True)
class Operand:
    """One argument of a kernel. Checks, chunks and allocation all follow from this."""

    name: str
    size: tuple[int, ...] | None = None  # None for a number
    dtype: torch.dtype = torch.float32
    is_output: bool = False
    is_optional: bool = False
    by_token: bool = False  # it starts with the dimensions of x, so a chunk takes some of its rows
    by_vector: bool = False  # kernels move it 16 bytes at a time
    strides: tuple[int, ...] | None = None  # None if contiguous
    is_padded: bool = False  # kernels write only a part, and the rest is allocated as zeros

    @property
    def works_in_place(self) -> bool:
        """An output that does may be such an input exactly."""
        return self.by_token and self.by_vector and self.dtype in DTYPES

    def allocate(self, device: torch.device) -> Tensor:
        assert self.size is not None
        if self.strides is None:
            tensor = torch.empty(self.size, dtype=self.dtype, device=device)
        else:
            tensor = torch.empty_strided(self.size, self.strides, dtype=self.dtype, device=device)
        return tensor.zero_() if self.is_padded else tensor


class Shape(NamedTuple):
    """Of what is summed: [..., hidden]."""

    size: tuple[int, ...]
    dtype: torch.dtype

    @property
    def leading(self) -> tuple[int, ...]:
        return tuple(self.size[:-1])

    @property
    def tokens(self) -> int:
        return math.prod(self.size[:-1])

    @property
    def hidden(self) -> int:
        return self.size[-1]

    def like_x(self, name: str, **traits: bool) -> Operand:
        return self.per_token(name, (self.hidden,), self.dtype, by_vector=True, **traits)

    def per_token(
        self, name: str, trailing: tuple[int, ...], dtype: torch.dtype, **traits: Any
    ) -> Operand:
        return Operand(name, (*self.leading, *trailing), dtype, by_token=True, **traits)


def require_tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...] = DTYPES) -> Tensor:
    if not isinstance(value, Tensor) or value.is_nested:
        raise UsageError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise UsageError(f"{name} has dtype {value.dtype}; it must be {allowed}")
    return value


def require_one_float(name: str, value: Any) -> Tensor:
    if not (isinstance(value, Tensor) and (value.numel(), value.dtype) == (1, torch.float32)):
        raise UsageError(f"{name} must be a tensor of one float32")
    return value
