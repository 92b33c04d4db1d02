"""The operator that stands for a linear layer's GEMM, and picks fiar's or vLLM's for each batch.

fiar's runs only in CUDA graphs: outside one the host sets the pace, and launches vLLM's sooner.
Importing this defines the operator, so a graph from the compile cache finds it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fiar.backends.streams import is_capturing
from fiar.capacity.layouts import GEMM_MAX_TOKENS
from fiar.errors import UsageError
from fiar.gemm import kernel, tuning
from fiar.gemm.operands import Operands, read_operands
from fiar.gemm.tiling import Tiling, padded_tokens
from fiar.quant import FP8Weight, Quantised
from fiar.serving.workspace import WorkspaceProxy


@dataclass
class LayerKind:
    """The layers that share a shape and a GEMM. A graph names only their kind, so that vLLM still
    compiles equal decoder layers once."""

    stock: Callable[..., Tensor]  # vLLM's GEMM, of the fields of Operands
    precedes_call: bool
    is_forced: bool
    choices: tuning.GroupChoices
    layers: int = 0
    buckets: set[int] = field(default_factory=set)  # the padded token counts that took fiar's


@dataclass
class Progress:
    is_warming_up: bool = True  # timing waits for the GPU, so it must not hold up a request
    call_output: int | None = None  # the address that the latest all-reduce writes, if on `cuda`


kinds: WeakValueDictionary[str, LayerKind] = WeakValueDictionary()  # which their layers own
progress = Progress()


def stats() -> list[dict[str, Any]]:
    return [
        {"kind": name, "layers": kind.layers, "fiar_tokens": sorted(kind.buckets)}
        for name, kind in kinds.items()
    ]


def note_call(workspace: WorkspaceProxy, x: Tensor, out: Tensor | None) -> None:
    """Comes before a fused all-reduce of `x`, which will write the next GEMM's input to `out`."""
    progress.call_output = None
    is_small = 0 < x.shape[:-1].numel() <= GEMM_MAX_TOKENS
    if is_small and out is not None and workspace.route_of(x, "norm").backend == "cuda":
        progress.call_output = out.data_ptr()


@dataclass(frozen=True)
class _StockGemm:
    """Timings are kept under this, so it holds no layer."""

    kind: str

    def __call__(self, operands: Operands) -> Tensor:
        return kinds[self.kind].stock(*operands)


def linear(name: str, *operands: Any) -> Tensor:
    """`operands` are the fields of Operands, with the scales as vLLM has them."""
    return (_LINEAR if torch.compiler.is_compiling() else _run)(name, *operands)


def _run(name: str, x: Tensor, *others: Any) -> Tensor:
    kind = kinds[name]
    follows_call, progress.call_output = progress.call_output == x.data_ptr(), None
    if x.shape[:-1].numel() > GEMM_MAX_TOKENS:
        return kind.stock(x, *others)
    may_launch = kind.is_forced or is_capturing()
    if (may_launch or progress.is_warming_up) and (operands := _read(x, *others)):
        # No kernel of a forward pass writes a weight, so it can be loaded early.
        chain = tuning.Chain(True, follows_call, _StockGemm(name), kind.precedes_call)
        if (tiling := _choose(kind, operands, chain)) and may_launch:
            kind.buckets.add(padded_tokens(operands.tokens))
            return kernel.product(operands, tiling, chain.loads_early)
    return kind.stock(x, *others)


def _choose(kind: LayerKind, operands: Operands, chain: tuning.Chain) -> Tiling | None:
    if not kernel.takes(operands):
        return None
    if progress.is_warming_up and not is_capturing():
        kernel.compile_all_buckets(operands)
    may_time = progress.is_warming_up
    return kind.choices.choose(operands, chain, is_forced=kind.is_forced, may_time=may_time)


def _read(
    x: Tensor, weight: Tensor, bias: Any, x_scales: Any, weight_scales: Any, dtype: torch.dtype
) -> Operands | None:
    """None for a format that fiar's GEMM does not have, such as packed scales."""
    try:
        if weight_scales is None:
            return read_operands(x, weight, bias)
        return read_operands(Quantised(x, x_scales), FP8Weight(weight, weight_scales), bias, dtype)
    except UsageError:
        return None


def _fake(name: str, x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=others[-1])


_LIBRARY = torch.library.Library("fiar_vllm", "FRAGMENT")
_LIBRARY.define(
    "linear(str kind, Tensor x, Tensor weight, Tensor? bias, Tensor? x_scales, "
    "Tensor? weight_scales, ScalarType dtype) -> Tensor",
    tags=(torch.Tag.needs_exact_strides,),
)
_LIBRARY.impl("linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fiar_vllm::linear", _fake, lib=_LIBRARY)
_LINEAR = torch.ops.fiar_vllm.linear.default
