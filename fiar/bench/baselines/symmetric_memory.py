"""torch's own all-reduce kernels over symmetric memory, with the input copied there as in vLLM."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fiar.backends import symmetric
from fiar.backends.base import BackendContext
from fiar.bench.baselines.collective import with_norm
from fiar.bench.cases import PatternCase
from fiar.bench.harness import Bound, Implementation
from fiar.bench.sweep import Sweep
from fiar.distributed.topology import why_no_peer_mapping
from fiar.errors import SetupError

NAME = "torch-symm"
UNTIMED = {f"{NAME}-multimem": "it needs GPUs with multicast, and is not set up by fiar bench"}


def share_zeros(context: BackendContext, size_bytes: int) -> tuple[Tensor, Any]:
    """This rank's memory and its handle. Every rank's is zeroed when any returns."""
    if reason := why_no_peer_mapping(context.topologies):
        raise SetupError(reason)
    memory = symmetric.allocate(size_bytes, context.device).zero_()
    torch.cuda.synchronize(context.device)
    return memory, symmetric.rendezvous(memory, context)


def on_ranks(context: BackendContext, sweep: Sweep) -> dict[str, Implementation]:
    memory, _ = share_zeros(context, sweep.largest_input_bytes)
    sums: dict[str, Implementation] = {
        f"{NAME}-{strategy}": partial(_bind, strategy, memory, context.group.group_name)
        for strategy in ("oneshot", "twoshot")
    }
    if sweep.pattern == "sum":
        return sums
    return {f"{name}+norm": partial(with_norm, summing) for name, summing in sums.items()}


def _bind(strategy: str, memory: Tensor, group_name: str, case: PatternCase) -> Bound:
    x, ops = case.pattern.prologue.reference(), torch.ops.symm_mem
    shared, out = memory[: x.nbytes].view(x.dtype).view(x.shape), torch.empty_like(x)

    def oneshot() -> list[Tensor]:
        return [ops.one_shot_all_reduce_copy_out(shared, x, "sum", group_name, out)]

    def twoshot() -> list[Tensor]:
        return [ops.two_shot_all_reduce_(shared.copy_(x), "sum", group_name)]

    call = oneshot if strategy == "oneshot" else twoshot
    return Bound(f"{NAME}-{strategy}", case, call, strategy)
