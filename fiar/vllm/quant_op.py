"""The operator that stands in a compiled graph for an all-reduce, a norm and a quantiser.

Importing this defines it, so a graph from the compile cache finds it although no pass has run.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fiar import quant
from fiar.patterns.rmsnorm import RmsNorm
from fiar.quant import FP8
from fiar.serving.norms import quantise
from fiar.vllm import worker
from fiar.vllm.linear_op import note_call


class Format(NamedTuple):
    """A quantiser without its tensor."""

    name: str
    layout: str = "linear"
    group_size: int = 0
    power_of_two: bool = False

    def quantiser(self, scale: Any) -> quant.Quantiser:
        match self.name:
            case "fp8":
                return quant.FP8Static(scale.view(1))
            case "nvfp4":
                return quant.NVFP4(scale.view(1))
            case "fp8-token":
                return quant.FP8PerToken()
            case "mxfp8":
                return quant.MXFP8(self.layout)
        return quant.FP8Group(self.group_size, self.power_of_two, self.layout)

    def allocate_scales(self, x: Tensor) -> Tensor:
        """As vLLM's quantiser does, down to the form of each rounding: the compiler compares sizes
        as expressions. Like FlashInfer's fused kernel, fiar's leaves rows of padding unwritten."""
        tokens, groups = x.shape[0], x.shape[1] // (self.group_size or x.shape[1])
        words = (groups + 3) // 4
        dtype = torch.uint8 if self.name == "mxfp8" else torch.float32
        match self.layout:
            case "linear":
                return x.new_empty(0 if self.name == "fp8" else (tokens, groups), dtype=dtype)
            case "column":
                return x.new_empty_strided((tokens, groups), (1, tokens), dtype=dtype)
            case "tma":
                return x.new_empty_strided((tokens, groups), (1, -(tokens // -4) * 4), dtype=dtype)
            case "packed":
                strides = 1, (tokens + 3) // 4 * 4
                scales = x.new_empty_strided((tokens, words), strides, dtype=torch.int32)
            case _ if self.name == "nvfp4":
                scales = x.new_empty((tokens + 127) // 128 * 128, words, dtype=torch.int32)
            case _:
                scales = x.new_empty((tokens + 127) // 128 * 128, 4 * words, dtype=dtype)
        return scales.zero_() if groups % 4 else scales  # a GEMM does read columns of padding


def _allocate(x: Tensor, keep_norm: bool, form: Format) -> tuple[Tensor, ...]:
    """The operator's four results."""
    rows = x.flatten(0, -2)
    columns, dtype = (x.shape[-1] // 2, torch.uint8) if form.name == "nvfp4" else (x.shape[-1], FP8)
    return (
        x.new_empty(rows.shape[0], columns, dtype=dtype),
        form.allocate_scales(rows),
        x.new_empty(x.shape),
        x.new_empty(x.shape if keep_norm else 0),
    )


def _run(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    eps: float,
    weight_bias: float,
    keep_norm: bool,
    *fields: Any,
) -> tuple[Tensor, ...]:
    form, workspace = Format(*fields), worker.workspace()
    assert workspace is not None, "the pass runs only with a workspace"
    values, scales, added, normed = _allocate(x, keep_norm, form)
    rows = x.view(-1, x.shape[-1])
    out = quant.Quantised(
        values,
        scales.view(FP8) if form.name == "nvfp4" else scales,
        added.view_as(rows),
        normed.view_as(rows) if keep_norm else None,
    )
    norm = RmsNorm(weight, residual.view_as(rows), eps, weight_bias)
    note_call(workspace, rows, values)
    values, written = quantise(workspace, rows, norm, form.quantiser(scale), out)
    return values, written.view(scales.shape) if form.name == "mxfp8" else scales, added, normed


def _fake(x: Tensor, *others: Any) -> tuple[Any, ...]:
    keep_norm, *fields = others[5:]
    return _allocate(x, keep_norm, Format(*fields))


_LIBRARY = torch.library.Library("fiar_vllm", "DEF")
_LIBRARY.define(
    "all_reduce_rmsnorm_quant(Tensor x, Tensor residual, Tensor weight, Tensor? scale, float eps, "
    "float weight_bias, bool keep_norm, str format, str layout, int group_size, bool power_of_two)"
    " -> (Tensor values, Tensor scales, Tensor added, Tensor norm)",
    tags=(torch.Tag.needs_contiguous_strides,),
)
_LIBRARY.impl("all_reduce_rmsnorm_quant", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fiar_vllm::all_reduce_rmsnorm_quant", _fake, lib=_LIBRARY)
QUANT_OP = torch.ops.fiar_vllm.all_reduce_rmsnorm_quant.default
