"""Which calls come to fiar from outside the compiler: unfused all-reduces, and the fused ones that
some models write by hand. With no workspace, each hook calls what it wraps."""

from typing import Any

import torch

from fiar.runtime.traffic import CallKind
from fiar.serving import fusion_calls
from fiar.serving.workspace import WorkspaceProxy
from fiar.vllm import worker
from fiar.vllm.linear_op import note_call


def create_workspace(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The plan has the sizes, so those of the caller are not needed."""
    return worker.workspace() or original(*args, **kwargs)


def should_use_fi_ar(original: Any, eager: Any, input_tensor: torch.Tensor) -> bool:
    """Judges each input by its own size, and by the live workspace."""
    x, live = input_tensor, None if eager.disabled else worker.workspace()
    if live is None:
        return original(x)
    is_too_large = x.nbytes > eager.max_workspace_size
    if is_too_large or not (live.takes(x, "sum") or worker.attachment().takes_every_sum(x)):
        reason = "past vLLM's limit for an unfused sum" if is_too_large else "no kernel takes it"
        live.traffic.add(CallKind(0, "sum", "vllm", "", reason), x.nbytes)
        return False
    # Hand-written callers pass this on as the op's max_token_num.
    eager.max_num_tokens = int(eager.max_workspace_size // (x.shape[-1] * x.itemsize))
    return True


def all_reduce(original: Any, eager: Any, input_tensor: torch.Tensor) -> torch.Tensor:
    """vLLM's takes only two dimensions, and its Transformers backend has three."""
    live = worker.workspace()
    return original(input_tensor) if live is None else live.allreduce.all_reduce(input_tensor)


def allreduce_fusion(original: Any, *args: Any, **call: Any) -> Any:
    if (
        type(live := call.get("workspace")) is WorkspaceProxy
        and call.get("residual_in") is not None
    ):
        out = call.get("norm_out") if call.get("quant_out") is None else call["quant_out"]
        note_call(live, call["residual_in"], out)
    return fusion_calls.allreduce_fusion(original, *args, **call)


def can_use_flashinfer(
    original: Any, hidden_states: torch.Tensor, tp_size: int
) -> tuple[bool, int]:
    """Whether to fuse, and the most tokens that would be fused at this hidden size."""
    x, live = hidden_states, worker.workspace()
    if live is None:
        return original(x, tp_size)
    if tp_size != live.world_size or x.ndim != 2 or x.itemsize != 2 or not x.is_contiguous():
        return False, 0
    # Microbatches must take equally many turns, so fiar adds no limit that two could straddle.
    if not (live.takes(x) or worker.attachment().config.parallel_config.use_ubatching):
        return False, 0
    bound = worker.attachment().deployment.hand_written_token_bound(x.shape[1])
    return (True, bound) if len(x) <= bound else (False, 0)


def get_quant_workspace(
    original: Any, hidden_states: torch.Tensor, tp_size: int
) -> WorkspaceProxy | None:
    if (live := worker.workspace()) is None:
        return original(hidden_states, tp_size)
    fuses, _ = can_use_flashinfer(original, hidden_states, tp_size)
    return live if fuses else None
