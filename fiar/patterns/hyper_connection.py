"""DeepSeek-V4's hyper-connection mix, which takes the place of the residual add."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fiar.errors import UsageError
from fiar.patterns.operand import Operand, Shape, require_tensor
from fiar.patterns.step import Draw, Epilogue

_FUSED_STREAMS = 4  # as in the functor, and in every released model


@dataclass(frozen=True)
class HyperConnection(Epilogue):
    """An epilogue for `all_reduce_fused`, whose one output is like `streams`.

    out[j] = post[j] * the sum + the sum over i of comb[i, j] * streams[i]
    """

    streams: Tensor  # [..., n, hidden], in the dtype of x
    post: Tensor  # [..., n] or [..., n, 1], fp32
    comb: Tensor  # [..., n, n], fp32

    name = "hyper"

    @classmethod
    def example(cls, shape: Shape, draw: Draw) -> Self:
        each_stream = (*shape.leading, _FUSED_STREAMS)
        return cls(
            draw(*each_stream, shape.hidden).to(shape.dtype),
            2 * draw(*each_stream).sigmoid(),
            draw(*each_stream, _FUSED_STREAMS).softmax(-1),
        )

    def operands(self, shape: Shape) -> tuple[Operand, ...]:
        streams = require_tensor("streams", self.streams)
        if streams.ndim != len(shape.size) + 1 or streams.shape[-2] == 0:
            raise UsageError(
                f"streams has shape {list(streams.shape)}; it must be [..., n, hidden], n > 0"
            )
        count = streams.shape[-2]
        is_column = require_tensor("post", self.post, (torch.float32,)).ndim == streams.ndim
        each_stream = (count, shape.hidden), shape.dtype
        return (
            shape.per_token("streams", *each_stream, by_vector=True),
            shape.per_token("post", (count, 1) if is_column else (count,), torch.float32),
            shape.per_token("comb", (count, count), torch.float32),
            shape.per_token("out", *each_stream, by_vector=True, is_output=True),
        )

    def has_functor(self, shape: Shape) -> bool:
        return self.streams.shape[-2] == _FUSED_STREAMS

    def reference(self, total: Tensor, invariant: bool) -> tuple[Tensor, ...]:
        # Not a matrix product, whose order of additions is the library's to choose.
        terms = zip(self.comb.unbind(-2), self.streams.float().unbind(-2), strict=True)
        first, *others = (weights[..., None] * stream[..., None, :] for weights, stream in terms)
        post = self.post.reshape(*self.streams.shape[:-1], 1)
        return ((sum(others, first) + post * total.float()[..., None, :]).to(total.dtype),)
