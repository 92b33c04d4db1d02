"""From a VllmConfig to the planner's Deployment."""

from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.config import CompilationMode

from fiar.capacity import dtype_name
from fiar.errors import UsageError
from fiar.serving.demands import (
    METHODS_WITHOUT_ALL_REDUCE,
    Deployment,
    GraphSettings,
    SizeLimits,
)
from fiar.serving.hidden_sizes import HiddenSizes, read_hidden_sizes


def describe(
    config: Any, helper_bytes: int | None = None, eager_bytes: int | None = None
) -> Deployment:
    """The whole server, whether `config` is the target's or one made from it for a drafter.

    Only a worker knows the other two limits, and the pass's token bound does not depend on them.
    """
    speculation, scheduler = config.speculative_config, config.scheduler_config
    target = getattr(speculation, "target_model_config", None) or config.model_config
    parallel = getattr(speculation, "target_parallel_config", None) or config.parallel_config
    tp, compilation = parallel.tensor_parallel_size, config.compilation_config
    has_given_limit = compilation.pass_config.fi_allreduce_fusion_max_size_mb is not None
    return Deployment(
        tp=tp,
        dtype=dtype_name(target.dtype),
        target=_hidden_sizes(target, target),
        limits=SizeLimits(_fusion_bytes(compilation, tp), helper_bytes, eager_bytes),
        max_num_seqs=scheduler.max_num_seqs,
        # Some speculators add rows of their own to the largest batch, and so to the last range.
        max_num_batched_tokens=max(
            scheduler.max_num_batched_tokens, *compilation.compile_ranges_endpoints
        ),
        drafter=_drafter_sizes(speculation, target),
        method=speculation and speculation.method,
        num_speculative_tokens=(speculation and speculation.num_speculative_tokens) or 0,
        # No batch is padded past max_num_batched_tokens, so graphs do not change the allocation.
        graphs=GraphSettings(cudagraph_mode="NONE"),
        widens_fusion=not (has_given_limit or parallel.use_ubatching),
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
    )


def _fusion_bytes(compilation: Any, tp: int) -> int | None:
    passes = compilation.pass_config
    is_compiled = compilation.mode == CompilationMode.VLLM_COMPILE
    if is_compiled and passes.fuse_allreduce_rms:
        size_bytes = passes.flashinfer_max_size(tp)
        return size_bytes if size_bytes and size_bytes > 0 else None
    return None


def _drafter_sizes(speculation: Any, target: Any) -> HiddenSizes | None:
    if speculation is None or speculation.method in METHODS_WITHOUT_ALL_REDUCE:
        return None
    # Even at a draft TP of 1: most drafters build their layers on the target's group regardless.
    model = speculation.draft_model_config
    return None if model is None else _hidden_sizes(model, target)


def _hidden_sizes(model: Any, target: Any) -> HiddenSizes:
    hidden = model.get_hidden_size()
    try:
        sizes = read_hidden_sizes(model.hf_config.to_dict())
    except UsageError:  # vLLM knows more names for the hidden size
        sizes = HiddenSizes(hidden)
    if getattr(target.multimodal_config, "language_model_only", False):
        sizes = replace(sizes, has_encoder=False)
    if not (hidden or sizes.hidden):
        raise UsageError(
            f"fiar cannot plan for {model.model}: its config gives no hidden size",
            remedy="Unset FIAR_VLLM",
        )
    if hidden in dict(sizes.others).values():  # vLLM gives Gemma-4's drafter its output's size
        return sizes
    return replace(sizes, hidden=hidden or sizes.hidden)
