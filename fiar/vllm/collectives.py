"""The tensor-parallel group's gathers and reduce-scatters, and the count of all its collectives.

The hooks that may take a call lie inside vLLM's custom ops, so compiled graphs reach them too.
"""

from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fiar.serving.collectives import count_left, counting, takes_gather, takes_reduce_scatter
from fiar.vllm import worker


def all_gather(original: Any, group: Any, input_: Tensor, dim: int) -> Tensor:
    if takes_gather(live := _workspace_of(group), input_, dim):
        return live.allreduce.all_gather(input_, dim)
    return count_all_gather(original, group, input_, dim)


def reduce_scatter(original: Any, group: Any, input_: Tensor, dim: int) -> Tensor:
    if takes_reduce_scatter(live := _workspace_of(group), input_, dim):
        return live.allreduce.reduce_scatter(input_)
    return count_reduce_scatter(original, group, input_, dim)


def _count_custom(name: str, original: Any, communicator: Any, input_: Tensor) -> Tensor | None:
    """For vLLM's own kernels, which return None for an input that they decline."""
    result, live = original(input_), _workspace_of(communicator)
    if result is not None and live is not None:
        count_left(live, name, input_)
    return result


def _workspace_of(owner: Any) -> Any:
    return None if is_dynamo_compiling() else worker.open_workspace_of(owner)


count_all_reduce = counting("sum", _workspace_of)
count_all_gather = counting("all_gather", _workspace_of)
count_reduce_scatter = counting("reduce_scatter", _workspace_of)
count_gather = counting("gather", _workspace_of)
count_broadcast = counting("broadcast", _workspace_of)
count_custom_all_gather = partial(_count_custom, "all_gather")
count_custom_reduce_scatter = partial(_count_custom, "reduce_scatter")
