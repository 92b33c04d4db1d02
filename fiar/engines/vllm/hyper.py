"""DeepSeek-V4's hyper-connection mix, joined to the all-reduce before it.

The two are in different functions of the model. The first hands on an `Unsummed` in place of its
sum, and the second, which has the streams, makes one call of both if a kernel fuses them.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_reduce

from fiar.engines.vllm import worker
from fiar.engines.workspace import WorkspaceProxy
from fiar.epilogues.hyper_connection import HyperConnection
from fiar.epilogues.pattern import Pattern


@dataclass
class Unsummed:
    """This rank's part. It is no tensor, so code that took it for the sum would raise.

    A layer whose streams a drafter reads is mixed twice, alike, and must be sent only once.
    """

    part: Tensor
    mixed: Tensor | None = None

    @functools.cached_property
    def total(self) -> Tensor:
        return tensor_model_parallel_all_reduce(self.part.contiguous())

    def try_mix(self, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor | None:
        """The new streams, or None if the sum and vLLM's own mix are the better route."""
        x, step, live = self.part, HyperConnection(streams, post, comb), mixing_workspace()
        if (
            self.mixed is None
            and live is not None
            and live.takes(x, "sum")
            and live.allreduce.fuses(Pattern.of(x, step))
        ):
            (self.mixed,) = live.allreduce.all_reduce_fused(x, step)
            live.count(x, step.name)
        return self.mixed


def mixing_workspace() -> WorkspaceProxy | None:
    live = worker.workspace()
    if live is None or worker.attachment().deployment.batch_invariant:  # routes go by size
        return None
    has_mix = any(HyperConnection.name in each.patterns() for each in live.backends.values())
    return live if has_mix else None


def may_leave_a_layer() -> bool:
    """One offloader hands a layer's output to a torch operator, which takes only a tensor."""
    from vllm.model_executor.offloader import PrefetchOffloader, get_offloader

    return not isinstance(get_offloader(), PrefetchOffloader)


def mix_is_apart(streams: Tensor) -> bool:
    """For few tokens, vLLM has one kernel for the mix and the next sublayer's projection."""
    from vllm.model_executor.kernels.mhc import tilelang_kernels

    tokens, count, hidden = streams.shape
    return tilelang_kernels.mhc_fused_post_pre_split_config(tokens, hidden, count) is None


def init_layer(original: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Makes V4's attention and MoE leave their sums, by the switches that V4.1 uses for that."""
    original(*args, **kwargs)
    if layer.use_sequence_parallel or mixing_workspace() is None:
        return
    layer.attn.wo_b.reduce_results = False
    layer.attn.register_forward_hook(mark_unsummed)
    moe = layer.ffn.experts.moe_config
    may_sum_itself = moe.moe_parallel_config.use_all2all_kernels
    if not may_sum_itself and may_leave_a_layer():
        moe.skip_final_all_reduce = True
        layer.ffn.register_forward_hook(mark_unsummed)


def mark_unsummed(module: Any, inputs: Any, output: Tensor) -> Unsummed:
    return Unsummed(output)


def mix(original: Any, x: Any, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    if not isinstance(x, Unsummed):
        return original(x, residual, post, comb)
    mixed = x.try_mix(residual, post, comb)
    return original(x.total, residual, post, comb) if mixed is None else mixed


def mix_and_project(
    original: Any, x: Any, residual: Tensor, post: Tensor, comb: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    """The mix, then the next sublayer's projection."""
    from vllm.model_executor.kernels.mhc import tilelang

    if not isinstance(x, Unsummed):
        return original(x, residual, post, comb, *args, **kwargs)
    mixed = x.try_mix(residual, post, comb) if mix_is_apart(residual) else x.mixed
    if mixed is None:
        return original(x.total, residual, post, comb, *args, **kwargs)
    kwargs.pop("tile_n", None)
    return mixed, *tilelang.mhc_pre_tilelang(mixed, *args, **kwargs)


def init_v41(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Moves the sums to the mixes, as vLLM does only for its own kernel."""
    original(*args, **kwargs)
    may_sum_elsewhere = get_current_vllm_config().parallel_config.enable_expert_parallel
    if may_sum_elsewhere or mixing_workspace() is None:
        return
    model.fuse_mhc_all_reduce = True
    for layer in (each for each in model.layers if hasattr(each, "ffn")):  # those of this stage
        layer.fuse_mhc_all_reduce = layer.ffn.experts.moe_config.skip_final_all_reduce = True
        layer.attn.wo_b.reduce_results = False


def mix_and_project_v41(
    original: Any,
    x: Any,
    residual: Tensor,
    post: Tensor,
    comb: Tensor,
    *args: Any,
    capture_aux: bool = False,
    stream: Any = None,
    reduce_results: bool = False,
    boundary_weight: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, ...]:
    """V4.1's mix between sublayers."""
    norm = kwargs.get("pre_mix"), kwargs.get("norm_weight")
    project = _projection_apart(x, residual, *norm, capture_aux, stream) if reduce_results else None
    if project and (mixed := Unsummed(x).try_mix(residual, post, comb)) is not None:
        aux = mixed.mean(dim=1) if capture_aux else x.new_empty(0, x.shape[1])
        return mixed, *project(mixed, *args, **kwargs), aux
    kwargs.update(capture_aux=capture_aux, stream=stream, reduce_results=reduce_results)
    return original(x, residual, post, comb, *args, boundary_weight=boundary_weight, **kwargs)


def _projection_apart(
    x: Any,
    residual: Tensor,
    pre_mix: Tensor | None,
    norm_weight: Tensor | None,
    capture_aux: bool,
    stream: Any,
) -> Callable[..., tuple[Tensor, ...]] | None:
    """What follows V4.1's mix where that is a kernel apart: in small graphs on Blackwell, which
    project on a side stream, and in large batches, but for Mega-mHC's and those on Ampere."""
    from vllm.models.deepseek_v41.nvidia.ops import mhc

    if stream is None:
        is_apart = (
            len(residual) > mhc.ampere_mhc_max_tokens()
            and mix_is_apart(residual)
            and not mhc.ampere_projection_splits()
            and not mhc.can_use_mega_mhc(x, residual, pre_mix, norm_weight, capture_aux)
        )
        return mhc.mhc_pre_delayed_tilelang if is_apart else None
    has_own_kernel = mhc.mhc_all_reduce_ready() or mhc.use_ampere_mhc()
    return None if has_own_kernel else functools.partial(mhc.mhc_pre_delayed_overlap, stream=stream)


def defer_sum(original: Any, x: Tensor) -> Tensor | Unsummed:
    """V4.1 goes on to the mix, but on Ampere it has a kernel of its own, for embeddings too."""
    from vllm.models.deepseek_v41.nvidia.ops import mhc

    return Unsummed(x) if mhc._ampere_all_reduce is None else original(x)


def mix_at_boundary(
    original: Any, boundaries: Any, state: Any, fuse_partial: bool = False
) -> Tensor:
    """V4.1's specialised decode, where it does not use its own fused kernel."""
    mixed = None
    if isinstance(state.pending, Tensor) and not fuse_partial:
        mixed = Unsummed(state.pending).try_mix(state.residual, state.post, state.comb)
    return original(state, fuse_partial) if mixed is None else mixed
