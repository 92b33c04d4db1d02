"""The tensor-parallel group's gathers and reduce-scatters, and the count of all its collectives."""

from functools import partial
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from fiar.patterns.halves import Joined, Shard, Shares
from fiar.runtime.timing import EngineHalves
from fiar.serving.collectives import counting, leave, takes_gather, takes_reduce_scatter
from fiar.sglang.callers import workspace_of


def own_halves(group: Any) -> EngineHalves:
    """They are SGLang's own for as long as there is no workspace."""
    return EngineHalves(group.all_gather, group.reduce_scatter_along_dim)


def all_gather(
    original: Any, group: Any, input_: Tensor, dim: int = -1, output_tensor_list: Any = None
) -> Any:
    live = workspace_of(group)
    if output_tensor_list is None and takes_gather(live, input_, dim):
        return live.allreduce.all_gather(input_, dim)
    return leave(live, "all_gather", input_, partial(original, input_, dim, output_tensor_list))


def all_gather_into_tensor(original: Any, group: Any, output: Tensor, input: Tensor) -> None:
    live = workspace_of(group)
    if not (takes_gather(live, input, 0) and _fits(output, input, input.nbytes * live.world_size)):
        leave(live, "all_gather", input, partial(original, output, input))
        return
    own = input.clone() if _share_memory(input, output) else input
    shard, joined = (tensor.view(1, -1).view(torch.uint8) for tensor in (own, output))
    live.allreduce.all_reduce_fused(Shard(shard), Joined(live.world_size), out=[joined])


def reduce_scatter_tensor(original: Any, group: Any, output: Tensor, input: Tensor) -> Tensor:
    live = workspace_of(group)
    if not (
        takes_reduce_scatter(live, input, 0)
        and _fits(output, input, input.nbytes // live.world_size)
    ):
        return leave(live, "reduce_scatter", input, partial(original, output, input))
    share = output.view(-1, *input.shape[1:])
    if _share_memory(input, output):
        share.copy_(live.allreduce.reduce_scatter(input))
    else:
        live.allreduce.all_reduce(Shares(input, live.world_size), out=share)
    return output


def _fits(output: Tensor, x: Tensor, size_bytes: int) -> bool:
    """As NCCL needs them, whatever their shapes. SGLang raises its own errors for others."""
    is_dense = output.is_contiguous() and x.is_contiguous()
    return is_dense and (output.dtype, output.nbytes) == (x.dtype, size_bytes)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    """SGLang often passes this rank's slice of the other tensor, which NCCL allows."""
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def count_logits_gather(original: Any, gatherer: Any, x: Tensor) -> Tensor:
    """SGLang's own multicast kernel stays. Where that declines, `all_gather` is called."""
    live = None if torch.compiler.is_dynamo_compiling() else workspace_of(get_parallel().tp_group)
    return leave(live, "all_gather", x, partial(original, x))


def count_all_to_all(original: Any, group: Any, output: Tensor, input: Tensor) -> None:
    leave(workspace_of(group), "all_to_all", input, partial(original, output, input))


count_all_reduce = counting("sum", workspace_of)
count_all_gather = counting("all_gather", workspace_of)
count_reduce_scatter = counting("reduce_scatter", workspace_of)
count_broadcast = counting("broadcast", workspace_of)
