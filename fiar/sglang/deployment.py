"""From a scheduler's settings to the planner's view of them."""

from dataclasses import replace
from typing import Any

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.flashinfer_comm_fusion import resolve_fusion_world_size
from sglang.srt.runtime_context import get_context, get_parallel, get_spec

from fiar.capacity import dtype_name
from fiar.errors import UsageError
from fiar.serving.hidden_sizes import HiddenSizes, read_hidden_sizes
from fiar.serving.sglang_demands import ServedModel, SglangDeployment, SglangOptions


def read_options() -> SglangOptions:
    flags, tp = get_context().resolved_server_args_dict(), get_parallel().tp_size
    sizes = {resolve_fusion_world_size(use_attn_tp_group=flag) for flag in (True, False)}
    return SglangOptions(
        tp=tp,
        fusion_backend=flags["flashinfer_allreduce_fusion_backend"],
        forbids_fusion=flags["enforce_disable_flashinfer_allreduce_fusion"],
        splits_tp_group=sizes != {tp} or get_parallel().attn_dp_enabled,
        has_all_to_all=flags["moe_a2a_backend"] != "none",
        saves_graphs=bool(flags["cuda_graph_persistence"]),
    )


def describe(scheduler: Any) -> SglangDeployment:
    models = [_served("target", scheduler.model_config)]
    if scheduler.spec_algorithm.has_draft_model():
        drafter = ModelConfig.from_server_args(
            scheduler.server_args,
            model_path=get_spec().speculative_draft_model_path,
            model_revision=get_spec().speculative_draft_model_revision,
            is_draft_model=True,
        )
        models.append(_served("drafter", drafter))
    return SglangDeployment(get_parallel().tp_size, tuple(models))


def _served(role: str, config: Any) -> ServedModel:
    try:
        sizes = replace(read_hidden_sizes(config.hf_config.to_dict()), hidden=config.hidden_size)
    except UsageError:  # SGLang knows more names for the hidden size
        sizes = HiddenSizes(config.hidden_size)
    return ServedModel(role, sizes, dtype_name(config.dtype))
