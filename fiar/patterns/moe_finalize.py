"""The last step of a mixture of experts, in place of a rank's input."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fiar.errors import UsageError
from fiar.patterns.operand import ANY_LENGTH, Operand, Shape, require_tensor
from fiar.patterns.step import Draw, Prologue


@dataclass(frozen=True)
class MoEFinalize(Prologue):
    """Each token's rows of `expert_out`, weighted and added up in fp32, plus the shared expert.

    A row outside `expert_out` is absent and counts as zero. Engines mark an expert on another rank
    with -1 or with a row past the end, as FlashInfer's `tp_moe_finalize_rmsnorm` allows.
    """

    expert_out: Tensor  # [any number of rows, hidden], in bfloat16, float16 or float32
    rows: Tensor  # [tokens, top_k], int32
    weights: Tensor  # [tokens, top_k], in any of those dtypes
    shared: Tensor | None = None  # [tokens, hidden], in the dtype of expert_out

    name = "moe"

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        choices = (*shape.leading, top_k := 8)
        return cls(
            draw(shape.tokens * top_k, shape.hidden).to(shape.dtype),
            draw(shape.tokens * top_k).argsort().int().view(choices),
            draw(*choices).softmax(-1),
            draw(*shape.size).to(shape.dtype),
        )

    @property
    def expert_rows(self) -> int:
        return self.expert_out.shape[0]

    @property
    def shape(self) -> Shape:
        experts = require_tensor("expert_out", self.expert_out)
        if experts.ndim != 2 or experts.shape[1] == 0:
            raise UsageError(
                f"expert_out has shape {list(experts.shape)}; it must be [rows, hidden], hidden > 0"
            )
        rows = require_tensor("rows", self.rows, (torch.int32,))
        if rows.ndim < 2:
            raise UsageError(f"rows has shape {list(rows.shape)}; it must be [tokens, top_k]")
        return Shape((*rows.shape[:-1], experts.shape[1]), experts.dtype)

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        top_k = (self.rows.shape[-1],)
        return (
            Operand("expert_out", (ANY_LENGTH, shape.hidden), shape.dtype, by_vector=True),
            Operand("expert_rows"),
            shape.per_token("rows", top_k, torch.int32),
            shape.per_token("weights", top_k, require_tensor("weights", self.weights).dtype),
            shape.like_x("shared", is_optional=True),
        )

    def constants(self, shape: Shape) -> tuple[int, ...]:
        return self.rows.shape[-1], self.weights.dtype == torch.float32

    def has_functor(self, shape: Shape) -> bool:
        return self.weights.dtype in (shape.dtype, torch.float32)

    def reference(self) -> Tensor:
        total = self.expert_out.new_zeros(self.shape.size, dtype=torch.float32)
        for choice in range(self.rows.shape[-1] if self.expert_rows else 0):
            rows = self.rows[..., choice]
            inside = rows.clamp(0, self.expert_rows - 1)
            term = self.weights[..., choice, None].float() * self.expert_out[inside].float()
            total += term.where((rows == inside)[..., None], 0)
        if self.shared is not None:
            total += self.shared
        return total.to(self.expert_out.dtype)
